"""`select`: trains the candidates, and chooses one for each split by its training scans alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from medkdu.console import say
from medkdu.evaluation.metrics import Merit
from medkdu.evaluation.model_ids import SELECTED
from medkdu.files import read_json, write_json
from medkdu.study import reuse
from medkdu.study.advancing import advance_fit
from medkdu.study.feature_sources import FeatureSource, encoder_sources
from medkdu.study.fitting import inner_parts, probe_source
from medkdu.study.folder import RunFolder
from medkdu.study.keys import Stage, stages_of
from medkdu.study.labels import ALL_LABELS, Draw
from medkdu.study.outcomes import Outcome
from medkdu.study.plan import Candidate, Plan
from medkdu.study.splits import Split
from medkdu.training import distributed

# Takes a file's name and a way to compute outcomes, and returns those. It may keep them for a later attempt.
Keeper = Callable[[str, Callable[[], Iterable[Outcome]]], list[Outcome]]


@dataclass(frozen=True)
class Choice:
    """The candidate that won for one draw of the labels, and its outcomes under the name `selected`."""

    candidate: Candidate
    outcomes: list[Outcome]


def folder_of(run: RunFolder, candidate: Candidate) -> RunFolder:
    return run.candidate(str(candidate.number))


def train_candidates(plan: Plan, run: RunFolder, splits: Sequence[Split], donors: Sequence[reuse.Donor]) -> None:
    """Train and embed what these splits need. After trials, only each split's finalists go the whole way."""
    trainer = _Trainer(run, donors)
    for split in splits:
        if plan.config.eval.trial_epochs and not distributed.agree(run.finalists(split.name).exists()):
            _hold_trials(plan, run, split, trainer)
        for candidate in finalists(plan, run, split):
            trainer.advance(candidate.plan, folder_of(run, candidate), split, candidate.name)


class _Trainer:
    """Advances candidates, each with whatever the run, its donors or another candidate has computed."""

    def __init__(self, run: RunFolder, donors: Sequence[reuse.Donor]) -> None:
        earlier = [run, *(donor.run for donor in donors)]
        self.folders = [*earlier, *(folder for each in earlier for folder in each.candidates())]
        self.stages: dict[RunFolder, list[Stage]] = {}
        self.donor = cache(reuse.silent_donor)

    def advance(self, plan: Plan, folder: RunFolder, split: Split, name: str) -> None:
        say(f"The candidate {name}, for {split.name}")
        fits = plan.with_inner_fits([plan.fit_of(split.fold)])
        if distributed.leads():
            if folder not in self.stages:
                self.stages[folder] = stages_of(plan)
                reuse.record_stages(folder, self.stages[folder])
            self.folders = list(dict.fromkeys([*self.folders, folder]))
            wanted = [stage for stage in self.stages[folder] if stage.fit in {fit.name for fit in fits}]
            donors = [self.donor(other) for other in self.folders if other != folder and other.stages.exists()]
            reuse.take_stages(folder, plan.config, wanted, donors)
        distributed.barrier()
        for fit in fits:
            advance_fit(plan, folder, fit, "embed")


def _hold_trials(plan: Plan, run: RunFolder, split: Split, trainer: _Trainer) -> None:
    trials = [(each, each.trial, run.candidate(f"{each.number}-trial")) for each in plan.candidates if each.trial]
    for candidate, trial, folder in trials:
        trainer.advance(trial, folder, split, f"{candidate.name} on trial")
    if distributed.leads():
        merits = {}
        with distributed.alone():
            for candidate, trial, folder in trials:
                outcomes = probe_source(trial, _source(trial, folder), split, {ALL_LABELS: split}, is_judged=True)
                merits[candidate.number] = inner_merit(plan, list(outcomes), split)
        best_first = sorted(merits, key=merits.__getitem__, reverse=True)
        write_json(run.finalists(split.name), {"candidates": best_first[: plan.config.eval.finalists]})
    distributed.barrier()


def finalists(plan: Plan, run: RunFolder, split: Split) -> list[Candidate]:
    if not plan.config.eval.trial_epochs:
        return plan.candidates
    numbers = read_json(run.finalists(split.name))["candidates"]
    return [candidate for candidate in plan.candidates if candidate.number in numbers]


def choose(plan: Plan, run: RunFolder, split: Split, draws: Mapping[Draw, Split], keep: Keeper) -> dict[Draw, Choice]:
    """Return the best candidate for each draw of the labels. One serves all targets, and the first wins a tie."""
    best: dict[Draw, tuple[tuple[float, float], Choice]] = {}
    for candidate in finalists(plan, run, split):
        source = _source(candidate.plan, folder_of(run, candidate))
        compute = partial(probe_source, candidate.plan, source, split, draws, is_judged=True)
        outcomes = keep(f"candidate-{candidate.number}", compute)
        for draw, with_labels in draws.items():
            own = [each for each in outcomes if (each.model.budget, each.draw) == draw]
            own_merit = inner_merit(plan, own, with_labels)
            if draw not in best or own_merit > best[draw][0]:
                best[draw] = own_merit, Choice(candidate, own)
    return {draw: choice for draw, (_, choice) in best.items()}


def _source(plan: Plan, folder: RunFolder) -> FeatureSource:
    return replace(encoder_sources(plan, folder)[0], model=SELECTED)


def inner_merit(plan: Plan, outcomes: Sequence[Outcome], with_labels: Split) -> tuple[float, float]:
    """Add up the targets' `Merit` for each scan, by one model's inner predictions."""
    total = np.zeros(2)
    inner = {outcome.target: outcome.inner for outcome in outcomes if outcome.inner is not None}
    for target in plan.targets:
        known = target.known[with_labels.train]
        rows = with_labels.train & target.known
        merit = Merit(target.values[rows], with_labels.sites[rows], target.metrics[0])
        parts = inner_parts(target, with_labels)[known]
        tried = parts[parts >= 0]
        for part in np.unique(tried):
            total += np.array(merit(parts == part, inner[target.name][known][parts == part])) / len(tried)
    skill, fit = total.round(9).tolist()
    return skill, fit
