"""Diagnoses each fold on its own training scans, and writes the figures into the run folder."""

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medkdu.commands.diagnose import strengths
from medkdu.commands.diagnose.encoder import judge_encoder, sweep_strength, trained_map
from medkdu.commands.diagnose.kernel import judge_kernel
from medkdu.commands.diagnose.sample import training_sample
from medkdu.console import say
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError, listing
from medkdu.evaluation.metrics import Target
from medkdu.files import read_json, write_json, write_text
from medkdu.recipe.loading import load_recipe, parse_overrides
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.training import Prior
from medkdu.reports import diagnosis as pages
from medkdu.reports.criteria import known_for
from medkdu.runs.folder import RunFolder
from medkdu.runs.store import Store
from medkdu.study.build import build_study
from medkdu.study.checks import require_images
from medkdu.study.fits import Fit
from medkdu.study.keys import fingerprint
from medkdu.study.pretraining import Pretraining
from medkdu.study.stages import Step, fit_stages, run_stages
from medkdu.study.study import Study

_SCANS_FOR_A_KERNEL = 1000


@dataclass(frozen=True)
class Options:
    """Each of `priors` is a kind, then any of the recipe's keys, as in "pca prior.dim=16"."""

    priors: Sequence[str] = ()
    strength: str | None = None
    target: str | None = None
    fold: int | None = None
    edges: int = 100
    scans: int = 200
    views: int = 8


def diagnose(config: Config, out: Path, options: Options) -> str:
    run = RunFolder(out.expanduser().resolve())
    require_images(config, "diagnose")
    run.check(config)
    if options.strength:
        strengths.entries(options.strength, config)
    study = build_study(config)
    target = _target(study.data.targets, options.target)
    folds = [fold for fit in study.fits for fold in fit.folds]
    if options.fold not in (None, *folds):
        raise InputError(f"--fold {options.fold}: there is no such fold. Choose from: {listing(folds, 30)}.")
    if options.priors and not config.train.epochs:
        raise InputError("With train.epochs=0 no prior is fitted, so none can be ranked. Raise it, or omit --prior.")
    recipe = config.model_dump(mode="json")
    others = {text: build_study(load_recipe(recipe, _keys(text))) for text in options.priors}

    with (
        run.claim(study.config, fingerprint(study), study.data.design, [fit.name for fit in study.fits], whole=True),
        tempfile.TemporaryDirectory() as scratch,
    ):
        candidates = {f"{config.prior.kind} (the recipe's)": (study, run)} if study.prior else {}
        for number, (text, other) in enumerate(others.items()):
            candidates[text] = other, RunFolder(Path(scratch, str(number)))
        chosen = [fold for fold in folds if options.fold in (None, fold)]
        by_fold = [_one_fold(study, run, candidates, target, fold, options) for fold in chosen]
        about = {
            "target": target.name,
            "banded": not target.classes,
            "simulated": study.simulated,
            "views": options.views,
            "edges": options.edges,
            "known": known_for(by_fold),
        }
        write_json(run.diagnosis, about | {"folds": by_fold})
        content = read_json(run.diagnosis)
        write_text(run.diagnosis.with_suffix(".html"), pages.alone(content))
        if run.report.exists():
            write_text(run.report, pages.spliced(run.report.read_text("utf-8"), content))
    return "\n".join([*pages.summary(content), "", f"Plots and every figure: {run.diagnosis.with_suffix('.html')}"])


def _keys(text: str) -> dict[str, Any]:
    try:
        kind, *words = shlex.split(text)
    except ValueError as error:
        raise InputError(f'--prior "{text}": give a kind and then keys, as in "pca prior.dim=16".') from error
    keys = parse_overrides(words)
    if Prior(kind=kind).is_none or not all(key.startswith(("prior.", "loss.")) for key in keys):
        raise InputError(f'--prior "{text}": give a kind of prior, and then only prior. and loss. keys.')
    return {"prior.kind": kind, "prior.with_columns": None, **keys}


def _target(targets: Sequence[Target], name: str | None) -> Target:
    for target in targets:
        if name is None or header_key(name) == header_key(target.name):
            return target
    raise InputError(f"--target {name}: the recipe's targets are {listing(x.name for x in targets)}.")


def _one_fold(
    study: Study,
    run: RunFolder,
    candidates: dict[str, tuple[Study, RunFolder]],
    target: Target,
    fold: int,
    options: Options,
) -> dict[str, Any]:
    say(f"Diagnosing without {study.data.design.held_out(fold)}")
    sample = training_sample(study.data, target, fold, max(options.scans, _SCANS_FOR_A_KERNEL))
    kernels = []
    own_kernel = None
    for name, (candidate, folder) in candidates.items():
        training, fit = _run_until("prior", candidate, fold, folder)
        figures, kernel = judge_kernel(training, fit, folder.fit(fit.name), sample, options.edges)
        kernels.append({"prior": name, "holds_target": target.name in training.supervised, **figures})
        if candidate is study:
            own_kernel = kernel
    kernels.sort(key=lambda figures: -(figures["label_purity_across_sites"] or figures["label_purity"])["value"])

    few = sample.first(options.scans)
    assert study.pretraining is not None
    training, fit = study.pretraining, study.pretraining.fit_of(fold)
    space, f = trained_map(training, run.fit(fit.name)) or ("", None)
    encoder = None
    if f is not None:
        _run_until("embed", study, fold, run)
        features = run.fit(fit.name).embedding().rows(sample.scans.cohort.ids)
        encoder = {"space": space, **judge_encoder(training, few, f, features, own_kernel, options.views)}
    kind = options.strength or ("cutout" if study.config.traits.is_volume else "crop")
    return {
        "fold": fold,
        "held_out": study.data.design.held_out(fold),
        "scans": {"kernel": len(sample.labels), "views": len(few.labels)},
        "kernels": kernels,
        "encoder": encoder,
        "strengths": sweep_strength(training, few, kind, f, options.views),
    }


def _run_until(step: Step, study: Study, fold: int, run: RunFolder) -> tuple[Pretraining, Fit]:
    """Take a fold's fit as far as a step, without its inner fits, and return it after its pretraining."""
    assert study.pretraining is not None
    fit = study.pretraining.fit_of(fold)
    stages = [
        stage for stage in fit_stages(study, fit, run) if step in stage.steps and stage.outputs[0].fit == fit.name
    ]
    run_stages(stages, Store())
    return study.pretraining, fit
