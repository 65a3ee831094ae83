"""The cohort's mean occlusion map for each target."""

import math

import numpy as np
import torch

from medkdu.cohort.labelled import LabelledCohort
from medkdu.console import progress
from medkdu.evaluation.metrics import Target
from medkdu.files import write_tensors
from medkdu.model.saved import SavedModel, load_model
from medkdu.networks.saliency import occlusion, occlusion_passes
from medkdu.recipe.schema import Config
from medkdu.reports.content import MAPS
from medkdu.runs.folder import RunFolder
from medkdu.training.hardware import choose_hardware

_SCANS = 24
_MOST_VOXELS_ON_A_CPU = 2**29


def scans_to_map(config: Config) -> int:
    shape = config.image.shape
    if config.eval.maps != "auto":
        return config.eval.maps
    has_gpu = choose_hardware(config.train).device.type != "cpu"
    is_cheap = has_gpu or _SCANS * occlusion_passes(shape) * math.prod(shape) <= _MOST_VOXELS_ON_A_CPU
    return _SCANS if is_cheap and not config.traits.benchmark else 0


def write_mean_maps(data: LabelledCohort, config: Config, run: RunFolder) -> None:
    """Store the saved model's maps. Each scan's is signed by its truth, so that what the classes differ in adds up."""
    if data.scans is None or not scans_to_map(config):
        return
    model = load_model(run.path, trust_code=True)
    assert isinstance(model, SavedModel)
    scorer = model.scorer(model.info.targets)
    if scorer is None:
        return
    rows = _balanced(data, data.scans.keys.argsort(), scans_to_map(config))
    hardware = choose_hardware(config.train.model_copy(update={"precision": "fp32"}))
    hardware.place(scorer)
    template = torch.tensor(model.reference["template"]).to(hardware.device)
    totals = np.zeros((len(data.targets), *config.image.shape))
    weights = [_weights(target, rows) for target in data.targets]
    with progress("Mapping where the model looks", len(rows)) as advance:
        for at, row in enumerate(rows):
            maps = occlusion(scorer, data.scans[row].to(hardware.device), template, overlap=0)
            for total, own in zip(totals, weights, strict=True):
                total += np.tensordot(own[at], maps[: own.shape[1]], 1)
                maps = maps[own.shape[1] :]
            advance("")
    maps_by_target = {
        target.name: (total / len(rows)).astype(np.float32) for target, total in zip(data.targets, totals, strict=True)
    }
    write_tensors(run.path / MAPS, maps_by_target, {"scans": len(rows)})


def _balanced(data: LabelledCohort, order: np.ndarray, count: int) -> np.ndarray:
    """Return training scans from every class of every target in turn, or from both sides of its median."""
    order = order[data.final_split().train[order]]
    turn = np.full(len(data.cohort), np.inf)
    for target in data.targets:
        sides = target.values if target.classes else np.sign(target.values - np.nanmedian(target.values) - 1e-9)
        for side in np.unique(sides[target.known]):
            own = order[sides[order] == side]
            turn[own] = np.minimum(turn[own], np.arange(len(own)))
    return order[turn[order].argsort(kind="stable")][:count]


def _weights(target: Target, rows: np.ndarray) -> np.ndarray:
    """Return (scans, the target's columns of the scorer), centred, so that what all scans share cancels."""
    values = target.values[rows]
    columns = values[:, None] == np.arange(len(target.classes)) if target.kind == "multiclass" else values[:, None]
    known = ~np.isnan(values)
    weights = np.zeros(columns.shape)
    if known.any():
        weights[known] = (columns[known] - columns[known].mean(0)) / (columns[known].std() or 1)
    return weights
