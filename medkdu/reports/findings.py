"""Says in words what results.json holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from medkdu.evaluation.metrics import CHANCE, LOWER_IS_BETTER
from medkdu.evaluation.model_ids import BEST, DEMOGRAPHICS, RAW, SELECTED, STACK, ModelId, Variant
from medkdu.evaluation.records import Comparison, Results, Score
from medkdu.model.info import EncoderInfo
from medkdu.recipe.traits import TRAITS
from medkdu.runs.folder import SCORE_AGAIN

Record = dict[str, Any]
# What results.json and model.json have in common: the method, the modality and the alerts.
Described = Mapping[str, Any]

METRIC_NAMES = {"auc": "AUC", "accuracy": "accuracy", "mae": "MAE", "r": "correlation"}
POOLED_NAMES = {"balanced_accuracy": "balanced accuracy", "mae": "MAE", "r2": "R²"}
BASELINE_LABELS = {
    "initial": "the encoder as it was given",
    "random": "an untrained encoder",
    "prior": "the prior alone",
    "raw": "a linear model on voxels",
    "regions": "regional volumes",
    "features": "the table's features",
    "demographics": "demographics",
    "stack": "the stack",
    "selected": "the selected candidate",
    "best": "the model chosen inside each fold",
}
MARKS = {
    "supervised": "pretrained with this label",
    "shared_sites": "saw scans of held-out sites",
    "adapted": "used the held-out site's unlabelled scans",
}
OPERATING_NAMES = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "prevalence": "prevalence",
}
TOO_FEW = "too few to tell"
SWEEP_CAUTION = (
    "Picking the best run by these scores overstates its score, since all runs are scored on the same held-out scans. "
    "Report them all, or score the chosen one on new data."
)
_EARLIER_RULES = "These scores were made by an earlier medkdu, by earlier rules: every site counted equally"
_TODAYS_RULES = f"medkdu compare RUN scores its stored predictions by today's rules. {SCORE_AGAIN}"
# The version of a run's scoring -> what stands above its scores.
_EARLIER_SCORING = {
    1: f"{_EARLIER_RULES}, the intervals can be too narrow, and the probabilities are not calibrated. {_TODAYS_RULES}",
    2: f"{_EARLIER_RULES}, however small it was. {_TODAYS_RULES}",
}


def describe(name: str, results: Described) -> str:
    model = ModelId.parse(name)
    if name == results["method"]:
        return results["method_label"]
    if model.variant == Variant.KNN:
        return "the nearest neighbours in the same features"
    if model.variant == Variant.FINETUNED:
        return "the same encoder after fine-tuning"
    if model.variant == Variant.ADAPTED:
        return f"{describe(model.base, results)}, moved by the held-out site's own scans"
    if model.variant == Variant.COVARIATES:
        return f"{describe(model.base, results)} with the covariates"
    if model == RAW and not TRAITS[results["modality"]].is_volume:
        return "a linear model on pixels"
    if model == DEMOGRAPHICS and TRAITS[results["modality"]].benchmark:
        return "the commonest class"
    return (
        results["method_label"] if model.base == ModelId.parse(results["method"]).base else BASELINE_LABELS[model.base]
    )


def glossary(models: Iterable[str], results: Described) -> str:
    """Return a caption's sentence on what the models' names stand for."""
    meanings = {name: describe(name, results) for name in models}
    if str(STACK) in meanings:
        meanings[str(STACK)] = "a weighted sum of several models"
    entries = [f"{name}: {meaning}" for name, meaning in meanings.items() if meaning != name]
    return "; ".join(entries) + "." if entries else ""


def saved_label(info: EncoderInfo) -> str:
    """Return what a sentence calls a saved model."""
    if ModelId.parse(info.model).variant == Variant.FINETUNED:
        return f"{info.method_label} after fine-tuning"
    return describe(info.model, info.as_json())


def headline_model(results: Described) -> str:
    """Return the model that a run's report leads with, or that a model.json describes."""
    return results.get("headline") or results.get("model") or results["method"]


def within_sites(results: Results) -> bool:
    return results["protocol"] == "sites" or any(len(score["by_site"]) > 1 for score in results["scores"])


def is_weighted(results: Described) -> bool:
    """Say whether sites count by how much they can tell. Up to scoring 2 they counted equally."""
    return results["scoring"] >= 3


def number(value: float, metric: str, signed: bool = False) -> str:
    digits = "#.3g" if metric == "mae" and abs(value) < 99.5 else ",.0f" if metric == "mae" else ".3f"
    return format(value, ("+" if signed else "") + digits).replace("-", "−")


def span(interval: list[float] | None, metric: str) -> str:
    if interval is None:
        return TOO_FEW
    return " to ".join(number(value, metric) for value in interval)


def label(score: Mapping[str, Any]) -> str:
    return score["model"] + "".join(f" ({MARKS[mark]})" for mark in score["marks"])


def by_label_budget(results: Results, target: str) -> dict[str, dict[float, Score]]:
    """Model -> budget of labels -> its headline score. Empty if every model had all labels."""
    scores = [score for score in results["scores"] if score["target"] == target]
    found: dict[str, dict[float, Score]] = {}
    for score in filter(lambda score: score["metric"] == scores[0]["metric"], scores):
        model = ModelId.parse(score["model"])
        found.setdefault(str(model.with_budget(1)), {})[model.budget] = score
    return {
        model: {budget: own[budget] for budget in [*sorted(own.keys() - {1}), 1]}
        for model, own in found.items()
        if len(own) > 1
    }


def verdict(comparison: Comparison) -> str | None:
    """Say how the method stands against a baseline, by the interval of their paired difference, if there is one."""
    if comparison["ci95"] is None:
        return None
    low, high = comparison["ci95"]
    if low <= 0 <= high:
        return "not clearly different from"
    return "better than" if (high < 0) == (comparison["metric"] in LOWER_IS_BETTER) else "worse than"


def headline_alerts(results: Described) -> list[str]:
    """Return what must be read before the scores of a run or a saved model: their age, and how it failed."""
    return [*earlier_scoring(results), *own_alerts(results)]


def earlier_scoring(results: Described) -> list[str]:
    return [] if is_weighted(results) else [_EARLIER_SCORING[results["scoring"]]]


def own_alerts(results: Described) -> list[str]:
    """Return how the training failed, and the predictions of the model that is saved."""
    saved = ModelId.parse(headline_model(results))
    leading = {BEST, saved, saved.with_variant(Variant.FINETUNED), saved.with_variant(Variant.ADAPTED)}
    return [
        alert["text"]
        for alert in results["alerts"]
        if ModelId.parse(alert["model"]) in leading or {"training", "untested"}.intersection(alert["kinds"])
    ]


def sentences(results: Results) -> list[str]:
    """Return the findings for each target, on all its metrics. The mean over targets, if there is one, comes first."""
    names = dict.fromkeys(score["target"] for score in results["scores"])
    targets = sorted(names, key=lambda name: name in results["targets"])
    return [*(text for target in targets for text in sentences_about(results, target)), *_brain_age(results)]


def sentences_about(results: Results, target: str) -> list[str]:
    models = dict.fromkeys([headline_model(results), results["method"]])
    return [*(_finding(results, target, model) for model in models), *_added_value(results, target)]


def opening(results: Results, is_brief: bool) -> list[str]:
    """Return the findings that a page starts with. If it `is_brief`, those of single targets are left for later."""
    if not is_brief:
        return sentences(results)
    means = dict.fromkeys(score["target"] for score in results["scores"] if score["target"] not in results["targets"])
    return [*(text for mean in means for text in sentences_about(results, mean)), *_brain_age(results)]


def against_chance(score: Score) -> str | None:
    if score["metric"] not in CHANCE or score["ci95"] is None:
        return None
    low, high = score["ci95"]
    chance = CHANCE[score["metric"]]
    return "above" if low > chance else "below" if high < chance else "not clearly above"


def _added_value(results: Results, target: str) -> list[str]:
    """Answer whether the leading model adds anything to the covariates, by the target's first metric."""
    headline = ModelId.parse(headline_model(results)).base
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


def _finding(results: Results, target: str, method: str) -> str:
    first, *others = [x for x in results["scores"] if (x["target"], x["model"]) == (target, method)]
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
    model = describe(method, results) + "".join(f" ({MARKS[mark]})" for mark in first["marks"])
    text = f"On {_where(results, first)}, {model} predicts {name} with {kind} "
    text += f"{METRIC_NAMES[first['metric']]} of {_judged(results, first)}"
    for score in others:
        other_sites = len(score["by_site"]) != len(first["by_site"])
        where = f" on {_where(results, score)}" if other_sites else ""
        text += f" Its {METRIC_NAMES[score['metric']]}{where} is {_judged(results, score)}"
    return text


def _where(results: Results, score: Score) -> str:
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


def _judged(results: Results, score: Score) -> str:
    """Give a score with its interval, and how it stands against chance and the baselines."""
    metric, value = score["metric"], number(score["value"], score["metric"])
    if score["ci95"] is None:
        return f"{value}, but the subjects are {TOO_FEW}: there is no interval and no verdict."
    groups: dict[str, list[str]] = {"better than": [], "not clearly different from": [], "worse than": []}
    for comparison in results["comparisons"]:
        same = (comparison["model"], comparison["target"], comparison["metric"]) == (
            score["model"],
            score["target"],
            metric,
        )
        if same and ModelId.parse(comparison["baseline"]).is_plain and (words := verdict(comparison)):
            groups[words].append(describe(comparison["baseline"], results))
    clauses = [f"{words} {joined(names)}" for words, names in groups.items() if names]
    if against_chance(score) not in (None, "above"):
        clauses.insert(0, f"{against_chance(score)} chance")
    text = f"{value} (95% interval {span(score['ci95'], metric)})"
    return f"{text}: {'; '.join(clauses)}." if clauses else f"{text}."


def joined(names: list[str]) -> str:
    """A comma keeps the last name out of a phrase before it, as in "a model on pixels, and demographics"."""
    conjunction = ", and " if len(names) > 1 and " on " in names[-2] else " and "
    return conjunction.join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(results: Results) -> str:
    """Return the table of scores, the findings and the alerts, for a terminal."""
    rows = [("target", "metric", "model", "score", "95% interval")]
    rows += map(_cells, results["scores"])
    lines = [aligned(rows), "", *sentences(results)]
    others = baseline_alerts(results)
    failed = list(dict.fromkeys(alert["model"] for alert in results["alerts"] if alert["text"] in others))
    if failed:
        lines.append(f"Of the other models, {joined(failed)} failed at some site. The report says how.")
    return "\n".join([*lines, *(f"Warning: {text}" for text in [*earlier_scoring(results), *as_one_warning(results)])])


def baseline_alerts(results: Described) -> list[str]:
    """Return how the other models failed, which can be all that the saved model's lead over them shows."""
    own = own_alerts(results)
    return [alert["text"] for alert in results["alerts"] if alert["text"] not in own]


def as_one_warning(results: Described) -> list[str]:
    """Join the saved model's alerts, if it has any."""
    alerts = own_alerts(results)
    return [" ".join(alerts)] if alerts else []


def data_warnings(results: Described) -> list[str]:
    """Return the stored warnings that repeat no alert."""
    alerts = {alert["text"] for alert in results["alerts"]}
    return [text for text in results["warnings"] if text not in alerts]


def all_warnings(results: Described) -> list[str]:
    """Return every warning of a run, with the saved model's own alerts first."""
    return [*earlier_scoring(results), *as_one_warning(results), *data_warnings(results)]


def sweep_summary(sweep: Record) -> str:
    """Return the method's scores in each finished run, and what went wrong in it."""
    rows = [("run", "target", "metric", "model", "score", "95% interval")]
    for run in sweep["runs"]:
        shown = {score["model"] for score in run["scores"][:1]} | {str(STACK), str(SELECTED), run.get("headline")}
        rows += [(run["folder"], *_cells(score)) for score in run["scores"] if score["model"] in shown]
    warnings = by_run({run["folder"]: run["warnings"] for run in sweep["runs"]})
    return "\n".join([aligned(rows), "", *(f"Warning: {text}" for text in warnings), SWEEP_CAUTION])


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


def _cells(score: Score) -> tuple[str, str, str, str, str]:
    metric = score["metric"]
    return score["target"], metric, label(score), number(score["value"], metric), span(score["ci95"], metric)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
