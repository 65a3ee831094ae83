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
from medkdu.study.advancing import advance_fit
from medkdu.study.checks.recipe import require_images
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Plan
from medkdu.study.planning import make_plan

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
    plan = make_plan(config)
    target = _target(plan, options.target)
    folds = [fold for fit in plan.fits for fold in fit.folds]
    if options.fold not in (None, *folds):
        raise InputError(f"--fold {options.fold}: there is no such fold. Choose from: {listing(folds, 30)}.")
    if options.priors and not config.train.epochs:
        raise InputError("With train.epochs=0 no prior is fitted, so none can be ranked. Raise it, or omit --prior.")
    recipe = config.model_dump(mode="json")
    others = {text: make_plan(load_recipe(recipe, _keys(text))) for text in options.priors}

    with (
        run.claim(plan.config, plan.about, [fit.name for fit in plan.fits], whole=True),
        tempfile.TemporaryDirectory() as scratch,
    ):
        candidates = {f"{config.prior.kind} (the recipe's)": (plan, run)} if plan.prior else {}
        for number, (text, other) in enumerate(others.items()):
            candidates[text] = other, RunFolder(Path(scratch, str(number)))
        chosen = [fold for fold in folds if options.fold in (None, fold)]
        by_fold = [_one_fold(plan, run, candidates, target, fold, options) for fold in chosen]
        about = {
            "target": target.name,
            "banded": not target.classes,
            "simulated": plan.simulated,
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


def _target(plan: Plan, name: str | None) -> Target:
    for target in plan.targets:
        if name is None or header_key(name) == header_key(target.name):
            return target
    raise InputError(f"--target {name}: the recipe's targets are {listing(x.name for x in plan.targets)}.")


def _one_fold(
    plan: Plan,
    run: RunFolder,
    candidates: dict[str, tuple[Plan, RunFolder]],
    target: Target,
    fold: int,
    options: Options,
) -> dict[str, Any]:
    say(f"Diagnosing without {plan.design.held_out(fold)}")
    sample = training_sample(plan, target, fold, max(options.scans, _SCANS_FOR_A_KERNEL))
    kernels = []
    own_kernel = None
    for name, (candidate, folder) in candidates.items():
        figures, kernel = judge_kernel(candidate, folder, candidate.fit_of(fold), sample, options.edges)
        kernels.append({"prior": name, "holds_target": target.name in candidate.supervised, **figures})
        if candidate is plan:
            own_kernel = kernel
    kernels.sort(key=lambda figures: -(figures["label_purity_across_sites"] or figures["label_purity"])["value"])

    few = sample.first(options.scans)
    fit = plan.fit_of(fold)
    space, f = trained_map(plan.training, run.store(fit.name)) or ("", None)
    encoder = None
    if f is not None:
        advance_fit(plan, run, fit, "embed")
        features = run.store(fit.name).embedding().rows(sample.scans.cohort.ids)
        encoder = {"space": space, **judge_encoder(plan, few, f, features, own_kernel, options.views)}
    kind = options.strength or ("cutout" if plan.config.traits.is_volume else "crop")
    return {
        "fold": fold,
        "held_out": plan.design.held_out(fold),
        "scans": {"kernel": len(sample.labels), "views": len(few.labels)},
        "kernels": kernels,
        "encoder": encoder,
        "strengths": sweep_strength(plan, few, kind, f, options.views),
    }
