"""`medkdu diagnose`: whether a prior's kernel joins scans of one label, and whether an encoder has found a shortcut.

Each fold is judged on its own training scans.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from medkdu.cohort.labelled import LabelledCohort
from medkdu.console import say
from medkdu.data.scans import Scans
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError, listing
from medkdu.evaluation.feature_measures import alignment, purity
from medkdu.evaluation.metrics import Target
from medkdu.files import read_json, read_tensors, write_json, write_text
from medkdu.losses.kernels import is_collapsed, is_off, kernel_matrix
from medkdu.methods.contrastive import Contrastive, unit_length
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.schema import Config
from medkdu.reports import diagnosis as pages
from medkdu.reports.diagnosis import known_for
from medkdu.runs.folder import ENCODER, FitFolder, RunFolder
from medkdu.runs.store import Store
from medkdu.study.build import build_study
from medkdu.study.fits import Fit, Sample
from medkdu.study.keys import fingerprint
from medkdu.study.pretraining import Pretraining
from medkdu.study.recipe_checks import require_images
from medkdu.study.stages import fit_stages, run_stages
from medkdu.study.study import Study
from medkdu.training.batches import Batches
from medkdu.training.hardware import choose_hardware
from medkdu.training.objectives import each_view

_SCANS_FOR_A_KERNEL = 1000
# A continuous target is cut into so many classes.
_BANDS = 4
_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Options:
    """The flags of `medkdu.diagnose`. `priors` holds the overrides of each other prior, by what the user wrote."""

    priors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    target: str | None = None
    fold: int | None = None
    scans: int = 200
    views: int = 8


def diagnose(config: Config, out: Path, options: Options) -> str:
    """Write diagnosis.json and its page into the run folder `out`, and return a summary."""
    run = RunFolder(out.expanduser().resolve())
    require_images(config, "diagnose")
    run.check(config)
    study = build_study(config)
    target = _target(study.data.targets, options.target)
    folds = [fold for fit in study.fits for fold in fit.folds]
    if options.fold not in (None, *folds):
        raise InputError(f"--fold {options.fold}: there is no such fold. Choose from: {listing(folds, 30)}.")
    if options.priors and not config.train.epochs:
        raise InputError("With train.epochs=0 no prior is fitted, so none can be ranked. Raise it, or omit --prior.")
    recipe = config.model_dump(mode="json")
    others = {text: build_study(load_recipe(recipe, keys)) for text, keys in options.priors.items()}

    with (
        run.claim(
            study.config,
            fingerprint(study),
            study.data.design,
            [run.fit(fit.name).path for fit in study.fits],
            whole=True,
        ),
        tempfile.TemporaryDirectory() as scratch,
    ):
        candidates = {f"{config.prior.kind} (the recipe's)": (study, run)} if study.prior else {}
        for number, (text, other) in enumerate(others.items()):
            candidates[text] = other, RunFolder(Path(scratch, str(number)))
        chosen = [fold for fold in folds if options.fold in (None, fold)]
        by_fold = [_diagnose_fold(study, run, candidates, target, fold, options) for fold in chosen]
        about = {
            "target": target.name,
            "banded": not target.classes,
            "simulated": study.simulated,
            "views": options.views,
            "known": known_for(by_fold),
        }
        write_json(run.diagnosis, about | {"folds": by_fold})
        content = read_json(run.diagnosis)
        write_text(run.diagnosis.with_suffix(".html"), pages.alone(content))
        if run.report.exists():
            write_text(run.report, pages.spliced(run.report.read_text("utf-8"), content))
    return "\n".join([*pages.summary(content), "", f"As a page: {run.diagnosis.with_suffix('.html')}"])


def _target(targets: Sequence[Target], name: str | None) -> Target:
    for target in targets:
        if name is None or header_key(name) == header_key(target.name):
            return target
    raise InputError(f"--target {name}: the recipe's targets are {listing(x.name for x in targets)}.")


def _diagnose_fold(
    study: Study,
    run: RunFolder,
    candidates: dict[str, tuple[Study, RunFolder]],
    target: Target,
    fold: int,
    options: Options,
) -> dict[str, Any]:
    """Judge the kernel of each candidate prior, and the encoder if it is trained."""
    say(f"Diagnosing without {study.data.design.held_out(fold)}")
    scans, labels = _training_sample(study.data, target, fold)
    kernels = []
    for name, (candidate, folder) in candidates.items():
        training, fit = _fit_prior(candidate, fold, folder)
        figures = _judge_kernel(training, fit, folder.fit(fit.name), scans, labels)
        kernels.append({"prior": name, "holds_target": target.name in training.supervised, **figures})
    kernels.sort(key=lambda figures: -(figures["label_purity_across_sites"] or figures["label_purity"])["value"])

    assert study.pretraining is not None
    few = scans.sample(options.scans)
    trained = run.fit(study.pretraining.fit_of(fold).name)
    return {
        "fold": fold,
        "held_out": study.data.design.held_out(fold),
        "scans": {"kernel": len(scans), "views": len(few)},
        "kernels": kernels,
        "encoder": _judge_encoder(study.pretraining, trained, few, options.views),
    }


def _fit_prior(study: Study, fold: int, run: RunFolder) -> tuple[Pretraining, Fit]:
    """Fit a fold's prior, without those of its inner fits, and return the pretraining and the fit."""
    assert study.pretraining is not None
    fit = study.pretraining.fit_of(fold)
    stages = [
        stage for stage in fit_stages(study, fit, run) if "prior" in stage.steps and stage.outputs[0].fit == fit.name
    ]
    run_stages(stages, Store())
    return study.pretraining, fit


def _training_sample(data: LabelledCohort, target: Target, fold: int) -> tuple[Scans, np.ndarray]:
    """Return labelled training scans of a fold, and their classes. A continuous target is cut at its quartiles."""
    assert data.scans is not None
    sample = Sample.of(data.scans, [target], (data.design.folds != fold) & target.known, _SCANS_FOR_A_KERNEL)
    values = sample.targets[0].values
    labels = values if target.classes else np.searchsorted(np.quantile(values, np.arange(1, _BANDS) / _BANDS), values)
    if not 2 <= len(np.unique(labels)) < len(labels):
        raise InputError(f'Fold {fold} has too few training subjects for the classes of "{target.name}". Add data.')
    return sample.scans, labels.astype(int)


def _judge_kernel(
    training: Pretraining, fit: Fit, folder: FitFolder, scans: Scans, labels: np.ndarray
) -> dict[str, Any]:
    """Return the figures of a fitted prior, at the σ that training would use."""
    loss = training.config.loss
    scored = folder.scored_prior()
    if scored is None:
        kind = training.config.prior.kind
        raise InputError(f"The {kind} prior does not cover the labelled scans. Choose one that does.")

    solved = training.kernel(fit, folder)
    values = torch.from_numpy(scored.rows(scans.cohort.ids))
    kernel = kernel_matrix(values, loss.kernel, solved["sigma"] or 1.0).numpy()
    sites = scans.cohort.sites
    site_purity = purity_across_sites = None
    if len(set(sites)) > 1:
        site_purity = purity(kernel, sites)
        purity_across_sites = purity(kernel, labels, sites != sites[:, None])
    figures = solved | {
        "label_purity": purity(kernel, labels),
        "site_purity": site_purity,
        "label_purity_across_sites": purity_across_sites,
    }
    return figures | {"warnings": list(_kernel_warnings(figures, loss.ridge, training.method.kernel_by_rows))}


def _above_chance(share: dict[str, float]) -> float:
    return (share["value"] - share["chance"]) / (1 - share["chance"])


def _kernel_warnings(found: dict[str, Any], ridge: float | None, by_rows: bool) -> Iterator[str]:
    if is_off(found["share"], found["batch_size"], ridge, by_rows):
        yield "The kernel is off: it is nearly the identity. Raise loss.sigma, or lower loss.share."
    if is_collapsed(found["share"], found["batch_size"]):
        yield "The kernel has collapsed: all centroids merge. Lower loss.sigma, or raise loss.share."
    if found["site_purity"] and _above_chance(found["site_purity"]) > max(0.2, _above_chance(found["label_purity"])):
        yield "The kernel encodes the site more than the label. prior.remove=site takes out its linear part."


@torch.no_grad()
def _judge_encoder(training: Pretraining, folder: FitFolder, scans: Scans, views: int) -> dict[str, Any] | None:
    """Return the alignment of so many views of each scan, or None if no encoder has been trained."""
    if not (folder.path / ENCODER).exists():
        return None
    space, network = _trained_network(training, folder)
    hardware = choose_hardware(training.config.train.model_copy(update={"precision": "fp32"}))
    hardware.place(network.eval())
    batches = Batches(scans, 2, training.config.seed, views, training.augmentation)
    parts = []
    for rows in torch.arange(len(scans)).split(max(1, _VALUES_AT_ONCE // views // scans[0].numel())):
        images = batches.draw(0, rows.tolist()).to(hardware.device)
        parts.append(unit_length(each_view(network, images)).cpu())
    return {"space": space, "alignment": alignment(torch.cat(parts).numpy())}


def _trained_network(training: Pretraining, folder: FitFolder) -> tuple[str, nn.Module]:
    """Return the trained network, with its head where the loss acts on one head, and the name of what it gives."""
    config, method = training.config, training.method
    network = training.trained_network(folder)
    checkpoint = folder.path / method.folder_name(config) / "checkpoint.safetensors"
    if method.vae(config) or not method.uses_kernel or not checkpoint.exists():
        return "features", network
    objective = method.build(method.parts(config, deepcopy(network), classes=training.classes))
    if type(objective) is not Contrastive:
        return "features", network
    weights = read_tensors(checkpoint)[0]
    objective.load_state_dict({name: torch.tensor(weights[f"model.{name}"]) for name in objective.state_dict()})
    return "projection", nn.Sequential(objective.encoder, objective.head)
