"""Measures what the rules go by: what the scans show, how many there are, and what this machine has."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from nibabel.affines import voxel_sizes

from medkdu.cohort.folds import Design
from medkdu.data.cache import cache_folder
from medkdu.data.channels import Files
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Scan, read_each
from medkdu.errors import InputError
from medkdu.evaluation.metrics import Target
from medkdu.images.modalities import modality_named
from medkdu.images.mri.intensity import has_negative_values
from medkdu.images.mri.steps import inspect
from medkdu.networks.hub import open_hub_model
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.schema import Config
from medkdu.study.build import STAND_INS

# A scan's file, and its position there or -1.
Source = tuple[Files, int]
Kind = Literal["heads", "brains", "maps", "volumes", "radiographs", "photographs", "table"]

# What a first look at a file takes for granted where its header is silent. The recipe asks for the truth.
_ASSUMED_HEADER = Data(orientation="LAS", voxel_mm=(1.5, 1.5, 1.5))
# One site with skulls is enough to need a brain mask.
_LEAST_SHARE_OF_HEADS = 0.15
# A modulated map's values are shares, times the local change of volume.
_LARGEST_IN_A_MAP = 10
# A scan is refused as too small for a grid, and none is for this one.
_ANY_SIZE = Image(shape=(1, 1, 1), spacing=(0.01, 0.01, 0.01))
# What tells a T1-weighted brain from anything else: whether it passes the checks of its mask and its alignment.
_AS_A_T1 = Image(brain_mask=True, shape=(40, 48, 40), spacing=(4, 4, 4))


@dataclass(frozen=True)
class Images:
    """What a sample of the scans shows.

    Attributes:
        kind: `heads` and `brains` are T1-weighted, with and without a skull. `maps` are finished tissue maps, and
            `volumes` any others.
        extent: The sides of a typical scan, in mm or pixels.
        voxel_mm: The side of a cube that is as large as a typical voxel.
        in_template: They lie in MNI space.
    """

    kind: Kind
    extent: tuple[float, ...] = ()
    voxel_mm: float = 1.0
    in_template: bool = False


@dataclass(frozen=True)
class Counts:
    """The size of a cohort. `labels` are the labelled scans that its smallest fold is fitted on."""

    scans: int
    people: int
    sites: int
    labels: int
    folds: int


def count(cohort: Cohort, design: Design, targets: Sequence[Target]) -> Counts:
    has_a_label = np.any([target.known for target in targets], axis=0)
    labels = [(has_a_label & (design.folds != fold)).sum() for fold in np.unique(design.folds[design.tested])]
    return Counts(
        len(cohort), len(set(cohort.people)), len(set(cohort.sites)), int(min(labels, default=0)), len(labels)
    )


def measure_images(config: Config, sources: Sequence[Source], is_oriented: bool) -> Images:
    """Read some scans. Those that cannot be read are left for `check` to name.

    Unless the files say where their axes point, none can be aligned, and only a cube is sure to take one in.
    """
    if not config.traits.has_images:
        return Images("table")
    modality = modality_named(config.modality)
    data = config.data if is_oriented else _ASSUMED_HEADER
    results = list(read_each(lambda source: _measured(modality.load(*source, data, _ANY_SIZE)), sources))
    readable = {source: each for source, each in zip(sources, results, strict=True) if isinstance(each, Images)}
    if not readable:
        raise InputError(f"None of the {len(sources)} scans that were tried can be read. {results[0]}")

    samples = list(readable.values())
    kind: Kind = "photographs"
    if config.traits.findings:
        kind = "radiographs"
    elif config.traits.is_volume:
        kind = _kind_of_volumes(config, readable, is_oriented)
    extent = np.median([each.extent for each in samples], axis=0).tolist()
    return Images(
        kind,
        extent=tuple(extent if is_oriented else [max(extent)] * 3),
        voxel_mm=float(np.median([each.voxel_mm for each in samples])),
        in_template=sum(each.in_template for each in samples) > len(samples) / 2,
    )


def _kind_of_volumes(config: Config, measured: dict[Source, Images], is_oriented: bool) -> Kind:
    kinds = [each.kind for each in measured.values()]
    has_skulls = kinds.count("heads") >= _LEAST_SHARE_OF_HEADS * len(kinds)
    # A scan without an orientation cannot be aligned, so a skull is taken for a sign of a T1-weighted one.
    are_t1_weighted = _are_t1_weighted(config, list(measured)) if is_oriented else has_skulls
    if are_t1_weighted:
        return "heads" if has_skulls else "brains"
    commonest = max(sorted(set(kinds)), key=kinds.count)
    return "volumes" if commonest == "heads" else commonest


def _measured(scan: Scan) -> Images:
    """Return what one scan shows before its contrast is known."""
    voxels = scan.channels[0].values
    if voxels.ndim == 2:
        return Images("photographs", voxels.shape)
    sizes = voxel_sizes(scan.channels[0].affine)
    facts = inspect(scan, Image(centre=(0, -18, 18))).facts
    is_negative = has_negative_values(voxels)
    kind: Kind = "volumes"
    if facts.has_skull:
        kind = "heads"
    elif facts.is_our_map or (facts.has_skull is not None and not is_negative and voxels.max() <= _LARGEST_IN_A_MAP):
        kind = "maps"
    return Images(kind, tuple(sizes * voxels.shape), float(sizes.prod() ** (1 / 3)), bool(facts.in_template))


def _are_t1_weighted(config: Config, sources: Sequence[Source]) -> bool:
    """Return whether half of a few scans pass for T1-weighted. Their masks and alignments stay in the cache."""
    few = sources[:: max(1, (len(sources) - 1) // (STAND_INS - 1))][:STAND_INS]
    prepare = modality_named("mri").prepare
    results = read_each(lambda source: prepare(*source, config.data, _AS_A_T1, cache_folder(config)), few)
    return sum(not isinstance(each, InputError) for each in results) >= len(few) / 2


def seconds_to_prepare(config: Config, sources: Sequence[Source], scans: int) -> float:
    """Forecast the preparation of so many scans, from a few of them and without any cache."""
    prepare = modality_named(config.modality).prepare
    if config.image.finds_brain:  # which takes seconds a scan
        sources = sources[: torch.get_num_threads()]
    started = time.perf_counter()
    for _ in read_each(lambda source: prepare(*source, config.data, config.image), sources):
        pass
    return (time.perf_counter() - started) / len(sources) * scans


def first_available(models: Sequence[str]) -> str | None:
    """Return the first of a hub's models that is in its cache or can be downloaded."""
    for name in models:
        with suppress(InputError):
            open_hub_model(name).files.path("model.safetensors")
            return name
    return None
