"""Segments a T1-weighted head: finds its brain mask, and splits the brain into fluid, grey matter and white matter.

The mask is from deepbet (Fisch et al., 2024), whose weights come with its package. Tissues are told by intensity alone.
"""

import copy
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage
from scipy.cluster.vq import kmeans2
from scipy.spatial.transform import Rotation

from medkdu.data.preprocessing import Channel
from medkdu.errors import InputError
from medkdu.images.mri.brain_checks import LARGEST_BRAIN_ML
from medkdu.images.mri.registration import affine_to_template, template_fit
from medkdu.images.mri.resampling import resampled, smoothed, volume_ml
from medkdu.images.mri.template import FINE_MM, template, template_grid
from medkdu.training.memory import free_memory

# The sides of the cube that deepbet stretches a brain to. It was trained at 256, which takes 1.7 GiB.
_ROUGH_SIDE = 160
_FINAL_SIDE = 224
_UPRIGHT_MM = 1.25
# A failed mask fits at about 0.33, and a good one at 0.58 or more.
_GOOD_ROUGH_FIT = 0.55
# Degrees about each axis. Heads are most often tilted forward or back.
_TILTS = ((-30, 0, 0), (30, 0, 0), (0, 0, 0), (0, 30, 0), (0, -30, 0), (0, 0, 30), (0, 0, -30))
_TILTED_MM = 2.0
_TILTED_SIDE = 128
_BYTES_FOR_A_HEAD = 2 * 2**30
# As shares of the typical intensity of tissue: less than a scanner's background, less than fluid, and about half of
# the brain's rim, which is where a blurred edge lay.
_NOISE = 0.005
_FAINT = 0.05
_EDGE = 0.25
# A stripped brain has a halo if its faint voxels would cover this share of its surface.
_LEAST_HALO = 0.1

# From the darkest to the brightest.
_TISSUES = ("csf", "gm", "wm")
_QUANTILES = np.linspace(0.005, 0.995, 2000)
_FIRST_GUESS_QUANTILES = (0.1, 0.5, 0.85)
_PURE_WHITE_SHARE = 0.95


def brain_mask(head: Channel) -> np.ndarray:
    """Return the brain with the fluid in and around it, on the head's own voxels.

    deepbet knows upright heads. So a first mask only serves to align the head, and the second is found in that pose.
    """
    matrix = _rough_pose(head)
    shape, affine = template_grid(_UPRIGHT_MM, enlarged=1.2)
    upright = resampled(smoothed(head, _UPRIGHT_MM), (shape, affine), matrix)
    upright_head = replace(head, values=upright, affine=matrix @ affine)
    probabilities = replace(upright_head, values=_probabilities(upright_head, _FINAL_SIDE))
    share = smoothed(probabilities, voxel_sizes(head.affine).min())
    return _largest_component(resampled(share, (head.values.shape, head.affine)) > 0.5)


def stripped_mask(brain: Channel, trim_halo: bool) -> np.ndarray | None:
    """Return the mask of a scan that another tool has stripped, or None if too much of it is filled for that.

    Resampling such a scan spreads faint values around the brain, which would count as fluid and shift every tissue.
    """
    typical = np.median(brain.values[brain.values >= brain.values.mean()])
    filled = np.abs(brain.values) > (_NOISE * typical if trim_halo else 0)
    if volume_ml(replace(brain, values=filled)) > LARGEST_BRAIN_ML:
        return None
    mask = _largest_component(brain.values != 0)
    if not trim_halo:
        return mask
    clear = _largest_component(brain.values > _FAINT * typical)
    surface = clear & ~ndimage.binary_erosion(clear)
    has_halo = mask.sum() - clear.sum() > _LEAST_HALO * surface.sum()
    return _largest_component(brain.values > _EDGE * typical) if has_halo else mask


def _rough_pose(head: Channel) -> np.ndarray:
    """Return the matrix from the template to the head. On a tilted head the mask can fail, so others are then tried."""
    best_fit, best_matrix = _pose_by_mask(head)
    for degrees in _TILTS:
        if best_fit >= _GOOD_ROUGH_FIT:
            break
        with suppress(InputError):
            fit, matrix = _pose_by_mask(_tilted(head, degrees))
            if fit > best_fit:
                best_fit, best_matrix = fit, matrix
    return best_matrix


def _pose_by_mask(head: Channel) -> tuple[float, np.ndarray]:
    """Return how well the head's brain fits the template, and the matrix that makes it."""
    brain = replace(head, values=head.values * _largest_component(_probabilities(head, _ROUGH_SIDE) > 0.5))
    matrix = affine_to_template(brain, precise=False)
    return template_fit(brain, matrix), matrix


def _tilted(head: Channel, degrees: tuple[int, int, int]) -> Channel:
    """Return the head on a grid that is turned by `degrees`. It keeps its place in the world."""
    centre = apply_affine(head.affine, ndimage.center_of_mass(head.values > head.values.mean()))
    axes = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * _TILTED_MM
    affine = from_matvec(axes, centre - axes @ np.full(3, _TILTED_SIDE / 2))
    return replace(head, values=resampled(smoothed(head, _TILTED_MM), ((_TILTED_SIDE,) * 3, affine)), affine=affine)


def _largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest connected part of a mask, with its holes filled."""
    labels, count = ndimage.label(mask)
    if not count:
        return mask
    largest = 1 + np.bincount(labels[mask])[1:].argmax()
    return ndimage.binary_fill_holes(labels == largest)


def _probabilities(head: Channel, side: int) -> np.ndarray:
    """Run deepbet at `side`³ voxels, and return each of the head's voxels' probability of being brain."""
    try:
        with _memory_slots():
            # A copy shares the networks, and has its own record of the brain's box.
            probabilities = copy.copy(_extractor()).run_model(head.values.astype(np.float32), shape=(side,) * 3)
    except (AssertionError, ValueError) as error:  # how deepbet says that its first network found nothing
        raise _no_brain(head) from error
    if not (probabilities > 0.5).any():
        raise _no_brain(head)
    return probabilities


@cache
def _memory_slots() -> threading.Semaphore:
    """Let only as many threads run the networks at once as there is memory for."""
    return threading.Semaphore(max(1, int(free_memory() / _BYTES_FOR_A_HEAD)))


@cache
def _extractor() -> Any:
    from deepbet import BrainExtraction

    warnings.filterwarnings("ignore", message=".*torch.jit.load", module="torch.jit")
    return BrainExtraction(no_gpu=True)


def _no_brain(head: Channel) -> InputError:
    return InputError(f"{head.source}: no brain was found in it. Give a T1-weighted scan of the whole head.")


def tissue_shares(brain: Channel, mask: np.ndarray, pose: np.ndarray) -> dict[str, np.ndarray]:
    """Return each tissue's share of each voxel. They add up to 1 inside the mask, and are 0 outside.

    A voxel whose intensity lies between two tissues' is a linear mix of those two.
    """
    inside = brain.values[mask].astype(float)
    levels, _ = kmeans2(
        np.quantile(inside, _QUANTILES), np.quantile(inside, _FIRST_GUESS_QUANTILES), iter=50, minit="matrix"
    )
    # The brightest cluster holds many mixed voxels, so its mean would make too much of the brain white.
    aligned = resampled(brain, template_grid(FINE_MM), pose)
    deep_white = aligned[(template("wm", FINE_MM).values > _PURE_WHITE_SHARE) & (aligned > 0)]
    levels[-1] = max(levels[-1], np.median(deep_white))
    shares = {}
    for tissue, is_pure in zip(_TISSUES, np.eye(3), strict=True):
        shares[tissue] = np.zeros(mask.shape, np.float32)
        shares[tissue][mask] = np.interp(inside, levels, is_pure)
    return shares
