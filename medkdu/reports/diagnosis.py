"""Shows what diagnosis.json holds: as a page, as a section of the report, and for a terminal."""

import textwrap
from collections.abc import Iterator

from markupsafe import Markup

from medkdu.evaluation.scores import Record
from medkdu.reports import templates
from medkdu.reports.findings import aligned
from medkdu.reports.privacy import without_folders

# What is known of how well each figure predicts accuracy. The numbers are those of docs/results.md.
KNOWN = {
    "check": (
        "The checks against accuracy are small: a small CNN on CIFAR-10, one seed, accuracies good to about ±2 points. "
        "To choose, train each candidate."
    ),
    "purity": (
        "On images with random bits added, label purity ranked five priors roughly as accuracy did (Spearman's ρ "
        "0.90). With the label itself as a sixth, ρ was 0.77: that purest prior gave 36.1%, and the best 41.2%. "
        "Purity across sites was not checked."
    ),
    "warnings": (
        "The warnings' thresholds were not checked against accuracy. On IXI, prior.remove=site lowered site purity "
        "from 0.88 to 0.47. No run has shown that it raises a score."
    ),
    "encoder": (
        "An alignment near 0 under strong augmentation is a sign of a shortcut. On CIFAR-10 it was 0.14 or less for "
        "encoders that told images apart by random bits, and 0.64 or more for the others, which it did not rank."
    ),
}
# It stands on both sides of the section in report.html. Users' text is escaped, so it cannot hold the mark.
_MARK = "<!-- diagnosis -->"


def known_for(folds: list[Record]) -> dict[str, str]:
    """Return what is known of the figures that these folds of a diagnosis hold."""
    kernels = [kernel for fold in folds for kernel in fold["kernels"]]
    topics = ["check"]
    if kernels:
        topics.append("purity")
    if any(kernel["warnings"] for kernel in kernels):
        topics.append("warnings")
    if any(fold["encoder"] for fold in folds):
        topics.append("encoder")
    return {topic: KNOWN[topic] for topic in topics}


def section(content: Record) -> Markup:
    """Return the diagnosis as a section of a page."""
    html = templates.fill(
        "diagnosis.html.j2",
        found=without_folders(content),
        known=known_for(content["folds"]),
        ordered_by=_ordered_by,
    )
    return Markup(html)


def alone(content: Record) -> str:
    """Return the diagnosis as a page of its own."""
    return templates.fill("alone.html.j2", title="Diagnosis", simulated=content["simulated"], body=section(content))


def spliced(report: str, content: Record) -> str:
    """Return a report's page with this diagnosis in place of the one that it had."""
    parts = report.split(_MARK)
    return _MARK.join([parts[0], str(section(content)), parts[2]]) if len(parts) == 3 else report


def summary(content: Record) -> Iterator[str]:
    """Yield the lines for a terminal: what was measured in each fold, and then how far it can be trusted."""
    scans = "simulated training scans" if content["simulated"] else "training scans"
    for fold in content["folds"]:
        yield f"\nFold {fold['fold']}, on {scans} only, for {content['target']}:"
        if fold["kernels"]:
            yield from _kernel_lines(fold["kernels"])
        encoder = fold["encoder"]
        if encoder:
            yield f"The encoder's alignment is {encoder['alignment']:.3g}."
    yield "\nWhat is known of these figures:"
    for sentence in known_for(content["folds"]).values():
        yield textwrap.fill(sentence, 110, initial_indent="- ", subsequent_indent="  ")


def _ordered_by(kernels: list[Record]) -> str:
    return "label purity across sites" if kernels[0]["label_purity_across_sites"] else "label purity"


def _purity(purity: Record | None) -> str:
    return f"{purity['value']:.3f} ({purity['chance']:.3f})" if purity else "-"


def _kernel_lines(kernels: list[Record]) -> Iterator[str]:
    rows = [[f"prior, by {_ordered_by(kernels)}", "label purity (chance)", "across sites", "site purity"]]
    for kernel in kernels:
        name = kernel["prior"]
        if kernel["holds_target"]:
            name += " (holds the label)"
        purities = [_purity(kernel[key]) for key in ("label_purity", "label_purity_across_sites", "site_purity")]
        rows.append([name, *purities])
    yield aligned(rows)
    for kernel in kernels:
        for warning in kernel["warnings"]:
            yield f"Warning: {kernel['prior']}: {warning}"
