"""Runs a study or a sweep, whole or as far as one of its steps."""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from medkdu import upgrade
from medkdu.console import say
from medkdu.errors import InputError, listing
from medkdu.recipe.loading import Sweep
from medkdu.recipe.schema import Config
from medkdu.runs import sweeps
from medkdu.runs.folder import RunFolder
from medkdu.runs.store import Store, explain_untrained, runs_to_reuse
from medkdu.study.build import build_study
from medkdu.study.data_check import introduce, write_data_check
from medkdu.study.keys import fingerprint
from medkdu.study.recipe_checks import require_images
from medkdu.study.stages import Stage, Step, costs_of, run_stages, stages_of, stages_to_the_end
from medkdu.study.study import Study
from medkdu.study.sweep_summary import write_summary
from medkdu.training import distributed, loop

# A study that trains on fewer values than this, over all epochs, would take hardly longer than its forecast.
_WORTH_A_FORECAST = 10**8


def run_study(
    config: Config,
    out: Path,
    stop_after: Step = "evaluate",
    fold: str | None = None,
    reused: Sequence[RunFolder] = (),
    siblings: Sequence[RunFolder] = (),
) -> RunFolder:
    """Do whatever is still missing in the folder `out`. Every process of a run calls this.

    Args:
        stop_after: The last step to take.
        fold: Run only the stages of this fold, or with "all" of the saved model.
        reused: The runs that the user named to take outputs from.
        siblings: The other runs of its sweep, which serve likewise.
    """
    run = RunFolder(out.expanduser().resolve())
    stop_after = _last_step(config, stop_after)
    if stop_after != "evaluate":
        require_images(config, stop_after)
    run.check(config)
    if distributed.broadcast(distributed.is_main_process() and run.is_shown_as_it_is(config)):
        warning = run.objective_warning() or upgrade.warning_of_finished_run(run.path)
        say(f"Warning: {warning} It is left as it is. For today's scores, use another --out.", style="yellow")
        return run

    study = _build(config, stop_after)
    jobs = [fit.name for fit in study.fits] if fold is None else [_job_of(study, fold)]
    stages = [x for x in stages_of(study, run) if stop_after in x.steps and (fold is None or x.job in jobs)]
    _run(study, run, stages, [run.fit(name).path for name in jobs], fold is None, reused, siblings)
    return run


def run_part(
    config: Config,
    out: Path,
    phases: Collection[str],
    fit: str | None,
    reused: Sequence[RunFolder],
    siblings: Sequence[RunFolder],
) -> list[Stage]:
    """Run the stages of some phases, and return all of the study's. With a `fit`, others may work in `out` too."""
    run = RunFolder(out)
    run.check(config)
    study = _build(config, _last_step(config, "evaluate"))
    every_stage = stages_to_the_end(study, run)
    stages = [stage for stage in every_stage if stage.phase in phases and fit in (None, stage.fit)]
    _run(study, run, stages, [out / fit] if fit else [], fit is None, reused, siblings)
    return every_stage


def _build(config: Config, stop_after: Step) -> Study:
    with distributed.main_process_first():
        study = build_study(config, needs_targets=stop_after == "evaluate")
        introduce(study)
    return study


def _run(
    study: Study,
    run: RunFolder,
    stages: Sequence[Stage],
    fits: Sequence[Path],
    is_whole: bool,
    reused: Sequence[RunFolder],
    siblings: Sequence[RunFolder],
) -> None:
    """Claim the folders of these `fits`, or the whole run, and do the stages."""
    store = Store([output for stage in stages_of(study, run) for output in stage.outputs], [*reused, *siblings])
    with ExitStack() as held:
        if distributed.is_main_process():
            held.enter_context(run.claim(study.config, fingerprint(study), study.data.design, fits, is_whole))
            _set_up(study, run, stages, store, reused)
        if not distributed.broadcast(run.is_complete):
            with _showing_time_left(study, stages):
                run_stages(stages, store)
    distributed.barrier()


def run_sweep(sweep: Sweep, out: Path, stop_after: Step = "evaluate", reused: Sequence[RunFolder] = ()) -> None:
    """Run every study of a sweep. All are checked before the first trains, and each takes from those before it."""
    out = out.expanduser().resolve()
    with distributed.main_process_first():
        sweeps.check_folder(sweep, out)
        configs = [point.config for point in sweep.points]
        resolved = [build_study(config, _last_step(config, stop_after) == "evaluate").config for config in configs]
        sweeps.check_earlier_runs(sweep, resolved[0], out)
        if distributed.is_main_process():
            write_summary(sweep, out)
    for number, point in enumerate(sweep.points, start=1):
        say(f"Run {number} of {len(sweep.points)}: {point.name}", style="bold")
        siblings = [run for run in sweeps.runs_in(out) if run.path != out / point.name]
        run_study(point.config, out / point.name, stop_after, reused=reused, siblings=siblings)
        if distributed.is_main_process():
            write_summary(sweep, out)
    distributed.barrier()


def run_recipe(loaded: Config | Sweep, out: Path, stop_after: Step, fold: str | None, reuse: Sequence[Path]) -> None:
    """Run what a recipe describes, with whatever the runs in `reuse` have already computed."""
    if isinstance(loaded, Config):
        run_study(loaded, out, stop_after, fold, runs_to_reuse(reuse))
    elif fold is None:
        run_sweep(loaded, out, stop_after, runs_to_reuse(reuse))
    else:
        raise InputError("--fold takes one run, and this is a sweep. Add sweep=null.")


def _last_step(config: Config, stop_after: Step) -> Step:
    """A recipe with `eval.targets=null` is a pretraining, and so ends there."""
    only_pretrains = config.traits.has_images and config.eval.says_no_targets
    return "pretrain" if stop_after == "evaluate" and only_pretrains else stop_after


def _job_of(study: Study, fold: str) -> str:
    """Return the name of the fit that `--fold` means."""
    if len(study.fits) <= 1:
        raise InputError(f"--fold {fold}: there is no such training. This study trains only once.")
    known = {str(number): fit for fit in study.fits for number in fit.folds} | {"all": study.fits[-1]}
    if fold not in known:
        raise InputError(f"--fold {fold}: there is no such training. Choose from: {listing(known, 30)}.")
    return known[fold].name


def _set_up(study: Study, run: RunFolder, stages: Sequence[Stage], store: Store, reused: Sequence[RunFolder]) -> None:
    """Write the data check and the stages' keys, and take from other runs what they have already computed."""
    if run.is_complete:
        if warning := run.objective_warning():
            say(f"Warning: {warning} For the scores of the present one, run it into another --out.", style="yellow")
        return
    if not run.data_check.exists():
        findings = write_data_check(study, run.data_check)
        say("\n".join([*findings, f"Thumbnails: {run.data_check}"]))
    store.write_keys(run)
    # A candidate's outputs wait for their stage, since its trial may still put it out.
    outputs = [output for stage in stages if not stage.is_done() for output in stage.outputs if output.run == run]
    store.fetch(outputs, from_own_folders=False)
    explain_untrained(outputs, reused, study.config)


def _showing_time_left(study: Study, stages: Sequence[Stage]) -> AbstractContextManager[None]:
    """Return a context in which each training shows how long the whole command will still take."""
    images = sum(stage.images for stage in stages if not stage.is_done())
    costs = []
    if distributed.is_main_process() and images and images * math.prod(study.config.input_shape) >= _WORTH_A_FORECAST:
        say("Timing a few steps, to estimate how long the study will take")
        with distributed.single_process():
            costs = costs_of(stages)
    distributed.barrier()
    return loop.estimating_time_left([loop.UpcomingTask(cost.stage, cost.seconds, cost.checkpoints) for cost in costs])
