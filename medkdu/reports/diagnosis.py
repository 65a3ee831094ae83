"""Shows what diagnosis.json holds: as a page, as a section of the report, and for a terminal."""

import json
import textwrap
from collections.abc import Iterator

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from medkdu.reports import canvas, criteria, page
from medkdu.reports.findings import Record, aligned
from medkdu.reports.privacy import without_folders

_MARK = "<!-- diagnosis -->"


def section(content: Record) -> Markup:
    content = without_folders(content)
    figures = [
        {"kernels": _kernels(x["kernels"]) if x["kernels"] else None, "strengths": _strengths(x["strengths"])}
        for x in content["folds"]
    ]
    # What is known comes from this release and not from the file, so that an older diagnosis shows it too.
    html = page.fill(
        "diagnosis.html.j2",
        found=content,
        figures=figures,
        entry=json.dumps,
        known=criteria.known_for(content["folds"]),
        caution=criteria.NOT_BY_THE_LEAST_SUM,
        ordered_by=_ordered_by,
    )
    return Markup(html)


def alone(content: Record) -> str:
    return page.fill("alone.html.j2", title="Diagnosis", simulated=content["simulated"], body=section(content))


def spliced(report: str, content: Record) -> str:
    """Users' text is escaped, so it cannot hold the mark."""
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
            yield (
                f"Encoder: alignment {encoder['alignment']:.3g}, uniformity {encoder['uniformity']:.3g}, "
                f"effective rank {encoder['effective_rank']:.3g}."
            )
        yield _strength_table(fold["strengths"])
        yield criteria.NOT_BY_THE_LEAST_SUM
    yield "\nWhat is known of these figures:"
    for sentence in criteria.known_for(content["folds"]).values():
        yield textwrap.fill(sentence, 110, initial_indent="- ", subsequent_indent="  ")


def _ordered_by(kernels: list[Record]) -> str:
    return "label purity across sites" if kernels[0]["label_purity_across_sites"] else "label purity"


def _purity(purity: Record | None) -> str:
    return f"{purity['value']:.3f} ({purity['chance']:.3f})" if purity else "-"


def _kernel_lines(kernels: list[Record]) -> Iterator[str]:
    rows = [[f"prior, by {_ordered_by(kernels)}", "label purity (chance)", "across sites", "site purity", "ε"]]
    for kernel in kernels:
        name = kernel["prior"]
        if kernel["holds_target"]:
            name += " (holds the label)"
        purities = [_purity(kernel[key]) for key in ("label_purity", "label_purity_across_sites", "site_purity")]
        rows.append([name, *purities, f"{kernel['graph']['epsilon']:.3g}"])
    yield aligned(rows)
    for kernel in kernels:
        for warning in kernel["warnings"]:
            yield f"Warning: {kernel['prior']}: {warning}"


def _strength_table(sweep: Record) -> str:
    space = sweep["by"]
    rows = [[f"distances in {space}, weakest {sweep['kind']} first", "within a class", "within an image", "sum"]]
    for row in sweep["rows"]:
        distances = [f"{row[space][key]:.3g}" for key in ("same_class", "same_image", "sum")]
        rows.append([json.dumps(row["entry"]), *distances])
    return aligned(rows)


@canvas.embedded
def _kernels(kernels: list[Record]) -> Figure:
    figure, (purity, spectrum, shares) = canvas.panels(3, 3)
    for x in kernels:
        site = x["site_purity"] or {"value": 0, "chance": 0}
        (dot,) = purity.plot(site["value"], x["label_purity"]["value"], "o", label=x["prior"][:60])
        spectrum.loglog(np.arange(len(x["spectrum"])) + 1, np.clip(x["spectrum"], 1e-8, 1), color=dot.get_color())
        shares.semilogx(*np.reshape(x["shares"], (-1, 2)).T, color=dot.get_color())
        shares.plot(x["sigma"] or np.nan, x["share"], "o", color=dot.get_color())
    purity.axhline(x["label_purity"]["chance"], color="black", linestyle=":", linewidth=1)
    purity.axvline(site["chance"], color="black", linestyle=":", linewidth=1)
    purity.set(
        xlabel="purity by site" if x["site_purity"] else "one site", ylabel="purity by label", xlim=(-0.05, 1.05)
    )
    spectrum.set(xlabel="eigenvalue of the kernel", ylabel="share of the trace")
    shares.set(xlabel="σ", ylabel="tr(α)/n", ylim=(0, 1))
    for axis in (spectrum.xaxis, spectrum.yaxis, shares.xaxis):  # the usual labels are mathtext, which is off
        axis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    figure.legend(loc="outside upper center", ncols=3)
    return figure


@canvas.embedded
def _strengths(sweep: Record) -> Figure:
    spaces, rows = [space for space in ("pixels", "features") if sweep["rows"][0][space]], sweep["rows"]
    figure, panels = canvas.panels(len(spaces))
    names = {"same_class": "least, within a class", "same_image": "most, within an image", "sum": "their sum"}
    for axes, space in zip(panels, spaces, strict=True):
        for key, name in names.items():
            axes.plot([x["strength"] for x in rows], [x[space][key] for x in rows], "o-", label=name)
        axes.set(xlabel=f"strength of {sweep['kind']}", ylabel=f"distance in {space}", ylim=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
