"""Puts results into words, for pages, figures, the manuscript and the terminal alike.

From top to bottom: numbers and lists, the findings, the warnings, and the summary of a sweep.
"""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from medkdu import upgrade
from medkdu.evaluation.metrics import CHANCE, LOWER_IS_BETTER
from medkdu.evaluation.model_ids import BEST, DEMOGRAPHICS, SELECTED, STACK, ModelId, Variant
from medkdu.evaluation.records import Alert, Comparison, Limits, Results, Score
from medkdu.evaluation.scores import Record
from medkdu.model.info import ModelInfo
from medkdu.reports.names import describe, in_brackets, label

METRIC_NAMES = {"auc": "AUC", "accuracy": "accuracy", "mae": "MAE", "r": "correlation"}
POOLED_NAMES = {"balanced_accuracy": "balanced accuracy", "mae": "MAE", "r2": "R²"}
OPERATING_NAMES = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "prevalence": "prevalence",
}
_TOO_FEW = "too few to tell"
SWEEP_CAUTION = (
    "Picking the best run by these scores overstates its score, since all runs are scored on the same held-out scans. "
    "Report them all, or score the chosen one on new data."
)


def number(value: float, metric: str, signed: bool = False) -> str:
    """Format a score. An MAE is in its target's unit, so it gets three digits, and any other three decimals."""
    digits = ".3f"
    if metric == "mae":
        digits = "#.3g" if abs(value) < 99.5 else ",.0f"
    return format(value, ("+" if signed else "") + digits).replace("-", "−")


def span(interval: Limits, metric: str) -> str:
    """Format an interval as "low to high"."""
    if interval is None:
        return _TOO_FEW
    return " to ".join(number(value, metric) for value in interval)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(items: Iterable[object]) -> str:
    """Join items as "a, b and c".

    A comma keeps the last one out of a phrase before it, as in "a model on pixels, and demographics".
    """
    names = list(map(str, items))
    if len(names) < 2:
        return "".join(names)
    conjunction = ", and " if " on " in names[-2] else " and "
    return ", ".join(names[:-1]) + conjunction + names[-1]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Lay out a table in columns, for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def within_sites(results: Results) -> bool:
    """Return whether the scores are means of each site's own."""
    return results["protocol"] == "sites" or any(len(score["by_site"]) > 1 for score in results["scores"])


def has_covariates(results: Results, target: str) -> bool:
    """Return whether `demographics` had anything to go by for a target, or for any of those of a mean."""
    targets = [target] if target in results["targets"] else results["targets"]
    return any(each["target"] in targets and each["by"] != "site" for each in results["confounds"])


def verdict(comparison: Comparison) -> str | None:
    """Say how the method stands against a baseline, by the interval of their paired difference, if there is one."""
    if comparison["ci95"] is None:
        return None
    low, high = comparison["ci95"]
    if low <= 0 <= high:
        return "not clearly different from"
    return "better than" if (high < 0) == (comparison["metric"] in LOWER_IS_BETTER) else "worse than"


def against_chance(score: Score) -> str | None:
    """Say how a score stands against chance, if its metric has such a level and it has an interval."""
    if score["metric"] not in CHANCE or score["ci95"] is None:
        return None
    low, high = score["ci95"]
    if low > CHANCE[score["metric"]]:
        return "above"
    return "below" if high < CHANCE[score["metric"]] else "not clearly above"


def sentences(results: Results, is_brief: bool = False) -> list[str]:
    """Return the findings: on the mean over the targets if there is one, and unless `is_brief` on each target."""
    names = dict.fromkeys(score["target"] for score in results["scores"])
    targets = [name for name in names if name not in results["targets"]]
    if not is_brief:
        targets += [name for name in names if name in results["targets"]]
    return [*(text for target in targets for text in sentences_about(results, target)), *_brain_age(results)]


def sentences_about(results: Results, target: str) -> list[str]:
    """Return the findings on one target: those of the leading model, and of the method where that is another."""
    models = dict.fromkeys([results["headline"], results["method"]])
    return [*(_finding(results, target, model) for model in models), *_added_value(results, target)]


def _finding(results: Results, target: str, model: str) -> str:
    """Say how well a model predicts a target, by each of its metrics."""
    first, *others = scores_of(results, target, model)
    is_mean = target not in results["targets"]
    name = f"the {len(results['targets'])} targets" if is_mean else target
    if "brain_age" in results and target.casefold() == "age":
        name = f"controls' {target}"
    if within_sites(results):
        kind = "a mean within-site"
    elif is_mean:
        kind = "a mean"
    else:
        kind = "a" if first["metric"] == "r" else "an"
    subject = describe(model, results) + in_brackets(first["marks"])
    text = f"On {_held_out(results, first)}, {subject} predicts {name} with {kind} "
    text += f"{METRIC_NAMES[first['metric']]} of {_with_verdicts(results, first)}"
    for score in others:
        other_sites = len(score["by_site"]) != len(first["by_site"])
        where = f" on {_held_out(results, score)}" if other_sites else ""
        text += f" Its {METRIC_NAMES[score['metric']]}{where} is {_with_verdicts(results, score)}"
    return text


def _held_out(results: Results, score: Score) -> str:
    """Name what a score was taken on."""
    held_out = "simulated held-out" if results["simulated"] else "held-out"
    if results["protocol"] == "subjects":
        return f"{held_out} subjects, by cross-validation"
    if results["protocol"] == "split":
        return f"the {held_out} test split"
    if results["protocol"] == "external":
        sites = f" at {len(score['by_site'])} sites" if len(score["by_site"]) > 1 else ""
        return f"a new {'simulated ' if results['simulated'] else ''}cohort{sites}"
    counts = [len(score["by_site"])]
    if score["target"] not in results["targets"]:
        own = [x for x in results["scores"] if (x["model"], x["metric"]) == (score["model"], score["metric"])]
        counts = [len(x["by_site"]) for x in own if x["target"] in results["targets"]]
    total = max(len(score["by_site"]), *counts)
    text = f"{total} {held_out} site{'s' if total > 1 else ''}"
    if min(counts) == total:
        return text
    each = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else str(counts[0])
    return f"{text} (each target can be scored at {each} of them)"


def _with_verdicts(results: Results, score: Score) -> str:
    """Give a score with its interval, and how it stands against chance and the baselines."""
    metric, value = score["metric"], number(score["value"], score["metric"])
    if score["ci95"] is None:
        return f"{value}, but the subjects are {_TOO_FEW}: there is no interval and no verdict."
    budget = ModelId.parse(score["model"]).budget
    groups: dict[str, list[str]] = {"better than": [], "not clearly different from": [], "worse than": []}
    for baseline, comparison in comparisons_of(results, score).items():
        other = ModelId.parse(baseline)
        if other.variant is None and other.budget == budget and (words := verdict(comparison)):
            groups[words].append(describe(other.base, results))
    clauses = [f"{words} {joined(names)}" for words, names in groups.items() if names]
    if against_chance(score) not in (None, "above"):
        clauses.insert(0, f"{against_chance(score)} chance")
    text = f"{value} (95% interval {span(score['ci95'], metric)})"
    return f"{text}: {'; '.join(clauses)}." if clauses else f"{text}."


def scores_of(results: Results, target: str, model: str) -> list[Score]:
    """Return a model's scores for a target, one for each metric."""
    return [score for score in results["scores"] if (score["target"], score["model"]) == (target, model)]


def comparisons_of(results: Results, score: Score) -> dict[str, Comparison]:
    """Return a score's difference from that of each baseline."""
    key = itemgetter("model", "target", "metric")
    return {each["baseline"]: each for each in results["comparisons"] if key(each) == key(score)}


def _added_value(results: Results, target: str) -> list[str]:
    """Answer whether the leading model adds anything to the covariates, by the target's first metric."""
    headline = ModelId.parse(results["headline"]).base
    for each in sorted(results["comparisons"], key=lambda each: ModelId.parse(each["model"]).base != headline):
        is_with_covariates = ModelId.parse(each["model"]).variant == Variant.COVARIATES
        if is_with_covariates and (each["target"], each["baseline"]) == (target, str(DEMOGRAPHICS)):
            metric = each["metric"]
            change = f"{METRIC_NAMES[metric]} {number(each['difference'], metric, signed=True)}"
            return [
                f"For {target}, {describe(each['model'], results)} is {verdict(each) or 'not judged against'} the "
                f"covariates alone: {change} (95% interval {span(each['ci95'], metric)})."
            ]
    return []


def _brain_age(results: Results) -> list[str]:
    texts = []
    for group in results["brain_age"]["groups"] if "brain_age" in results else ():
        if group["difference"] is None:
            texts.append(
                f"No site has both controls and the group {group['group']}, so their brain ages are not compared."
            )
        else:
            texts.append(
                f"The brain-age gap of the group {group['group']} differs from the controls' by "
                f"{number(group['difference'], 'mae', signed=True)} (95% interval {span(group['ci95'], 'mae')}), "
                "within sites and at equal age."
            )
    return texts


def headline_alerts(results: Results) -> list[str]:
    """Return what must be read before a run's scores: how they were made, and how the leading model failed."""
    return [*results["rules"].notices, *_texts(own_alerts(results["alerts"], results["headline"]))]


def model_alerts(info: ModelInfo) -> list[str]:
    """Return the same for a saved model."""
    return [*upgrade.rules(info.scoring).notices, *_texts(own_alerts(info.alerts, info.model))]


def own_alerts(alerts: Iterable[Alert], model: str) -> list[Alert]:
    """Return how the training failed, and the predictions of this model."""
    saved = ModelId.parse(model)
    leading = {BEST, saved, saved.with_variant(Variant.FINETUNED), saved.with_variant(Variant.ADAPTED)}
    return [
        alert
        for alert in alerts
        if ModelId.parse(alert["model"]) in leading or {"training", "untested"}.intersection(alert["kinds"])
    ]


def _texts(alerts: Iterable[Alert]) -> list[str]:
    return [alert["text"] for alert in alerts]


def baseline_alerts(results: Results) -> list[str]:
    """Return how the other models failed, which can be all that the saved model's lead over them shows."""
    own = own_alerts(results["alerts"], results["headline"])
    return _texts(alert for alert in results["alerts"] if alert not in own)


def as_one_warning(results: Results) -> list[str]:
    """Join the leading model's alerts, if it has any."""
    alerts = own_alerts(results["alerts"], results["headline"])
    return [" ".join(_texts(alerts))] if alerts else []


def data_warnings(results: Results) -> list[str]:
    """Return the stored warnings that repeat no alert."""
    alerts = {alert["text"] for alert in results["alerts"]}
    return [text for text in results["warnings"] if text not in alerts]


def all_warnings(results: Results) -> list[str]:
    """Return every warning of a run, with the saved model's own alerts first."""
    return [*results["rules"].notices, *as_one_warning(results), *data_warnings(results)]


def by_run(warnings: Mapping[str, Sequence[str]]) -> list[str]:
    """Give each warning once, after the runs that have it. Those that set a run apart come first."""
    runs: dict[str, list[str]] = {}
    for name, texts in warnings.items():
        for text in texts:
            runs.setdefault(text, []).append(name)
    lines = []
    for text, names in sorted(runs.items(), key=lambda item: len(item[1]) == len(warnings)):
        who = "Every run" if len(names) == len(warnings) > 1 else joined(names)
        lines.append(f"{who}: {text}")
    return lines


def sweep_summary(sweep: Record) -> str:
    """Return the method's scores in each finished run, and what went wrong in it."""
    rows = [("run", "target", "metric", "model", "score", "95% interval")]
    for run in sweep["runs"]:
        shown = {score["model"] for score in run["scores"][:1]} | {str(STACK), str(SELECTED), run.get("headline")}
        rows += [(run["folder"], *_cells(score)) for score in run["scores"] if score["model"] in shown]
    warnings = by_run({run["folder"]: run["warnings"] for run in sweep["runs"]})
    return "\n".join([aligned(rows), "", *(f"Warning: {text}" for text in warnings), SWEEP_CAUTION])


def _cells(score: Score) -> tuple[str, str, str, str, str]:
    metric = score["metric"]
    return score["target"], metric, label(score), number(score["value"], metric), span(score["ci95"], metric)
