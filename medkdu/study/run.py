"""Runs a study, whole or as far as one of its steps."""

import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medkdu.console import say
from medkdu.errors import InputError, listing
from medkdu.evaluation.records import Confound
from medkdu.files import write_json
from medkdu.recipe.loading import Sweep
from medkdu.recipe.schema import Config
from medkdu.study import qc, reuse, sweeps
from medkdu.study.advancing import Step, advance_fit, embed_baselines
from medkdu.study.alerts import training_alerts
from medkdu.study.brain_age import write_gaps
from medkdu.study.checks.recipe import require_images
from medkdu.study.evaluate import cross_validate
from medkdu.study.folder import RunFolder
from medkdu.study.forecast.whole import showing_time_left
from medkdu.study.keys import stages_of
from medkdu.study.plan import Fit, Plan
from medkdu.study.planning import make_plan
from medkdu.study.predictions import write_predictions
from medkdu.study.raw import raw_of
from medkdu.study.reporting import write_report
from medkdu.study.results import gather_results
from medkdu.study.saving import write_encoder, write_model
from medkdu.study.selection import train_candidates
from medkdu.training import distributed


def advance_any(loaded: Config | Sweep, out: Path, until: Step, fold: str | None, reused: Sequence[Path]) -> None:
    """Advance a run or a sweep, with whatever the runs in `reused` have already computed."""
    if isinstance(loaded, Sweep) and fold is not None:
        raise InputError("--fold takes one run, and this is a sweep. Add sweep=null.")
    with distributed.in_turn():
        donors = reuse.open_donors(reused)
    if isinstance(loaded, Sweep):
        advance_sweep(loaded, out, until, donors)
    else:
        advance(loaded, out, until, fold, donors)


def advance(
    config: Config, out: Path, until: Step, fold: str | None = None, donors: Sequence[reuse.Donor] = ()
) -> RunFolder:
    """Do whatever is still missing in `out`, up to and including a step. With `fold`, only that fold's training."""
    run = RunFolder(out.expanduser().resolve())
    if until != "evaluate":
        require_images(config, until)
    run.check(config)
    if distributed.agree(distributed.leads() and run.opens_as_it_is(config)):
        return run
    with distributed.in_turn():
        plan = make_plan(config, needs_targets=until == "evaluate")
        qc.introduce(plan)
    fits = plan.fits if fold is None else [_fit_of(plan, fold)]
    evaluates = until == "evaluate" and fold is None

    with _claim(run, plan, fits, whole=fold is None):
        if not distributed.agree(run.is_complete):
            confounds: list[Confound] = []
            if distributed.leads():
                if evaluates or not run.survey.exists():
                    confounds = qc.confounds(plan)
                _set_up(plan, run, fits, donors, confounds)
            distributed.barrier()

            with showing_time_left(plan, run, fits, until, evaluates):
                _train(plan, run, fits, until, donors)
                if evaluates:
                    embed_baselines(plan, run)
                if distributed.leads():
                    with distributed.alone():
                        if evaluates:
                            _evaluate(plan, run, confounds)
                        elif not plan.targets and until != "prior":
                            _finish_pretraining(plan, run)
    distributed.barrier()
    return run


def advance_sweep(sweep: Sweep, out: Path, until: Step, donors: Sequence[reuse.Donor] = ()) -> None:
    """Every run is checked before the first one trains, and takes what it can from those before it."""
    out = out.expanduser().resolve()
    with distributed.in_turn():
        sweeps.check_folder(sweep, out)
        resolved = [make_plan(point.config, needs_targets=until == "evaluate").config for point in sweep.points]
        sweeps.check_earlier_runs(sweep, resolved[0], out)
        if distributed.leads():
            sweeps.write_summary(sweep, out)
    for number, point in enumerate(sweep.points, start=1):
        say(f"Run {number} of {len(sweep.points)}: {point.name}", style="bold")
        advance(point.config, out / point.name, until, donors=[*donors, *reuse.sweep_donors(out)])
        if distributed.leads():
            sweeps.write_summary(sweep, out)
    distributed.barrier()


def _fit_of(plan: Plan, fold: str) -> Fit:
    if len(plan.fits) <= 1:
        raise InputError(f"--fold {fold}: there is no such training. This study trains only once.")
    known = {str(number): fit for fit in plan.fits for number in fit.folds} | {"all": plan.fits[-1]}
    if fold not in known:
        raise InputError(f"--fold {fold}: there is no such training. Choose from: {listing(known, 30)}.")
    return known[fold]


def _claim(run: RunFolder, plan: Plan, fits: list[Fit], whole: bool) -> AbstractContextManager[None]:
    if not distributed.leads():
        return nullcontext()
    return run.claim(plan.config, plan.about, [fit.name for fit in fits], whole)


def _set_up(
    plan: Plan, run: RunFolder, fits: list[Fit], donors: Sequence[reuse.Donor], confounds: list[Confound]
) -> None:
    """Write the data check and the stages' keys, and take from other runs what they have already computed."""
    if not run.survey.exists():
        findings = qc.write_survey(plan, confounds, run.survey)
        say("\n".join([*findings, f"Thumbnails: {run.survey}"]))
    if run.objective_warning():  # what the folder holds is not what today's keys stand for
        return
    all_stages = stages_of(plan)
    reuse.record_stages(run, all_stages)
    of_other_jobs = {fit.name for fit in plan.with_inner_fits(plan.fits)}
    of_other_jobs -= {fit.name for fit in plan.with_inner_fits(fits)}
    reuse.take_stages(run, plan.config, [stage for stage in all_stages if stage.fit not in of_other_jobs], donors)


def _train(plan: Plan, run: RunFolder, fits: list[Fit], until: Step, donors: Sequence[reuse.Donor]) -> None:
    for fit in plan.with_inner_fits(fits):
        if plan.inner_fits:
            reuse.take_from_other_fits(plan, run, fit.name)
        advance_fit(plan, run, fit, until)
    if plan.candidates and until != "prior":
        train_candidates(plan, run, [split for fit in fits for split in plan.splits_of(fit)], donors)


def _evaluate(plan: Plan, run: RunFolder, confounds: list[Confound]) -> None:
    raw = raw_of(plan.scans, plan.config)
    evaluation = cross_validate(plan, run, raw)
    results = gather_results(plan, run, evaluation, confounds)
    write_predictions(plan, evaluation.predictions, run.path)
    if evaluation.gaps:
        write_gaps(pd.concat(evaluation.gaps), run.path / "brain_age.csv")
    if evaluation.winners:
        saved = str(evaluation.lineup.saved)
        say(f"The training scans show {saved} to be the best model, so it is saved. eval.save names another.")
        plan = replace(plan, config=_saving(plan.config, saved))
    choice = write_model(plan, run, results, raw)
    if choice:
        results["choices"]["saved"] = choice
    write_json(run.results, results)
    write_report(plan, run, results, evaluation.predictions)
    shutil.rmtree(run.unfinished)


def _saving(config: Config, model: str) -> Config:
    return config.model_copy(update={"eval": config.eval.model_copy(update={"save": model})})


def _finish_pretraining(plan: Plan, run: RunFolder) -> None:
    write_encoder(plan, run)
    for alert in training_alerts(plan, run):
        say(f"Warning: {alert['text']}", style="yellow")
