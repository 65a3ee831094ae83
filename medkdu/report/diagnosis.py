"""Shows what diagnosis.json holds: as a page, as a section of the report, and for a terminal."""

import json
from collections.abc import Iterator

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from medkdu.report import canvas, page
from medkdu.report.findings import Record, aligned

_MARK = "<!-- diagnosis -->"


def section(content: Record) -> Markup:
    figures = [
        {"kernels": _kernels(x["kernels"]) if x["kernels"] else None, "strengths": _strengths(x["strengths"])}
        for x in content["folds"]
    ]
    return Markup(page.fill("diagnosis.html.j2", found=content, figures=figures, entry=json.dumps))


def alone(content: Record) -> str:
    return page.fill("alone.html.j2", title="Diagnosis", simulated=content["simulated"], body=section(content))


def spliced(report: str, content: Record) -> str:
    """Users' text is escaped, so it cannot hold the mark."""
    parts = report.split(_MARK)
    return _MARK.join([parts[0], str(section(content)), parts[2]]) if len(parts) == 3 else report


def summary(content: Record) -> Iterator[str]:
    def purity(x: Record | None) -> str:
        return f"{x['value']:.3f} ({x['chance']:.3f})" if x else "-"

    for fold in content["folds"]:
        scans = "simulated training scans" if content["simulated"] else "training scans"
        yield f"\nFold {fold['fold']}, on {scans} only, for {content['target']}:"
        rows: list[tuple[str, ...]] = [
            ("prior, best first", "label purity (chance)", "across sites", "site purity", "ε")
        ]
        for x in fold["kernels"]:
            purities = (purity(x[key]) for key in ("label_purity", "label_purity_across_sites", "site_purity"))
            rows.append(
                (x["prior"] + " (holds the label)" * x["holds_target"], *purities, f"{x['graph']['epsilon']:.3g}")
            )
        yield from [aligned(rows)] * bool(fold["kernels"])
        yield from (f"Warning: {x['prior']}: {warning}" for x in fold["kernels"] for warning in x["warnings"])
        if x := fold["encoder"]:
            figures = (f"{key.replace('_', ' ')} {x[key]:.3g}" for key in ("alignment", "uniformity", "effective_rank"))
            yield f"Encoder: {', '.join(figures)}."
        sweep = fold["strengths"]
        yield (
            f"The least sum of distances, in {sweep['by']}: {json.dumps(sweep['recommended'])}"
            + ", at an end of the sweep" * sweep["at_an_end"]
        )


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
