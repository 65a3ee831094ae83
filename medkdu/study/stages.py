"""The list of a study's stages. Running, resuming, `--reuse`, `--fold`, the forecast and Slurm read it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from medkdu.console import quiet, say
from medkdu.evaluation.model_ids import INITIAL, PRIOR, RANDOM, ModelId
from medkdu.evaluation.splits import Split
from medkdu.runs.folder import ENCODER, KERNEL, PRIOR_OF_TRAINING_SCANS, RunFolder
from medkdu.runs.store import Output, Store
from medkdu.study import forecast
from medkdu.study.evaluate import choose_finalists, evaluate_study
from medkdu.study.fits import Fit
from medkdu.study.forecast import Cost
from medkdu.study.kernel_trials import choose_kernel, judges_of_trials
from medkdu.study.keys import FitOutputs, baseline_embedding, views_of
from medkdu.study.pretraining import Pretraining
from medkdu.study.prior import fit_prior
from medkdu.study.saving import save_encoder
from medkdu.study.study import Candidate, Study
from medkdu.study.timings import Timings
from medkdu.training import distributed
from medkdu.training.loop import StoppedError

# The commands that run a study, each further than the one before. `medkdu run` is the last.
Step = Literal["prior", "pretrain", "embed", "evaluate"]
# On a cluster, the stages of one phase run side by side, and wait for the phases before.
Phase = Literal["priors", "trials", "choice", "trainings", "evaluation"]
_FROM_EMBED: tuple[Step, ...] = ("embed", "evaluate")
_FROM_PRETRAIN: tuple[Step, ...] = ("pretrain", *_FROM_EMBED)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One piece of a study's work. It needs the stages before it in the list.

    Attributes:
        steps: The commands that run it.
        job: The fit whose `--fold` runs it. Without one, it waits for a run of the whole study.
        outputs: What it writes that can be reused, each with its key.
        is_done: Whether nothing is left for it to do.
        work: Every process calls it, unless `in_main_process`.
        costs: What the work is forecast to take.
        images: About how many images it trains on, over all epochs.
        heading: What is said before the work, where its own messages would not tell whose it is.
    """

    steps: tuple[Step, ...]
    job: str | None = None
    phase: Phase = "trainings"
    outputs: Sequence[Output] = ()
    is_done: Callable[[], bool]
    work: Callable[[], None]
    in_main_process: bool = False
    costs: Callable[[Timings], Iterable[Cost]] = lambda timings: ()
    images: int = 0
    heading: str = ""
    belongs_to_candidate: bool = False

    @property
    def key(self) -> str:
        """What it gives. Stages with one key can stand in for each other."""
        return self.outputs[-1].key if self.outputs else ""

    @property
    def fit(self) -> str:
        """The folder of the fit that it writes, from the run's own, or "" if it is of no single fit."""
        if self.phase in ("choice", "evaluation"):
            return ""
        output = self.outputs[0]
        home = output.run.path.parents[1] if self.belongs_to_candidate else output.run.path
        return output.folder.relative_to(home).as_posix()


def stages_of(study: Study, run: RunFolder) -> list[Stage]:
    """Return every stage of a study, in the order in which they run."""
    stages = []
    for fit in study.fits:
        stages += fit_stages(study, fit, run)
    for fit in study.fits:
        stages += _candidate_stages(study, fit, run)
    if study.pretraining:
        for baseline in (RANDOM, INITIAL):
            if baseline in study.baselines:
                embedding = baseline_embedding(study.pretraining, baseline, run)
                stages += _embedding_stages(study.pretraining, baseline, embedding, ("evaluate",))
    stages.append(_evaluation_stage(study, run) if study.data.targets else _saving_stage(study, run))
    return stages


def stages_to_the_end(study: Study, run: RunFolder) -> list[Stage]:
    """Return the stages that `medkdu run` takes."""
    last_step = "evaluate" if study.data.targets else "pretrain"
    return [stage for stage in stages_of(study, run) if last_step in stage.steps]


def fit_stages(study: Study, job: Fit, run: RunFolder) -> list[Stage]:
    """Return the prior, pretraining and embedding of one fit, and then those of its inner fits."""
    pretraining = study.pretraining
    assert pretraining is not None
    config = study.config
    stages = []
    for fit in pretraining.with_inner_fits(job):
        folder, outputs = run.fit(fit.name), FitOutputs(pretraining, fit, run)
        if pretraining.prior:
            epochs = (config.prior.epochs or config.train.epochs) if pretraining.prior.source.trained else 0
            prior = Stage(
                steps=_steps_that_fit_the_prior(pretraining, is_scored=PRIOR in study.baselines),
                phase="priors",
                outputs=outputs.prior(),
                is_done=(folder.path / PRIOR_OF_TRAINING_SCANS).exists,
                work=partial(fit_prior, pretraining.prior, fit.train, pretraining.scans, folder),
                costs=partial(forecast.prior_costs, pretraining, fit, folder),
                images=len(fit.train) * epochs,
            )
            stages.append(prior)
        if judges := judges_of_trials(pretraining, fit):
            trials = Stage(
                steps=_FROM_PRETRAIN,
                outputs=[outputs.kernel()],
                is_done=(folder.path / KERNEL).exists,
                work=partial(choose_kernel, pretraining, fit, folder, judges),
                costs=partial(forecast.trial_costs, pretraining, fit, folder, len(judges.scans)),
            )
            stages.append(trials)
        training = Stage(
            steps=_FROM_PRETRAIN,
            outputs=outputs.encoder(),
            is_done=(folder.path / ENCODER).exists,
            work=partial(pretraining.train, fit, folder),
            costs=partial(forecast.pretraining_costs, pretraining, fit, folder),
            images=len(fit.train) * config.train.epochs * config.train.views,
        )
        stages.append(training)
        # An encoder that is pretrained alone is saved with what its features are like.
        steps = _FROM_EMBED if study.data.targets else _FROM_PRETRAIN
        stages += _embedding_stages(pretraining, fit, outputs.embedding(), steps)
    return [replace(stage, job=job.name) for stage in stages]


def _steps_that_fit_the_prior(pretraining: Pretraining, is_scored: bool) -> tuple[Step, ...]:
    if pretraining.uses_prior:
        return ("prior", *_FROM_PRETRAIN)
    if is_scored:
        return ("prior", "evaluate")
    return ("prior",)


def _embedding_stages(
    pretraining: Pretraining, of: Fit | ModelId, embedding: Output, steps: tuple[Step, ...]
) -> list[Stage]:
    """Return the embedding of the scans, and that of their views if the probes are fitted on such."""
    config, folder = pretraining.config, embedding.run.fit(embedding.fit)
    passes = [(embedding, pretraining.embed, 1)]
    if config.eval.probe_views and pretraining.targets:
        passes.append((views_of(embedding, config), pretraining.embed_views, config.eval.probe_views))
    return [
        Stage(
            steps=steps,
            outputs=[output],
            is_done=(folder.path / output.files[0]).exists,
            work=partial(work, of, folder),
            costs=partial(forecast.embedding_costs, pretraining, isinstance(of, Fit), views),
        )
        for output, work, views in passes
    ]


def _candidate_stages(study: Study, job: Fit, run: RunFolder) -> list[Stage]:
    """Return the stages of `select` for the splits that a fit serves."""
    if not study.candidates:
        return []
    splits = [study.data.split(fold) for fold in job.folds]
    if job is study.fits[-1]:
        splits.append(study.data.final_split())
    stages = []
    for split in splits:
        if study.config.eval.trial_epochs:
            stages += _trial_stages(study, split, run)
        for candidate in study.candidates:
            stages += _finalist_stages(study, candidate, split, run)
    return [replace(stage, steps=_FROM_PRETRAIN, job=job.name) for stage in stages]


def _trial_stages(study: Study, split: Split, run: RunFolder) -> list[Stage]:
    """Return a short training of every candidate, and then the choice of the finalists."""
    are_chosen = run.finalists(split.name).exists
    stages = []
    for candidate in study.candidates:
        assert candidate.trial is not None
        heading = f"The candidate {candidate.name} on trial, for {split.name}"
        stages += _encoder_stages(candidate.trial, split, candidate.trial_folder(run), heading, unless=are_chosen)
    stages = [stage if stage.phase == "priors" else replace(stage, phase="trials") for stage in stages]
    work = partial(choose_finalists, study, split, run)
    return [*stages, Stage(steps=_FROM_PRETRAIN, phase="choice", is_done=are_chosen, work=work, in_main_process=True)]


def _finalist_stages(study: Study, candidate: Candidate, split: Split, run: RunFolder) -> list[Stage]:
    def has_lost() -> bool:
        return candidate not in study.finalists(run, split)

    heading = f"The candidate {candidate.name}, for {split.name}"
    return _encoder_stages(candidate.study, split, candidate.folder(run), heading, unless=has_lost)


def _encoder_stages(
    study: Study, split: Split, run: RunFolder, heading: str, unless: Callable[[], bool]
) -> list[Stage]:
    """Return the stages that give a candidate's features for one split. They count as done if `unless` holds."""
    assert study.pretraining is not None

    def conditional(stage: Stage) -> Stage:
        return replace(stage, is_done=lambda: stage.is_done() or unless(), heading=heading, belongs_to_candidate=True)

    stages = fit_stages(study, study.pretraining.fit_of(split.fold), run)
    return [conditional(stage) for stage in stages if "embed" in stage.steps]


def _evaluation_stage(study: Study, run: RunFolder) -> Stage:
    """Return the probes, the scores, the saved model and the report."""
    outputs = []
    if study.pretraining and study.config.eval.finetune_epochs:
        outputs = [FitOutputs(study.pretraining, fit, run).fine_tuning(study.data.design) for fit in study.fits]
    return Stage(
        steps=("evaluate",),
        phase="evaluation",
        outputs=outputs,
        is_done=lambda: run.is_complete,
        work=partial(evaluate_study, study, run),
        in_main_process=True,
        costs=partial(forecast.evaluation_costs, study, run),
        images=len(study.data.cohort) * study.config.eval.finetune_epochs,
    )


def _saving_stage(study: Study, run: RunFolder) -> Stage:
    """Return the end of a study without targets, which saves its encoder."""
    work = partial(save_encoder, study, run)
    return Stage(
        steps=_FROM_PRETRAIN, phase="evaluation", is_done=lambda: run.is_complete, work=work, in_main_process=True
    )


def run_stages(stages: Iterable[Stage], store: Store) -> None:
    """Do each stage that is not done, unless the store has its outputs by then. Every process calls this."""
    is_main = distributed.is_main_process()
    heading = ""
    for stage in stages:
        if is_main and not stage.is_done():
            store.fetch(stage.outputs)
        if distributed.broadcast(stage.is_done()):
            distributed.wait_for_files(stage.is_done)
            continue
        if stage.heading not in ("", heading):
            heading = stage.heading
            say(heading)
        if not stage.in_main_process:
            stage.work()
        elif is_main:
            with distributed.single_process():
                stage.work()
        if is_main:
            store.keep(stage.outputs)
        distributed.barrier()
        distributed.wait_for_files(stage.is_done)


def costs_of_study(study: Study, timings: Timings | None = None) -> list[Cost]:
    """Forecast a whole study that has not begun."""
    return costs_of(stages_to_the_end(study, RunFolder(Path("a new run folder"))), timings)


def costs_of(stages: Iterable[Stage], timings: Timings | None = None) -> list[Cost]:
    """Forecast the stages that are not done. What several of them share takes its time once.

    There are no costs if a trial fails, since a user's own part may fail at a small size and work at the study's.
    """
    timings = timings or Timings()
    counted_keys: set[str] = set()
    counted_trainings: set[Path] = set()
    costs = []
    try:
        with quiet(True):
            for stage in stages:
                if stage.is_done():
                    continue
                is_copied = bool(stage.key) and stage.key in counted_keys
                counted_keys.add(stage.key)
                for cost in stage.costs(timings):
                    is_shared = is_copied or cost.checkpoints in counted_trainings
                    if cost.checkpoints:
                        counted_trainings.add(cost.checkpoints)
                    costs.append(replace(cost, seconds=0) if is_shared else cost)
    except StoppedError:
        raise
    except Exception as error:
        say(f"There is no forecast, since a trial at a small size failed. {type(error).__name__}: {error}")
        return []
    return costs
