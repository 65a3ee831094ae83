"""`medkdu diagnose`: what the theory says of a prior's kernel, an encoder and an augmentation.

Each fold is judged on its own training scans. The figures themselves are computed in `medkdu.evaluation.theory`.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.preprocessing import normalize
from torch import Tensor, nn

from medkdu.cohort.labelled import LabelledCohort
from medkdu.console import say
from medkdu.data.augmentation import Augmentation
from medkdu.data.scans import Scans, pooled
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError, listing
from medkdu.evaluation import theory
from medkdu.evaluation.metrics import Target
from medkdu.files import read_json, read_tensors, write_json, write_text
from medkdu.images.modalities import modality_named
from medkdu.losses.kernels import default_ridge, is_collapsed, is_off, kept_share, kernel_matrix
from medkdu.methods.contrastive import Contrastive
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.schema import Config
from medkdu.reports import diagnosis as pages
from medkdu.reports.diagnosis import NOT_BY_THE_LEAST_SUM, known_for
from medkdu.runs.folder import ENCODER, FitFolder, RunFolder
from medkdu.runs.store import Store
from medkdu.study.build import build_study
from medkdu.study.fits import Fit
from medkdu.study.keys import fingerprint
from medkdu.study.pretraining import Pretraining, first_batches
from medkdu.study.recipe_checks import require_images
from medkdu.study.stages import Step, fit_stages, run_stages
from medkdu.study.study import Study
from medkdu.training.batches import Batches
from medkdu.training.hardware import choose_hardware

_SCANS_FOR_A_KERNEL = 1000
# A continuous target is cut into so many classes.
_BANDS = 4
# The multiples of σ at which a kernel's share is plotted.
_SIGMAS = np.logspace(-1.5, 1.5, 13)
_MOST_PIXELS = 4096
_MOST_NEGATIVES = 9

# An entry of a recipe's `augment`.
Transform = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Options:
    """The flags of `medkdu.diagnose`. `priors` holds the overrides of each other prior, by what the user wrote."""

    priors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    strength: str | None = None
    target: str | None = None
    fold: int | None = None
    edges: int = 100
    scans: int = 200
    views: int = 8


@dataclass(frozen=True)
class Sample:
    """One scan of each subject, in an order that follows from the ids, so that any first part is a fair draw."""

    scans: Scans
    labels: np.ndarray

    def first(self, count: int) -> "Sample":
        if not 2 <= len(np.unique(self.labels[:count])) < len(self.labels[:count]):
            raise InputError(f"{count} training subjects hold one class only, or none twice. Raise --scans.")
        return Sample(self.scans.take(np.arange(min(count, len(self.labels)))), self.labels[:count])


def diagnose(config: Config, out: Path, options: Options) -> str:
    """Write diagnosis.json and its page into the run folder `out`, and return a summary."""
    run = RunFolder(out.expanduser().resolve())
    require_images(config, "diagnose")
    run.check(config)
    if options.strength:
        strengths_of(options.strength, config)  # which refuses an unknown kind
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
        run.claim(study.config, fingerprint(study), study.data.design, [fit.name for fit in study.fits], whole=True),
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
            "edges": options.edges,
            "known": known_for(by_fold),
        }
        write_json(run.diagnosis, about | {"folds": by_fold})
        content = read_json(run.diagnosis)
        write_text(run.diagnosis.with_suffix(".html"), pages.alone(content))
        if run.report.exists():
            write_text(run.report, pages.spliced(run.report.read_text("utf-8"), content))
    return "\n".join([*pages.summary(content), "", f"Plots and every figure: {run.diagnosis.with_suffix('.html')}"])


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
    """Judge the kernel of each candidate prior, the encoder if it is trained, and one augmentation's strengths."""
    say(f"Diagnosing without {study.data.design.held_out(fold)}")
    sample = _training_sample(study.data, target, fold, max(options.scans, _SCANS_FOR_A_KERNEL))
    kernels = []
    own_kernel = None
    for name, (candidate, folder) in candidates.items():
        training, fit = _run_until("prior", candidate, fold, folder)
        figures, kernel = _judge_kernel(training, fit, folder.fit(fit.name), sample, options.edges)
        kernels.append({"prior": name, "holds_target": target.name in training.supervised, **figures})
        if candidate is study:
            own_kernel = kernel
    kernels.sort(key=lambda figures: -(figures["label_purity_across_sites"] or figures["label_purity"])["value"])

    few = sample.first(options.scans)
    assert study.pretraining is not None
    training, fit = study.pretraining, study.pretraining.fit_of(fold)
    space, f = _trained_map(training, run.fit(fit.name)) or ("", None)
    encoder = None
    if f is not None:
        _run_until("embed", study, fold, run)
        features = run.fit(fit.name).embedding().rows(sample.scans.cohort.ids)
        encoder = {"space": space, **_judge_encoder(training, few, f, features, own_kernel, options.views)}
    kind = options.strength or ("cutout" if study.config.traits.is_volume else "crop")
    return {
        "fold": fold,
        "held_out": study.data.design.held_out(fold),
        "scans": {"kernel": len(sample.labels), "views": len(few.labels)},
        "kernels": kernels,
        "encoder": encoder,
        "strengths": _sweep_strength(training, few, kind, f, options.views),
    }


def _run_until(step: Step, study: Study, fold: int, run: RunFolder) -> tuple[Pretraining, Fit]:
    """Take a fold's fit as far as a step, without its inner fits, and return the pretraining and the fit."""
    assert study.pretraining is not None
    fit = study.pretraining.fit_of(fold)
    stages = [
        stage for stage in fit_stages(study, fit, run) if step in stage.steps and stage.outputs[0].fit == fit.name
    ]
    run_stages(stages, Store())
    return study.pretraining, fit


def _training_sample(data: LabelledCohort, target: Target, fold: int, most: int) -> Sample:
    """Return labelled training scans of a fold. A continuous target is cut at its quartiles among them."""
    assert data.scans is not None
    order = data.scans.keys.argsort()
    is_usable = (data.design.folds != fold) & target.known
    order = order[is_usable[order]]
    _, first_of_each_subject = np.unique(data.cohort.subjects[order], return_index=True)
    rows = order[np.sort(first_of_each_subject)][:most]
    values = target.values[rows]
    labels = values if target.classes else np.searchsorted(np.quantile(values, np.arange(1, _BANDS) / _BANDS), values)
    if not 2 <= len(np.unique(labels)) < len(labels):
        raise InputError(f'Fold {fold} has too few training subjects for the classes of "{target.name}". Add data.')
    return Sample(data.scans.take(rows), labels.astype(int))


def _judge_kernel(
    training: Pretraining, fit: Fit, folder: FitFolder, sample: Sample, edges: int
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the figures of a fitted prior, and the kernel matrix at the σ that training would use."""
    loss = training.config.loss
    scored = folder.scored_prior()
    if scored is None:
        kind = training.config.prior.kind
        raise InputError(f"The {kind} prior does not cover the labelled scans. Choose one that does.")

    by_rows = training.method.kernel_by_rows
    values = torch.from_numpy(folder.training_prior().rows(fit.train.cohort.ids))
    batches = first_batches(training.batches(fit, folder), values)
    solved = training.kernel(fit, folder)
    sigma = solved["sigma"]
    shares = []
    for other_sigma in (sigma * _SIGMAS).tolist() if sigma else ():
        shares.append([other_sigma, kept_share(batches[:2], loss.kernel, other_sigma, loss.ridge, by_rows)])

    kernel = kernel_matrix(torch.from_numpy(scored.rows(sample.scans.cohort.ids)), loss.kernel, sigma or 1.0).numpy()
    spectrum = np.linalg.eigvalsh(kernel)[::-1].clip(0)
    sites = sample.scans.cohort.sites
    site_purity = purity_across_sites = None
    if len(set(sites)) > 1:
        site_purity = theory.purity(kernel, sites)
        purity_across_sites = theory.purity(kernel, sample.labels, sites != sites[:, None])
    figures = solved | {
        "label_purity": theory.purity(kernel, sample.labels),
        "site_purity": site_purity,
        "label_purity_across_sites": purity_across_sites,
        "graph": theory.epsilon_graph(kernel, sample.labels, edges),
        "connecting": theory.connecting_epsilon(kernel, sample.labels),
        "spectrum": (spectrum / spectrum.sum())[:200].tolist(),
        "shares": shares,
    }
    return figures | {"warnings": list(_kernel_warnings(figures, loss.ridge, by_rows))}, kernel


def _above_chance(purity: dict[str, float]) -> float:
    return (purity["value"] - purity["chance"]) / (1 - purity["chance"])


def _kernel_warnings(found: dict[str, Any], ridge: float | None, by_rows: bool) -> Iterator[str]:
    if is_off(found["share"], found["batch_size"], ridge, by_rows):
        yield "The kernel is off: it is nearly the identity. Raise loss.sigma, or lower loss.share."
    if is_collapsed(found["share"], found["batch_size"]):
        yield "The kernel has collapsed: all centroids merge. Lower loss.sigma, or raise loss.share."
    if found["site_purity"] and _above_chance(found["site_purity"]) > max(0.2, _above_chance(found["label_purity"])):
        yield "The kernel encodes the site more than the label. prior.remove=site takes out its linear part."


def _trained_map(training: Pretraining, folder: FitFolder) -> tuple[str, nn.Module] | None:
    """Return the space that the theory's f maps to, and f. It ends in the head where the loss acts on one head."""
    if not (folder.path / ENCODER).exists():
        return None
    config, method = training.config, training.method
    network = training.trained_network(folder)
    checkpoint = folder.path / method.folder_name(config) / "checkpoint.safetensors"
    if method.vae(config) or not checkpoint.exists():
        return "features", network.eval()
    objective = method.build(method.parts(config, deepcopy(network), classes=training.classes))
    if type(objective) is not Contrastive:
        return "features", network.eval()
    weights = read_tensors(checkpoint)[0]
    objective.load_state_dict({name: torch.tensor(weights[f"model.{name}"]) for name in objective.state_dict()})
    return "projection", nn.Sequential(objective.encoder, objective.head).eval()


def _views(training: Pretraining, sample: Sample, augmentation: Augmentation, count: int) -> Iterator[Tensor]:
    """Yield `count` views of each scan, a few scans at a time."""
    batches = Batches(sample.scans, 2, training.config.seed, count, augmentation)
    step = max(1, 2**21 // count // sample.scans[0].numel())
    for rows in torch.arange(len(sample.labels)).split(step):
        yield batches.draw(0, rows.tolist()).flatten(0, 1)


def _in_pixels(training: Pretraining, sample: Sample, augmentation: Augmentation, count: int) -> np.ndarray:
    """Return (n, count, d), scaled so that a distance is a root mean square."""
    colours = training.config.colours
    pixels = np.vstack(
        [pooled(views[:, :colours], _MOST_PIXELS) for views in _views(training, sample, augmentation, count)]
    )
    return pixels.reshape(len(sample.labels), count, -1) / pixels.shape[1] ** 0.5


@torch.no_grad()
def _in_features(
    training: Pretraining, sample: Sample, augmentation: Augmentation, count: int, f: nn.Module
) -> np.ndarray:
    """Return (n, count, d), the unit vectors of `f`."""
    hardware = choose_hardware(training.config.train.model_copy(update={"precision": "fp32"}))
    hardware.place(f)
    parts = [
        f(views.to(hardware.device)).cpu().double().numpy() for views in _views(training, sample, augmentation, count)
    ]
    return normalize(np.vstack(parts)).reshape(len(sample.labels), count, -1)


def _judge_encoder(
    training: Pretraining, sample: Sample, f: nn.Module, features: np.ndarray, kernel: np.ndarray | None, count: int
) -> dict[str, Any]:
    """Return the alignment and uniformity of `f` over `count` views of each scan, and the theorems' bounds."""
    views = _in_features(training, sample, training.augmentation, count, f)
    plain = _in_features(training, sample, Augmentation(), 1, f)
    labels = sample.labels
    n = len(labels)
    losses = theory.alignment_and_uniformity(views)
    bounds = theory.theorem_7(views, labels)
    negatives = min(_MOST_NEGATIVES, max(1, len(set(labels)) - 1))
    found = losses | {
        "effective_rank": theory.effective_rank(features),
        "width": features.shape[1],
        "theorem_7": bounds,
        "theorem_2": {"gap": bounds["supervised"] - bounds["lower"], "slack_per_diameter": 8 * losses["widest"]},
        "theorem_4": None,
        "augmentation_bound": theory.augmentation_bound(views, plain[:, 0], labels, negatives, training.config.seed),
    }
    if kernel is not None:
        ridge = training.config.loss.ridge or default_ridge(n)
        epsilon = theory.connecting_epsilon(kernel[:n, :n], labels)
        found["theorem_4"] = theory.theorem_4(views, kernel[:n, :n], ridge, epsilon)
    return found


def _sweep_strength(
    training: Pretraining, sample: Sample, kind: str, f: nn.Module | None, count: int
) -> dict[str, Any]:
    """Measure both distances at each strength: in pixels, and in features too where there is an encoder."""
    rows: list[dict[str, Any]] = []
    for strength, entry in strengths_of(kind, training.config).items():
        augmentation = _with_transform(training.config, training.augmentation, entry)
        in_pixels = theory.view_distances(_in_pixels(training, sample, augmentation, count), sample.labels)
        in_features = None
        if f is not None:
            in_features = theory.view_distances(_in_features(training, sample, augmentation, count, f), sample.labels)
        rows.append({"strength": strength, "entry": entry, "pixels": in_pixels, "features": in_features})
    space = "pixels" if f is None else "features"
    least = min(rows, key=lambda row: row[space]["sum"])
    return {
        "kind": kind,
        "rows": rows,
        "by": space,
        "least_sum": least["entry"],
        "at_an_end": least in (rows[0], rows[-1]),
        "caution": NOT_BY_THE_LEAST_SUM,
    }


def strengths_of(kind: str, config: Config) -> dict[float, Transform]:
    """Return one kind of augmentation at each of its strengths, from the weakest."""
    fractions, factors = (0.1, 0.25, 0.4, 0.55, 0.7), (0.1, 0.2, 0.4, 0.7, 1.0)
    kinds: dict[str, dict[float, Transform]] = {"cutout": {x: {"Cutout": {"fraction": x}} for x in fractions}}
    if config.traits.is_volume:
        kinds["crop"] = {x: {"Crop": {"scale": round(1 - x, 2)}} for x in fractions}
        kinds["colour"] = {x: {"Contrast": {"log_gamma": x}} for x in factors}
    else:
        kinds["crop"] = {x: {"RandomResizedCrop": {"scale": [round(1 - x, 2), 1]}} for x in (0.1, 0.3, 0.5, 0.75, 0.92)}
        kinds["colour"] = {
            x: {"ColorJitter": {"brightness": x, "contrast": x, "saturation": x, "hue": x / 4}} for x in factors
        }
    if kind not in kinds:
        raise InputError(f'"{kind}" is no strength to sweep. Choose from: {", ".join(kinds)}.')
    return kinds[kind]


def _with_transform(config: Config, augmentation: Augmentation, entry: Transform) -> Augmentation:
    """Return the augmentation with this entry in the place of the transform of its kind, or else at its end."""
    (new,) = modality_named(config.modality).augmentation(config.model_copy(update={"augment": (entry,)})).batched
    transforms = [new if type(old) is type(new) else old for old in augmentation.batched]
    return replace(augmentation, batched=tuple(transforms if new in transforms else [*transforms, new]))
