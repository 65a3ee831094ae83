"""Says in words what results.json holds."""

from typing import Any

from medkdu.evaluation.metrics import CHANCE, LOWER_IS_BETTER

Record = dict[str, Any]

METRIC_NAMES = {"auc": "AUC", "accuracy": "accuracy", "mae": "MAE", "r": "correlation"}
MODEL_NAMES = {
    "kdu": "the kernel-pretrained encoder",
    "du": "the encoder pretrained without a kernel",
    "random": "an untrained encoder",
    "prior": "the prior alone",
    "raw": "a linear model on voxels",
    "demographics": "demographics",
}
MARKS = {"supervised": "pretrained with this label", "shared_sites": "saw scans of held-out sites"}


def number(value: float, metric: str, signed: bool = False) -> str:
    digits = "#.3g" if metric == "mae" and abs(value) < 99.5 else ",.0f" if metric == "mae" else ".3f"
    return format(value, ("+" if signed else "") + digits).replace("-", "−")


def span(interval: list[float], metric: str) -> str:
    return " to ".join(number(value, metric) for value in interval)


def label(score: Record) -> str:
    return score["model"] + "".join(f" ({MARKS[mark]})" for mark in score["marks"])


def verdict(comparison: Record) -> str:
    """How the method stands against a baseline, by the interval of their paired difference."""
    low, high = comparison["ci95"]
    if low <= 0 <= high:
        return "not clearly different from"
    return "better than" if (high < 0) == (comparison["metric"] in LOWER_IS_BETTER) else "worse than"


def sentences(results: Record) -> list[str]:
    """One for each target, on its headline metric."""
    return [_sentence(results, target) for target in results["targets"]]


def _sentence(results: Record, target: str) -> str:
    score = next(score for score in results["scores"] if score["target"] == target)
    metric, count = score["metric"], len(score["by_site"])
    sites = f"{count} {'simulated ' if results['simulated'] else ''}held-out site{'s' * (count != 1)}"
    model = MODEL_NAMES[score["model"]] + "".join(f" ({MARKS[mark]})" for mark in score["marks"])
    groups: dict[str, list[str]] = {"better than": [], "not clearly different from": [], "worse than": []}
    for comparison in results["comparisons"]:
        if (comparison["target"], comparison["metric"]) == (target, metric):
            groups[verdict(comparison)].append(MODEL_NAMES[comparison["baseline"]])
    clauses = [f"{words} {_and(names)}" for words, names in groups.items() if names]
    if score["ci95"][0] <= CHANCE[metric]:
        clauses.insert(0, "not clearly above chance")
    return (
        f"On {sites}, {model} predicts {target} with a mean within-site {METRIC_NAMES[metric]} of "
        f"{number(score['value'], metric)} (95% interval {span(score['ci95'], metric)}): {'; '.join(clauses)}."
    )


def _and(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def summary(results: Record) -> str:
    """The findings and the table of scores, for a terminal."""
    rows = [("target", "metric", "model", "score", "95% interval")]
    for s in results["scores"]:
        rows.append(
            (
                s["target"],
                s["metric"],
                label(s),
                number(s["value"], s["metric"]),
                span(s["ci95"], s["metric"]),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*table, "", *sentences(results)])
