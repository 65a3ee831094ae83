"""Measures each scan's grey matter in each region of an atlas."""

import gzip
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine, from_matvec
from nibabel.processing import resample_from_to
from scipy.spatial import KDTree

from medkdu.data.channels import Files, files_as_text
from medkdu.data.preprocessing import Channel, apply_steps
from medkdu.data.tables.reader import read_table
from medkdu.errors import InputError
from medkdu.files import escape_formula, write_bytes, write_text
from medkdu.images.mri.intensity import has_negative_values
from medkdu.images.mri.resampling import resampled, volume_ml
from medkdu.images.mri.steps import grid_steps, native_space_steps
from medkdu.images.mri.template import template
from medkdu.images.mri.volumes import load, read_volume
from medkdu.recipe.data_keys import Data, Image

# Modulated grey-matter maps stay far below this, and scanners' intensities lie far above it.
_MOST_IN_A_TISSUE_MAP = 10
_MOST_REGIONS = 5000
_BUILT_IN_REGIONS = 300
_LEAST_ML_TO_TELL_THE_SPACE = 20


class Atlas:
    """An atlas from a file, or with no path the built-in one. `labels` are 0 outside, and from 1 to `count` inside."""

    def __init__(self, path: Path | None) -> None:
        if path is None:
            values, self.affine = _built_in()
        else:
            volume = read_volume(path)
            values, self.affine = volume.voxels, volume.affine
        names = np.unique(np.append(values, 0))
        if (names != names.round()).any() or names[0] < 0 or len(names) > _MOST_REGIONS:
            raise InputError(f"{path}: an atlas holds a whole number for each region, and 0 outside. Give such a file.")
        self.path = path
        self.numbers = names[1:].astype(int)
        self.labels = np.searchsorted(names, values)
        self.count = len(names) - 1
        self.is_in_template = path is None or _lies_on_the_template(Channel(str(path), values > 0, self.affine))
        self._on_grid = lru_cache(4)(self._resample)

    def names(self) -> list[str]:
        """Return each region's name: from a table beside the atlas, as BIDS has one, or else by its number there."""
        file = self.path and names_file(self.path)
        table = read_table(file) if file and file.is_file() else pd.DataFrame()
        if {"index", "name"} <= set(table):
            known = dict(zip(table["index"].astype(str), table["name"].astype(str), strict=True))
            return [known.get(str(number), f"label {number}") for number in self.numbers]
        if self.path is None or (self.count == _BUILT_IN_REGIONS and np.array_equal(self.labels, _built_in()[0])):
            return _built_in_names()
        return [f"label {number}" for number in self.numbers]

    def write(self, path: Path) -> None:
        """Write the atlas as a .nii.gz file, with its regions numbered from 1, and their names beside it."""
        write_bytes(path, gzip.compress(nib.Nifti1Image(self.labels.astype(np.int16), self.affine).to_bytes(), mtime=0))
        names = pd.DataFrame({"index": range(1, self.count + 1), "name": map(escape_formula, self.names())})
        write_text(names_file(path), names.to_csv(sep="\t", index=False, lineterminator="\n"))

    def _resample(self, shape: tuple[int, ...], affine: bytes) -> np.ndarray:
        atlas = nib.Nifti1Image(self.labels.astype(np.int16), self.affine)
        grid = (shape, np.frombuffer(affine).reshape(4, 4))
        return np.asarray(resample_from_to(atlas, grid, order=0).dataobj).ravel()

    def volumes(self, path: Files, item: int, data: Data, image: Image, cache: Path | None = None) -> np.ndarray:
        """Return each region's sum times a voxel's ml, the regions' mean and the maximum, in a row for each channel.

        A scan of one channel gives that row alone.
        """
        scan = apply_steps(native_space_steps(image), replace(load(path, item, data, image), cache=cache), image)
        if image.is_registered:
            scan = apply_steps(grid_steps(image), scan, image)
        elif self.is_in_template and not scan.facts.in_template:
            raise InputError(
                f"{files_as_text(path)}: it is not in MNI space, as the atlas is. For a T1-weighted scan, set "
                "image.registration=affine, and for an .npy file image.centre. Or do without the atlas."
            )
        # An .npy file has no place of its own, so its middle goes to image.centre.
        placement = from_matvec(np.eye(3), None if scan.has_position or scan.warp else image.centre)
        rows = []
        shares_inside = []
        for channel in scan.channels:
            voxels = channel.values
            if has_negative_values(voxels):
                raise InputError(
                    f"{channel.source}: it has negative values, so its regions have no volume. Give it unnormalised."
                )
            affine = placement @ channel.affine
            labels = self._on_grid(voxels.shape, affine.astype(float).tobytes())
            sums = np.bincount(labels, voxels.ravel(), self.count + 1)
            inside = sums[1:].sum()
            if not inside > 0:
                raise _outside_the_atlas(channel.source)
            shares_inside.append(inside / sums.sum())
            millilitres = sums[1:] * abs(np.linalg.det(affine)) / 1000
            rows.append(np.r_[millilitres, inside / (labels > 0).sum(), voxels.max()])
        # One channel is enough: most of a map of white matter rightly lies outside an atlas of grey matter.
        if not max(shares_inside) > 0.25:
            raise _outside_the_atlas(files_as_text(path))
        return np.array(rows).squeeze()


def names_file(atlas: Path) -> Path:
    """Return where the table of an atlas's names lies."""
    return atlas.with_name(Path(atlas.name.removesuffix(".gz")).stem + ".tsv")


def _lies_on_the_template(regions: Channel) -> bool:
    """Return whether an atlas's regions lie in MNI152's brain, and are too large to do so by chance."""
    if volume_ml(regions) < _LEAST_ML_TO_TELL_THE_SPACE:
        return False
    brain = resampled(template("brain", 6.0), (regions.values.shape, regions.affine))
    return bool((brain[regions.values] > 0.1).mean() > 0.97)


def _outside_the_atlas(source: str) -> InputError:
    return InputError(
        f"{source}: under a quarter of its signal lies in the atlas's regions. Register it to the atlas's "
        "space, or for an .npy file set image.centre."
    )


def are_tissue_maps(rows: np.ndarray) -> list[bool]:
    """Return for each channel whether most scans are tissue maps, from a cohort's `Atlas.volumes`."""
    return [bool(np.median(channel[:, -1]) <= _MOST_IN_A_TISSUE_MAP) for channel in _by_channel(rows)]


def regional_features(rows: np.ndarray, are_volumes: Sequence[bool] | None = None) -> np.ndarray:
    """Turn a cohort's `Atlas.volumes` into (n, channels × regions).

    A channel of tissue maps is in ml, and any other is relative to each scan's mean.
    """
    blocks = []
    for channel, is_volume in zip(_by_channel(rows), are_volumes or are_tissue_maps(rows), strict=True):
        regions, means = channel[:, :-2], channel[:, -2:-1]
        blocks.append(regions if is_volume else regions / means)
    return np.hstack(blocks)


def _by_channel(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1, rows.shape[-1]).swapaxes(0, 1)


@cache
def _built_in() -> tuple[np.ndarray, np.ndarray]:
    """Return MNI152's grey matter, each voxel given to the nearest of Seitzman's 300 centres. nilearn ships both."""
    from nilearn.datasets import fetch_coords_seitzman_2018, load_mni152_gm_template

    grey_matter = load_mni152_gm_template(resolution=2)
    centres = np.array(fetch_coords_seitzman_2018().rois, float)
    grey = grey_matter.get_fdata() > 0.2
    labels = np.zeros(grey_matter.shape)
    labels[grey] = 1 + KDTree(centres).query(apply_affine(grey_matter.affine, np.argwhere(grey)))[1]
    return labels, grey_matter.affine


def _built_in_names() -> list[str]:
    """Name each of Seitzman's centres by its side, its structure, its network and its place."""
    from nilearn.datasets import fetch_coords_seitzman_2018

    def in_words(camel_case: str) -> str:
        return re.sub(r"(?<=.)(?=[A-Z])", " ", camel_case).lower()

    atlas = fetch_coords_seitzman_2018()
    names = []
    for (x, y, z), structure, network in zip(np.array(atlas.rois, float), atlas.regions, atlas.networks, strict=True):
        side = "left" if x < 0 else "right"
        parts = [f"{side} cortex" if structure.startswith("cortex") else f"{side} {in_words(structure)}"]
        if network != "unassigned":
            parts.append(f"{in_words(network)} network")
        names.append(", ".join([*parts, f"MNI {x:.0f} {y:.0f} {z:.0f}"]))
    return names
