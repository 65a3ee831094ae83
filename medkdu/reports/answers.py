"""The short answer for each target, and what to act on. A report opens with them, and a command ends with them."""

from collections.abc import Iterator, Sequence

from medkdu.data.seen import NO_SITE
from medkdu.data.tables.headers import is_age, words_of
from medkdu.evaluation.metrics import LOWER_IS_BETTER
from medkdu.evaluation.model_ids import (
    BEST,
    DEMOGRAPHICS,
    INITIAL,
    PRIOR,
    RANDOM,
    RAW,
    REGIONS,
    SELECTED,
    STACK,
    ModelId,
    Variant,
)
from medkdu.evaluation.records import Alert, Results, Score
from medkdu.reports.findings import (
    METRIC_NAMES,
    against_chance,
    as_one_warning,
    comparisons_of,
    counted,
    data_warnings,
    has_covariates,
    joined,
    number,
    own_alerts,
    scores_of,
    verdict,
)
from medkdu.reports.names import MARKS, describe, in_brackets

_MOST_ACTIONS = 3
_MOST_NAMED = 3
_BESIDE_AN_AGE = {"at", "scan", "mri", "visit", "baseline", "patient", "subject", "in", "y", "yrs", "year", "years"}
_WHERE = {
    "sites": "at a new hospital",
    "subjects": "in new people from the same source",
    "split": "on the held-out split",
    "external": "in this new cohort",
}


def answers(results: Results, saved: str | None = None) -> dict[str, str]:
    """Return the answer for the mean over the targets, if that was scored, and for each target.

    `saved` is the id of the model that the run saved.
    """
    scored = dict.fromkeys(score["target"] for score in results["scores"])
    mean_first = sorted(scored, key=lambda target: target in results["targets"])
    texts: dict[str, str] = {}
    for target in mean_first:
        parts = [_did_pretraining_help(results, target), _how_well(results, target, saved, is_first=not texts)]
        texts[target] = " ".join(filter(None, parts))
    return texts


def scored_as(results: Results, saved: str | None) -> str:
    """Return the model whose held-out scores stand for the saved one. Where folds chose, they count the choosing."""
    is_scored = any(score["model"] == saved for score in results["scores"])
    return saved if saved and is_scored and not results["provenance"].get("winners") else results["headline"]


def main_score(results: Results, target: str, model: str) -> Score | None:
    """Return the score that answers for a target: its error if it is a value, and else its first metric.

    A mean over targets is not answered by its error, since they may have different units.
    """
    by_metric = {score["metric"]: score for score in scores_of(results, target, model)}
    if "mae" in by_metric and target in results["targets"]:
        return by_metric["mae"]
    return next(iter(by_metric.values()), None)


def _did_pretraining_help(results: Results, target: str) -> str:
    """Hold the encoder against what it was before its training, and then against the best of the simple baselines."""
    budget = ModelId.parse(results["headline"]).budget
    encoder = SELECTED if "choices" in results else ModelId(results["method"])
    score = main_score(results, target, str(encoder.with_budget(budget)))
    if score is None:
        return ""
    against = {ModelId.parse(name): each for name, each in comparisons_of(results, score).items()}
    is_frozen = results["method"] == str(INITIAL)  # and so was pretrained before this study
    start = INITIAL if results["provenance"]["start"] and not is_frozen else RANDOM
    before = against.get(start.with_budget(budget))
    if before is None:
        return ""
    if before["ci95"] is None:
        return "There are too few people to tell whether pretraining helped."

    pretraining = "Pretraining, which used this label," if "supervised" in score["marks"] else "Pretraining"
    sign = -1 if score["metric"] in LOWER_IS_BETTER else 1
    if verdict(before) == "worse than":
        return f"{pretraining} did not help here: it made the encoder worse."
    if verdict(before) != "better than":
        is_ahead = sign * before["difference"] > 0
        return f"{pretraining} did not clearly help here." if is_ahead else f"{pretraining} did not help here."

    baselines = [model.with_budget(budget) for model in (RAW, REGIONS, PRIOR)]
    simple = [against[model] for model in baselines if model in against]
    not_beaten = [each for each in simple if verdict(each) != "better than"]
    if not not_beaten:
        return f"{pretraining} helped here."
    rival = min(not_beaten, key=lambda each: sign * each["difference"])
    name = describe(ModelId.parse(rival["baseline"]).base, results)
    if verdict(rival) == "worse than":
        return f"{pretraining} improved the encoder, but it still trails {name}."
    return f"{pretraining} improved the encoder, but not clearly beyond {name}."


def _how_well(results: Results, target: str, saved: str | None, is_first: bool) -> str:
    """Only the first answer says which model was saved."""
    model = scored_as(results, saved)
    score = main_score(results, target, model)
    assert score is not None, "the saved model is scored for every target"
    subject = "On simulated data, the saved model" if results["simulated"] else "The saved model"
    if is_first and (saved or model) not in (results["method"], str(BEST)):
        subject += f", {_what_it_is(saved or model, results)},"
    what = target if target in results["targets"] else f"the {len(results['targets'])} targets"
    if "brain_age" in results and is_age(target):
        what = f"controls' {target}"
    text = f"{subject} predicts {what} {_WHERE[results['protocol']]}"
    text += f" {_measure(score, is_mean=target not in results['targets'])}"
    if score["ci95"] is None:
        return f"{text}{in_brackets(score['marks'])}, but the people are too few for an interval."
    low, high = (_rounded(limit, score["metric"]) for limit in score["ci95"])
    notes = [f"95% interval {low} to {high}", *(MARKS[mark] for mark in score["marks"])]
    text += f" ({'; '.join(notes)})"
    return f"{text}{_doubt(results, score)}."


def _doubt(results: Results, score: Score) -> str:
    """Say so if a score could be had without the model: by guessing, or from the covariates alone."""
    plain = DEMOGRAPHICS.with_budget(ModelId.parse(score["model"]).budget)
    comparison = comparisons_of(results, score).get(str(plain))
    standing = verdict(comparison) if comparison else None
    is_unbeaten = standing not in (None, "better than")
    own = scores_of(results, score["target"], score["model"])
    is_near_chance = any(against_chance(each) not in (None, "above") for each in own)
    # Without covariates, `demographics` gives everyone the commonest class or the mean.
    if is_near_chance or (is_unbeaten and not has_covariates(results, score["target"])):
        return ", which is not clearly better than guessing"
    if is_unbeaten:
        return f", which is {'worse' if standing == 'worse than' else 'not clearly better'} than demographics alone"
    return ""


def _what_it_is(model: str, results: Results) -> str:
    if model == str(STACK):
        return "a combination of several"
    return "the fine-tuned encoder" if ModelId.parse(model).variant == Variant.FINETUNED else describe(model, results)


def _measure(score: Score, is_mean: bool) -> str:
    value = _rounded(score["value"], score["metric"])
    if score["metric"] == "mae":
        if _is_in_years(score["target"]):
            return f"to within {value} years on average"
        return f"to within {value} of its own units on average"
    article = "a" if score["metric"] == "r" else "an"
    return f"with {'a mean' if is_mean else article} {METRIC_NAMES[score['metric']]} of {value}"


def _is_in_years(header: str) -> bool:
    """Say whether a column is a plain age. A `log_age` is not."""
    return is_age(header) and all(is_age(word) or word in _BESIDE_AN_AGE for word in words_of(header))


def _rounded(value: float, metric: str) -> str:
    if metric == "accuracy":
        return f"{value:.1%}"
    if metric == "mae":
        return f"{value:.1f}" if 1 <= value < 99.5 else number(value, metric)
    return f"{value:.3f}" if 0.99 < value < 1 else f"{value:.2f}"


def actions(results: Results) -> list[str]:
    """Return at most three things to act on, the gravest first. The report has all the rest."""
    return list(_all_actions(results))[:_MOST_ACTIONS]


def _all_actions(results: Results) -> Iterator[str]:
    yield from results["rules"].notices
    alerts = own_alerts(results["alerts"], results["headline"])
    if trainings := _of_kind(alerts, "training"):
        others = f" The report has {counted(len(trainings) - 1, 'more such failure')}." if trainings[1:] else ""
        yield f"Mend the training, and run it again. {trainings[0]['text']}{others}"
    if broken := _of_kind(alerts, "constant"):
        yield f"Do not use the predictions of {_targets(broken)}: they are nearly the same for everyone."
    if results["shared_sites"]:
        sites = _named(results["shared_sites"])
        yield f"Do not call {sites} unseen: the model has seen other people's scans from there."
    if misfits := _of_kind(alerts, "level", "saturated", "range"):
        yield _remedy_for_misfits(misfits)
    if untested := _of_kind(alerts, "untested"):
        yield untested[0]["text"]
    if count := sum(map(len, results["skipped"].values())):
        yield f"Look at the rows that were left out for {counted(count, 'problem')}. check.html names them."
    start = results["provenance"]["start"]
    if start and start["gaps"]:
        yield "Make sure that the starting weights were not trained on these people. medkdu cannot check that."
    if count := len(data_warnings(results)):
        yield f"Read the report's {'warning' if count == 1 else counted(count, 'warning')} before you quote a figure."


def _remedy_for_misfits(alerts: Sequence[Alert]) -> str:
    sites = list(dict.fromkeys(site for alert in alerts for site in alert["sites"] if site != NO_SITE))
    where = f" at {_named(sites)}" if sites else ""
    if _of_kind(alerts, "level", "saturated"):
        remedy = "Before you use the model at a hospital, calibrate it on a few scans from there (medkdu calibrate)."
        return f"{remedy} Its predictions of {_targets(alerts)} were off{where}."
    return f"Look at the scans behind the impossible predictions of {_targets(alerts)}{where}, in predictions.csv."


def _of_kind(alerts: Sequence[Alert], *kinds: str) -> list[Alert]:
    return [alert for alert in alerts if set(kinds) & set(alert["kinds"])]


def _targets(alerts: Sequence[Alert]) -> str:
    return _named(list(dict.fromkeys(str(alert["target"]) for alert in alerts)))


def _named(names: Sequence[str]) -> str:
    others = len(names) - _MOST_NAMED
    return joined([*names[:_MOST_NAMED], f"{others} more"] if others > 1 else names)


def summary(results: Results, saved: str | None = None) -> str:
    """Return for a terminal how the saved model failed, if it did, and then the answers and what to act on."""
    blocks = [[f"Warning: {text}" for text in as_one_warning(results)], list(answers(results, saved).values())]
    if steps := actions(results):
        blocks.append(["What to do:", *(f"{at}. {text}" for at, text in enumerate(steps, start=1))])
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)
