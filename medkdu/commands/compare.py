"""`medkdu compare`: the scores of finished runs side by side, with their differences paired over the same subjects.

Runs that differ only in their seed form one arm. Each arm gives the table a few entries, and each entry a row for each
metric.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, cast

import numpy as np

from medkdu import upgrade
from medkdu.errors import InputError, listing
from medkdu.evaluation import intervals, log_odds
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import POOLED, Target
from medkdu.evaluation.model_ids import (
    BASELINES,
    BEST,
    DEMOGRAPHICS,
    INITIAL,
    SELECTED,
    STACK,
    ModelId,
    Variant,
    budget_name,
    budget_suffix,
)
from medkdu.evaluation.records import Results
from medkdu.evaluation.scores import Scored, pooled_score
from medkdu.files import atomic_folder, require_new, write_bytes, write_csv, write_json, write_text
from medkdu.reports import comparison
from medkdu.reports.findings import as_one_warning, baseline_alerts, by_run, data_warnings, has_covariates
from medkdu.reports.names import name_of
from medkdu.reports.privacy import shared_alerts, shared_text, shared_warnings, without_folders
from medkdu.runs.folder import RunFolder
from medkdu.runs.predictions import SCAN_COLUMNS, FinishedRun, load_run
from medkdu.runs.sweeps import runs_in

# An arm's name -> its runs, one for each seed.
Arms = Mapping[str, Sequence[FinishedRun]]

_LONGEST_NAME = 50


def compare(paths: Sequence[Path], out: Path | None) -> str:
    """Return the table as text. With `out`, write it there as HTML, CSV, LaTeX and JSON too, with its plot.

    A sweep's folder stands for its runs, and a run counts once however often it is named.
    """
    if out:
        require_new(out, folder=True)
    folders = dict.fromkeys(run.path.resolve() for path in paths for run in runs_in(path.expanduser()))
    runs = [load_run(folder) for folder in folders]
    targets = _shared_targets(runs)
    names = short_names([str(folder) for folder in folders])
    arms = _named_arms(runs, names)
    content = {
        "simulated": any(run.results["simulated"] for run in runs),
        "protocol": runs[0].results["protocol"],
        "runs": {name: [names[str(run.path)] for run in seeds] for name, seeds in arms.items()},
        "rows": _all_rows(arms, targets),
    }
    warnings, shared = {}, {}
    for run in runs:
        name = names[str(run.path)]
        warnings[name], shared[name] = _warnings(run)
    text = comparison.as_text(content | {"warnings": by_run(warnings)})
    if out is None:
        return f"{text}\n\nAdd --out DIR for the forest plot, CSV and LaTeX."
    content["warnings"] = by_run(shared)
    with atomic_folder(out.absolute()) as scratch:
        write_json(scratch / "comparison.json", content)
        write_csv(scratch / "comparison.csv", *comparison.as_cells(content))
        write_text(scratch / "comparison.tex", comparison.as_latex(content))
        figures = comparison.as_figures(content)
        for kind, figure in figures.items():
            write_bytes(scratch / f"comparison.{kind}", figure)
        write_text(scratch / "comparison.html", comparison.as_html(content, figures["svg"]))
    return f"{text}\n\nThe table and forest plot: {out / 'comparison.html'}"


def _warnings(run: FinishedRun) -> tuple[list[str], list[str]]:
    """Return the warnings that hold once a run's predictions are scored anew: whole, and without ids and paths."""
    results = cast(Results, upgrade.compared_results(run.results, run.path))
    objective = RunFolder(run.path).objective_warning()

    def alerts(of: Results) -> list[str]:
        return [*filter(None, [objective]), *as_one_warning(of), *baseline_alerts(of), *of["rules"].notices]

    shared = results | {"alerts": shared_alerts(results)}
    return [*alerts(results), *data_warnings(results)], [*map(shared_text, alerts(shared)), *shared_warnings(results)]


def _shared_targets(runs: Sequence[FinishedRun]) -> list[str]:
    """Return the targets that all runs have, and refuse runs whose predictions of them cannot be paired."""
    first, *others = runs
    names = [name for name in first.results["targets"] if all(name in run.results["targets"] for run in others)]
    if not names:
        raise InputError(f"{listing(run.path for run in runs)}: these runs have no target in common. Compare others.")
    for run in others:
        for name in names:
            _require_paired(run, first, name)
    return names


def _require_paired(run: FinishedRun, reference: FinishedRun, target: str) -> None:
    """Refuse a run that did not score the reference's scans, in the same folds, against the same truth."""
    refusal = f"{run.path} cannot be paired with {reference.path}:"
    expected = reference.scored_scans(target)
    actual = run.scored_scans(target)

    unpaired = expected.index.symmetric_difference(actual.index)
    if len(unpaired):
        raise InputError(f"{refusal} only one of them scores {listing(unpaired, 4)}. Run both on the same subjects.")
    for column in SCAN_COLUMNS:
        differing = expected.index[expected[column] != actual[column]]
        if len(differing):
            raise InputError(
                f"{refusal} the {column} differs for {listing(differing, 4)}. Run both with one table and folds."
            )

    expected_target = reference.target(target)
    actual_target = run.target(target)
    if expected_target.classes != actual_target.classes or expected_target.metrics != actual_target.metrics:
        raise InputError(f'{refusal} "{target}" has other classes. Run both with the same eval.targets.')


def _named_arms(runs: Sequence[FinishedRun], run_names: Mapping[str, str]) -> Arms:
    """Group the runs into arms, and name each.

    A name is the method, and how the arm differs from the first. Where that is too long or does not tell it from
    another arm, it is the method and the run's folder.
    """
    arms = _group_seeds(runs)
    weights_names = short_names([seeds[0].weights for seeds in arms if seeds[0].weights])
    weights_differ = len({seeds[0].weights for seeds in arms}) > 1

    named: dict[str, list[FinishedRun]] = {}
    for seeds in arms:
        run = seeds[0]
        words = [run.method]
        if weights_differ and run.weights:
            words.append(f"weights={weights_names[run.weights]}")
        words += _changed_keys(run, runs[0])
        name = " ".join(words)
        if len(name) > _LONGEST_NAME or name in named:
            name = f"{run.method} {run.path.name}"
        if name in named:
            name = f"{run.method} {run_names[str(run.path)]}"
        named[name] = seeds
    return named


def _group_seeds(runs: Sequence[FinishedRun]) -> list[list[FinishedRun]]:
    """Group the runs that have one recipe and one set of data."""
    arms: dict[str, list[FinishedRun]] = {}
    for run in runs:
        # The fingerprint of the data covers the starting weights too.
        recipe_and_data = repr((run.recipe | {"seed": 0}, run.results["provenance"]["data"]))
        seeds = arms.setdefault(recipe_and_data, [])
        for earlier in seeds:
            if earlier.recipe["seed"] == run.recipe["seed"]:
                raise InputError(
                    f"{run.path} repeats {earlier.path}, seed and all, and would count twice. Give one of them."
                )
        seeds.append(run)
    return list(arms.values())


def _changed_keys(run: FinishedRun, reference: FinishedRun) -> list[str]:
    """Return `key=value` for each key of the recipe that differs from the reference's."""
    left_out = {"seed", "method"}
    if run.method != reference.method:
        left_out.add("revision")  # each method counts its own
    changed = []
    for key, value in run.recipe.items():
        if key not in left_out and value != reference.recipe.get(key):
            changed.append(f"{key}={_as_typed(without_folders(value))}")
    return changed


def _as_typed(value: object) -> str:
    """Return a list as a command line takes it, and a transform without arguments by its name alone."""
    if isinstance(value, list):
        return ",".join(map(_as_typed, value))
    if isinstance(value, dict) and not any(value.values()):
        return ",".join(value)
    return str(value)


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Name each path or hub name by as few of its last parts as tell it from the others."""
    parts = {path: PurePath(path).parts for path in paths}
    names = {}
    for path, own_parts in parts.items():
        others = [other_parts for other, other_parts in parts.items() if other != path]
        length = 2 if own_parts[-1:] == ("model",) else 1  # every run has a model/ folder, so that alone says nothing
        while length < len(own_parts) and any(other[-length:] == own_parts[-length:] for other in others):
            length += 1
        names[path] = PurePath(*own_parts[-length:]).as_posix()
    return names


@dataclass(frozen=True)
class Entry:
    """A model in the table.

    Attributes:
        name: Its id in the files, such as "kdu, stack".
        predictions: For each seed, an array for each draw of the labels.
        title: What a reader calls it.
    """

    name: str
    marks: Sequence[str]
    predictions: Sequence[Sequence[np.ndarray]]
    title: str = ""


def _all_rows(arms: Arms, targets: Sequence[str]) -> list[dict[str, Any]]:
    """Return a row for each target, metric and model, with Holm's correction over all of them."""
    reference = next(iter(arms.values()))[0]
    rows: list[dict[str, Any]] = []
    for target_name in targets:
        target = reference.target(target_name)
        for budget in _shared_budgets(arms, target):
            entries: list[Entry] = []
            for arm_name, seeds in arms.items():
                entries += _arm_entries(arm_name, seeds, target, budget, is_first=not entries)
            entries += _baseline_entries(arms, target, budget)
            for row in compare_entries(target, entries, _units(reference, target)):
                rows.append(row | {"labels": budget_name(budget)})

    tested = [row for row in rows if row["p"] is not None]
    corrected = intervals.holm([row["p"] for row in tested])
    for row, p_holm in zip(tested, corrected, strict=True):
        row["p_holm"] = p_holm
    return rows


def compare_entries(target: Target, entries: Sequence[Entry], units: Units) -> Iterator[dict[str, Any]]:
    """Yield each entry's mean over its seeds, and that minus the first entry's."""
    for metric in target.metrics:
        reference = None
        for entry in entries:
            scored = [Scored.of(metric, target, draws, units) for draws in entry.predictions]
            seeds = [each.mean for each in scored]
            pooled = float(np.mean([pooled_score(metric, target, draws) for draws in entry.predictions]))
            mean = intervals.over_seeds(seeds)
            row: dict[str, Any] = {
                "target": target.name,
                "metric": metric,
                "model": entry.name,
                "name": entry.title,
                "marks": list(entry.marks),
                "seeds": len(seeds),
                "value": mean.value,
                "ci95": intervals.interval(mean),
                "site_mean": float(np.mean([each.parts.unweighted.sum() for each in scored])),
                "pooled": {} if np.isnan(pooled) else {POOLED[metric]: pooled},
                "seed_sd": None,
                "difference": None,
                "difference_ci95": None,
                "p": None,
                "p_holm": None,
            }
            if len(seeds) > 1:
                row["seed_sd"] = float(np.std([seed.value for seed in seeds], ddof=1))
            if reference is None:
                reference = mean
            else:
                row["difference"] = mean.value - reference.value
                row["difference_ci95"] = intervals.difference_interval(mean, reference)
                row["p"] = intervals.p_value(mean, reference)
            yield row


def _units(run: FinishedRun, target: Target) -> Units:
    scans = run.scored_scans(target.name)
    folds = scans["fold"].to_numpy(str).astype(int)
    return Units(scans["site"].to_numpy(str), scans["subject"].to_numpy(str), folds)


def _shared_budgets(arms: Arms, target: Target) -> list[float]:
    """Return 1 for all labels, and then each smaller budget that every run has drawn equally often."""
    runs = [run for seeds in arms.values() for run in seeds]
    shared = [1.0]
    for budget in sorted({ModelId.parse(model).budget for model in runs[0].marks(target.name)} - {1}):
        counts = {len(run.draws(target, ModelId(run.method, budget=budget))) for run in runs}
        if len(counts) == 1 and counts != {0}:
            shared.append(budget)
    return shared


def _entry(arm: str, part: str, seeds: Sequence[FinishedRun], target: Target, model: ModelId) -> Entry:
    """Return a model of an arm. `part` tells it from the arm's own method, and a baseline has no `arm`."""
    name = ", ".join(filter(None, [arm, part])) + budget_suffix(model.budget)
    marks = seeds[0].marks(target.name)[str(model)]
    return Entry(name, marks, [run.draws(target, model) for run in seeds], _title(arm, seeds[0], model))


def _title(arm: str, run: FinishedRun, model: ModelId) -> str:
    """Return the reader's name for a model, as in "Combined model (SimCLR encoder, train.lr=0.1)"."""
    results = cast(Results, run.results)
    whose = [name_of(run.method, results)] if arm and model.with_budget(1) != ModelId(run.method) else []
    whose += arm.removeprefix(run.method).split()
    return name_of(str(model), results) + (f" ({', '.join(whose)})" if whose else "")


def _arm_entries(
    name: str, seeds: Sequence[FinishedRun], target: Target, budget: float, is_first: bool
) -> Iterator[Entry]:
    """Yield the arm's method, its variants and combinations, and the ensemble of its seeds' leading models."""
    method = ModelId(seeds[0].method, budget=budget)
    scored_models = [ModelId.parse(model) for model in seeds[0].marks(target.name)]
    yield _entry(name, "", seeds, target, method)

    for variant in (Variant.FINETUNED, Variant.ADAPTED):
        if method.with_variant(variant) in scored_models:
            yield _entry(name, variant, seeds, target, method.with_variant(variant))

    for model in scored_models:
        plain = model.with_budget(1)
        is_combined = model.variant == Variant.COVARIATES or plain in (SELECTED, STACK)
        if is_combined and model.budget == budget:
            yield _entry(name, str(plain), seeds, target, model)

    # Where the seeds or their folds chose different models, the row holds each one's own choice.
    headlines = [ModelId.parse(run.results["headline"]) for run in seeds]
    if method.has_all_labels and (len(set(headlines)) > 1 or headlines[0] == BEST):
        marks = [mark for run, own in zip(seeds, headlines, strict=True) for mark in run.marks(target.name)[str(own)]]
        chosen = [run.draws(target, own) for run, own in zip(seeds, headlines, strict=True)]
        yield Entry(f"{name}, best", list(dict.fromkeys(marks)), chosen, _title(name, seeds[0], BEST))
    elif method.has_all_labels and headlines[0] in BASELINES and headlines[0] != method and not is_first:
        yield _entry(name, str(headlines[0]), seeds, target, headlines[0])  # the first arm's is among the baselines

    # With fewer labels each seed draws its own, so their ensemble would have had more.
    only_classes_are_stored = target.kind == "multiclass" and "auc" not in target.metrics
    if len(seeds) > 1 and method.has_all_labels and not only_classes_are_stored:
        saved = headlines[0] if len(set(headlines)) == 1 else method
        members = _entry(name, "" if saved == method else str(saved), seeds, target, saved)
        ensemble = _ensemble(target, [draws[0] for draws in members.predictions])
        suffix = f", ensemble of {len(seeds)}"
        yield Entry(members.name + suffix, members.marks, [[ensemble]], members.title + suffix)


def _baseline_entries(arms: Arms, target: Target, budget: float) -> Iterator[Entry]:
    """Yield the first arm's baselines."""
    arm_name, seeds = next(iter(arms.items()))
    scored_models = seeds[0].marks(target.name)
    weights_differ = any(other[0].weights not in (None, seeds[0].weights) for other in arms.values())
    for baseline in BASELINES:
        model = baseline.with_budget(budget)
        if str(model) not in scored_models or model.base == seeds[0].method:  # a frozen run's own model is `initial`
            continue
        if baseline == DEMOGRAPHICS and not has_covariates(cast(Results, seeds[0].results), target.name):
            continue
        if baseline == INITIAL and weights_differ:
            entry = _entry("", f"{baseline}, of {arm_name}", seeds, target, model)
            yield replace(entry, title=_title(arm_name, seeds[0], model))
        else:
            yield _entry("", str(baseline), seeds, target, model)


def _ensemble(target: Target, members: Sequence[np.ndarray]) -> np.ndarray:
    """Average values or probabilities, as `predict` does."""
    if target.classes:
        return log_odds.of_mean_probability(members)
    return np.mean(members, axis=0)
