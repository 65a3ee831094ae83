"""Estimates how much of a brain its scan has cut off, from the flat face that a cut leaves on the mask.

The alignment cannot tell: it squeezes the template into whatever is left, and a cut scan may have been padded since.
"""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.ndimage import binary_erosion
from scipy.spatial import ConvexHull

from medkdu.data.preprocessing import Channel
from medkdu.images.mri.anatomy.template import template

# The layer that is measured lies between these shares of the brain's volume, counted from its end. The very end is left
# out, since the masking network rounds it off.
_LAYER = np.array([0.01, 0.04])
_SHARES_CUT = np.linspace(0, 0.5, 101)
_POINTS = 40_000
_FACETS = 20


def share_cut_off(mask: Channel, pose: np.ndarray) -> float:
    """Return the share of the whole brain that is missing. `pose` leads from the template to the scan.

    A brain's end is round, so its outermost layer is thick. At a cut the same volume lies in a thin layer. The result
    is the share that must be cut from the template's brain, in the same direction, to leave a layer as thin.
    """
    whole = template("brain", 2.0)
    expected = _points(whole.values > 0.5, whole.affine)
    # The pose's turn and middle scale alone, since a cut has shortened one of its axes.
    left, scales, right = np.linalg.svd(pose[:3, :3])
    to_template = np.linalg.solve(from_matvec(scales[1] * left @ right), mask.affine)
    found = _points(mask.values, to_template)
    layers = 1 - (_SHARES_CUT[:, None] + (1 - _SHARES_CUT[:, None]) * _LAYER)
    most = 0.0
    for direction in _flat_sides(mask.values, to_template):
        outer, inner = np.quantile(found @ direction, 1 - _LAYER)
        bounds = np.quantile(expected @ direction, layers)
        thickness = bounds[:, 0] - bounds[:, 1]
        # The layer thins as far as the brain's widest part.
        most = max(most, _SHARES_CUT[np.argmax(thickness <= max(outer - inner, thickness.min()))])
    return float(most)


def _points(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return points that fill a mask evenly, in mm. They are scattered inside their voxels, which may be thick."""
    random = np.random.default_rng(0)
    voxels = np.argwhere(mask)
    chosen = voxels[np.linspace(0, len(voxels) - 1, _POINTS).round().astype(int)]
    return apply_affine(affine, chosen + random.uniform(-0.5, 0.5, chosen.shape))


def _flat_sides(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return the outward normals of the scan's six sides, and of the largest facets of the mask's convex hull."""
    sides = np.linalg.inv(affine[:3, :3])
    sides /= np.linalg.norm(sides, axis=1, keepdims=True)
    hull = ConvexHull(apply_affine(affine, np.argwhere(mask & ~binary_erosion(mask))), qhull_options="QJ")
    first, second, third = np.moveaxis(hull.points[hull.simplices], 1, 0)
    areas = np.linalg.norm(np.cross(second - first, third - first), axis=1)
    return np.vstack([sides, -sides, hull.equations[np.argsort(-areas)[:_FACETS], :3]])
