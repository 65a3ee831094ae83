"""Says in words what results.json holds."""

from collections.abc import Sequence
from typing import Any

from medkdu.evaluation.metrics import CHANCE, LOWER_IS_BETTER

Record = dict[str, Any]

METRIC_NAMES = {"auc": "AUC", "accuracy": "accuracy", "mae": "MAE", "r": "correlation"}
MODEL_NAMES = {
    "kdu": "the kernel-pretrained encoder",
    "du": "the encoder pretrained without a kernel",
    "simclr": "the SimCLR encoder",
    "byol": "the BYOL encoder",
    "mocov2": "the MoCo v2 encoder",
    "mocov3": "the MoCo v3 encoder",
    "cclk": "the CCLK encoder",
    "yaware": "the y-aware encoder",
    "genesis": "the Models Genesis encoder",
    "vae": "the VAE's code",
    "supervised": "the supervised encoder",
    "random": "an untrained encoder",
    "prior": "the prior alone",
    "raw": "a linear model on voxels",
    "regions": "regional volumes",
    "demographics": "demographics",
}
MARKS = {
    "supervised": "pretrained with this label",
    "shared_sites": "saw scans of held-out sites",
    "adapted": "used the held-out site's unlabelled scans",
}


def describe(model: str, results: Record) -> str:
    if model.endswith("-knn"):
        return "the nearest neighbours in the same features"
    if model.endswith("-finetuned"):
        return "the same encoder after fine-tuning"
    if model.endswith("-adapted"):
        return f"{describe(model.removesuffix('-adapted'), results)}, moved by the held-out site's own scans"
    if model == "raw" and results["modality"] != "mri":
        return "a linear model on pixels"
    return "the commonest class" if (model, results["modality"]) == ("demographics", "natural") else MODEL_NAMES[model]


def within_sites(results: Record) -> bool:
    return results["protocol"] == "sites" or any(len(score["by_site"]) > 1 for score in results["scores"])


def number(value: float, metric: str, signed: bool = False) -> str:
    digits = "#.3g" if metric == "mae" and abs(value) < 99.5 else ",.0f" if metric == "mae" else ".3f"
    return format(value, ("+" if signed else "") + digits).replace("-", "−")


def span(interval: list[float], metric: str) -> str:
    return " to ".join(number(value, metric) for value in interval)


def label(score: Record) -> str:
    return score["model"] + "".join(f" ({MARKS[mark]})" for mark in score["marks"])


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def by_label_share(results: Record, target: str) -> dict[str, dict[float, Record]]:
    """Model -> share of the labels -> its headline score. Empty if every model had all labels."""
    scores = [score for score in results["scores"] if score["target"] == target]
    found: dict[str, dict[float, Record]] = {}
    for score in filter(lambda score: score["metric"] == scores[0]["metric"], scores):
        model, _, share = score["model"].partition("@")
        found.setdefault(model, {})[float(share.rstrip("%")) / 100 if share else 1] = score
    return {model: dict(sorted(own.items())) for model, own in found.items() if len(own) > 1}


def verdict(comparison: Record) -> str:
    """How the method stands against a baseline, by the interval of their paired difference."""
    low, high = comparison["ci95"]
    if low <= 0 <= high:
        return "not clearly different from"
    return "better than" if (high < 0) == (comparison["metric"] in LOWER_IS_BETTER) else "worse than"


def sentences(results: Record) -> list[str]:
    """One for each target, on its headline metric. The mean over targets, if there is one, comes first."""
    names = dict.fromkeys(score["target"] for score in results["scores"])
    return [_sentence(results, name) for name in sorted(names, key=lambda name: name in results["targets"])]


def _sentence(results: Record, target: str) -> str:
    score = next(score for score in results["scores"] if score["target"] == target)
    metric, count = score["metric"], len(score["by_site"])
    held_out = "simulated held-out" if results["simulated"] else "held-out"
    where = {
        "sites": f"{count} {held_out} site{'s' * (count != 1)}",
        "subjects": f"{held_out} subjects, by cross-validation",
        "split": f"the {held_out} test split",
    }[results["protocol"]]
    name = target if target in results["targets"] else f"the {len(results['targets'])} targets"
    kind = (
        "a mean within-site"
        if within_sites(results)
        else "a mean"
        if name != target
        else "a"
        if metric == "r"
        else "an"
    )
    model = MODEL_NAMES[score["model"]] + "".join(f" ({MARKS[mark]})" for mark in score["marks"])
    groups: dict[str, list[str]] = {"better than": [], "not clearly different from": [], "worse than": []}
    for comparison in results["comparisons"]:
        plain = comparison["model"] == score["model"] and comparison["baseline"] in MODEL_NAMES
        if (comparison["target"], comparison["metric"]) == (target, metric) and plain:
            groups[verdict(comparison)].append(describe(comparison["baseline"], results))
    clauses = [f"{words} {_and(names)}" for words, names in groups.items() if names]
    if score["ci95"][0] <= CHANCE.get(metric, -1):
        clauses.insert(0, "not clearly above chance")
    return (
        f"On {where}, {model} predicts {name} with {kind} {METRIC_NAMES[metric]} of "
        f"{number(score['value'], metric)} (95% interval {span(score['ci95'], metric)}): {'; '.join(clauses)}."
    )


def _and(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def summary(results: Record) -> str:
    """The findings and the table of scores, for a terminal."""
    rows = [("target", "metric", "model", "score", "95% interval")]
    rows += map(_cells, results["scores"])
    return "\n".join([aligned(rows), "", *sentences(results)])


def sweep_summary(sweep: Record) -> str:
    """The method's scores in each finished run."""
    rows = [("run", "target", "metric", "model", "score", "95% interval")]
    for run in sweep["runs"]:
        rows += [(run["folder"], *_cells(x)) for x in run["scores"] if x["model"] == run["scores"][0]["model"]]
    return aligned(rows)


def _cells(s: Record) -> tuple[str, str, str, str, str]:
    return s["target"], s["metric"], label(s), number(s["value"], s["metric"]), span(s["ci95"], s["metric"])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
