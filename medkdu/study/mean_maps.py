"""The cohort's mean occlusion map for each target."""

import math

import numpy as np
import torch

from medkdu.console import progress
from medkdu.evaluation.metrics import Target
from medkdu.networks.maps import occlusion, occlusion_passes
from medkdu.reports.content import MeanMap
from medkdu.study.plan import Plan
from medkdu.study.saved import SavedModel
from medkdu.training.hardware import choose_hardware

_SCANS = 24
_MOST_VOXELS_ON_A_CPU = 2**29


def scans_to_map(plan: Plan) -> int:
    config, shape = plan.config, plan.config.image.shape
    if config.eval.maps != "auto":
        return config.eval.maps
    has_gpu = choose_hardware(config.train).device.type != "cpu"
    is_cheap = has_gpu or _SCANS * occlusion_passes(shape) * math.prod(shape) <= _MOST_VOXELS_ON_A_CPU
    return _SCANS if is_cheap and not config.traits.benchmark else 0


def mean_maps(plan: Plan, model: SavedModel) -> dict[str, MeanMap]:
    """Each scan's map is signed by its truth, so what patients and controls differ in adds up."""
    config, shape = plan.config, plan.config.image.shape
    hardware = choose_hardware(config.train.model_copy(update={"precision": "fp32"}))
    count = scans_to_map(plan)
    scorer = model.scorer(model.targets)
    if not count or scorer is None:
        return {}
    rows = _balanced(plan, count)
    hardware.place(scorer)
    template = torch.tensor(model.reference["template"]).to(hardware.device)
    totals = np.zeros((len(plan.targets), *shape))
    weights = [_weights(target, rows) for target in plan.targets]
    with progress("Mapping where the model looks", len(rows)) as advance:
        for at, row in enumerate(rows):
            maps = occlusion(scorer, plan.scans[row].to(hardware.device), template, overlap=0)
            for total, own in zip(totals, weights, strict=True):
                total += np.tensordot(own[at], maps[: own.shape[1]], 1)
                maps = maps[own.shape[1] :]
            advance("")
    background = model.reference["template"][: config.colours].mean(0)
    return {
        target.name: MeanMap(background, total / len(rows), len(rows))
        for target, total in zip(plan.targets, totals, strict=True)
    }


def _balanced(plan: Plan, count: int) -> np.ndarray:
    """Scans from every class of every target in turn, or from both sides of its median."""
    order = plan.scans.keys.argsort()
    order = order[plan.final_split().train[order]]
    turn = np.full(len(plan.cohort), np.inf)
    for target in plan.targets:
        sides = target.values if target.classes else np.sign(target.values - np.nanmedian(target.values) - 1e-9)
        for side in np.unique(sides[target.known]):
            own = order[sides[order] == side]
            turn[own] = np.minimum(turn[own], np.arange(len(own)))
    return order[turn[order].argsort(kind="stable")][:count]


def _weights(target: Target, rows: np.ndarray) -> np.ndarray:
    """(scans, the target's columns of the scorer), centred, so that what all scans share cancels."""
    values = target.values[rows]
    columns = values[:, None] == np.arange(len(target.classes)) if target.kind == "multiclass" else values[:, None]
    known = ~np.isnan(values)
    weights = np.zeros(columns.shape)
    if known.any():
        weights[known] = (columns[known] - columns[known].mean(0)) / (columns[known].std() or 1)
    return weights
