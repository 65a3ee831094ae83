"""A study's last stage: probes in every fold, their scores, the saved model and the report."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from medkdu.cohort.label_draws import splits_by_draw
from medkdu.console import log, progress, say
from medkdu.evaluation.cross_validation import CrossValidation, FittedModels, fit_models, inner_merit, neighbours_vote
from medkdu.evaluation.model_ids import BEST, SELECTED, ModelId, Variant
from medkdu.evaluation.outcomes import Outcome, cached_outcomes, save_probes
from medkdu.evaluation.records import Results
from medkdu.evaluation.scores import SCORING, Predictions
from medkdu.evaluation.splits import ALL_LABELS, Draw, Split
from medkdu.files import write_json
from medkdu.reports.cohorts import write_cohorts
from medkdu.reports.content import held_out_of, read_content
from medkdu.reports.writing import write_report
from medkdu.runs.folder import RunFolder
from medkdu.runs.predictions import write_predictions
from medkdu.study.age_gaps import fold_gaps, summarise_gaps, write_gaps
from medkdu.study.finetune import fine_tune, fine_tuning_name
from medkdu.study.mean_maps import write_mean_maps
from medkdu.study.results import gather_results
from medkdu.study.saving import save_model
from medkdu.study.sources import EncoderSource, StudySource, candidate_sources, own_source, sources_of
from medkdu.study.study import Study, model_choices
from medkdu.training.embedding import embed


def evaluate_study(study: Study, run: RunFolder) -> None:
    """Score every model from the embeddings and priors in the run's folder, and write all that is left."""
    data = study.data
    run.unfinished.mkdir(exist_ok=True)
    sources = sources_of(study, run)
    with progress("Fitting probes and baselines", len(data.tested_folds) * len(sources)) as advance:
        validation, gaps, last_fold = cross_validate(study, run, sources, advance)
    final = fit_final_models(study, run, sources, validation, last_fold)

    results = gather_results(study, run, sources, validation)
    write_predictions(data, validation.predictions, run.path)
    if gaps is not None:
        results["brain_age"] = summarise_gaps(gaps, validation.choices.headline)
        write_gaps(gaps, run.path / "brain_age.csv")
    candidate = save_model(study, run, sources, validation, final, results)
    if candidate:
        results["choices"]["saved"] = candidate
    write_json(run.results, results)
    write_maps_and_report(study, run, results, validation.predictions)
    shutil.rmtree(run.unfinished)


def write_maps_and_report(study: Study, run: RunFolder, results: Results, predictions: Predictions) -> None:
    """Write what a report needs beside the results, and then the report."""
    data = study.data
    separate = study.cohorts[1] if len(study.cohorts) > 1 else None
    write_cohorts(run.path, data, separate, study.start.seen if study.start else None)
    if not study.config.eval.report:
        return
    write_mean_maps(data, study.config, run)
    write_report(read_content(run, held_out_of(data, predictions, ModelId.parse(results["headline"]))), run.path)


def cross_validate(
    study: Study, run: RunFolder, sources: Sequence[StudySource], advance: Callable[[str], None]
) -> tuple[CrossValidation, pd.DataFrame | None, FittedModels]:
    """Fit and score every model in every fold. Return the predictions, any brain-age gaps, and the last fold's fit.

    `advance` is told of each source that has been fitted in a fold.
    """
    data, choices, own = study.data, model_choices(study), sources[0]
    validation = CrossValidation(choices, data.units.folds, {target.name: {} for target in data.targets})
    gaps = []
    for number, split in enumerate(map(data.split, data.tested_folds), start=1):
        note = f"without {data.design.held_out(split.fold)}"
        log(f"  fold {number}/{len(data.tested_folds)}, {note}")
        cache = _cache_of(run, split)
        draws = splits_by_draw(data, split, study.config)
        candidates = candidate_sources(study, run, split)
        fitted = fit_models(sources, candidates, choices, data.targets, draws, cache, partial(advance, note))
        further = cached_outcomes(cache, "neighbours", partial(neighbours_vote, own, split))
        if study.config.eval.finetune_epochs:
            assert isinstance(own, EncoderSource)
            for draw, with_labels in draws.items():
                compute = partial(_fine_tuned, own, with_labels, draw, fitted.outcomes)
                further += cached_outcomes(cache, fine_tuning_name(split, draw), compute)
        validation.add(split.fold, replace(fitted, outcomes=fitted.outcomes + further))
        if study.config.eval.brain_age:
            gaps.append(fold_gaps(data, split, choices.headline, fitted.outcomes))
        first_draws = [each for each in fitted.outcomes if each.draw == 0]
        linear = {f"{x.target}/{x.model}": x.probe for x in first_draws if x.probe and not x.probe.feature_map}
        save_probes(run.probes(split.fold), linear)
    return validation, pd.concat(gaps, ignore_index=True) if gaps else None, fitted


def _cache_of(run: RunFolder, split: Split) -> Path:
    """Return where a fold's outcomes are kept. Those of another version of the scoring are not taken."""
    return run.unfinished / f"{split.name}-scoring-{SCORING}"


def _fine_tuned(source: EncoderSource, split: Split, draw: Draw, outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Fine-tune the encoder, starting from its linear probes of the same draw, which are among `outcomes`."""
    pretraining = source.pretraining
    linear = source.model.with_budget(draw.budget)
    probes = [each.probe for each in outcomes if each.probe and each.model == linear and each.draw == draw.number]
    name = fine_tuning_name(split, draw)
    network = source.network(split)
    tuned = fine_tune(pretraining, network, source.features(split), probes, split, source.folder(split).path / name)
    features = embed(
        network, pretraining.scans.take(split.held_out), pretraining.config.train, f"Embedding with {name}"
    )
    for target, probe in zip(source.targets, tuned, strict=True):
        yield Outcome(target.name, linear.with_variant(Variant.FINETUNED), draw.number, probe.decide(features))


def fit_final_models(
    study: Study, run: RunFolder, sources: Sequence[StudySource], validation: CrossValidation, last_fold: FittedModels
) -> FittedModels:
    """Fit what the saved model is made of, exactly as in a fold, and settle which model that is."""
    data = study.data
    if validation.choices.contenders and data.design.protocol == "split":
        validation.set_saved(validation.winners[0])  # the one fold trains on the saved model's scans
    choices = validation.choices
    is_open = choices.saved == BEST
    leaves = choices.leaves(choices.saved_probes)
    if not is_open:
        choices = replace(choices, contenders=[], judged=set(leaves) if len(leaves) > 1 else set())
    if study.saves_the_fold:
        final = replace(last_fold, winner=None)
    else:
        split = data.final_split()
        needed = [source for source in sources if source.model in leaves]
        candidates = candidate_sources(study, run, split) if SELECTED in leaves else {}
        every_draw = splits_by_draw(data, split, study.config)
        draws = {draw: every_draw[draw] for draw in (ALL_LABELS, choices.saved_draw)}
        with progress("Choosing the model to save" if is_open else "Fitting the model to save", len(needed)) as advance:
            final = fit_models(needed, candidates, choices, data.targets, draws, after_source=partial(advance, ""))
    if final.winner:
        validation.set_saved(final.winner)
    if validation.winners:
        saved = validation.choices.saved
        say(f"The training scans show {saved} to be the best model, so it is saved. eval.save names another.")
    return final


def choose_finalists(study: Study, split: Split, run: RunFolder) -> None:
    """Judge the candidates' trials by the split's training scans, and store which go on."""
    merits = {}
    for candidate in study.candidates:
        assert candidate.trial is not None
        source = own_source(candidate.trial, candidate.trial_folder(run), SELECTED)
        outcomes = list(source.fit(split, {ALL_LABELS: split}, is_judged=True))
        merits[candidate.number] = inner_merit(study.data.targets, outcomes, split)
    best_first = sorted(merits, key=merits.__getitem__, reverse=True)
    write_json(run.finalists(split.name), {"candidates": best_first[: study.config.eval.finalists]})
