"""Checks what a volume shows, and whether its brain mask and its alignment can be trusted.

`has_skull` and `is_in_template` are asked of every scan. The rest runs where a recipe finds the brain, so that a
failure there is a bad row and never a wrong number.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage
from scipy.spatial import ConvexHull

from medkdu.data.preprocessing import Channel, Scan
from medkdu.errors import InputError
from medkdu.images.mri import registration
from medkdu.images.mri.intensity import has_negative_values
from medkdu.images.mri.resampling import resampled, smoothed, volume_ml
from medkdu.images.mri.template import FINE_MM, in_field_of_view, template, template_grid

# The template's brain has 1,900 ml, and a smoothed grey-matter map of it 2,200.
LARGEST_BRAIN_ML = 2500
SMALLEST_BRAIN_ML = 300
# Native heads reach 0.37 by chance, and registered brains have 0.56 or more.
_LEAST_TISSUE_CORRELATION = 0.45

_THUMBNAIL_MM = 2.5
_BACKGROUND = 0.12
_COMPARISON_MM = 6.0
# Depths below the outer surface, in mm.
_SCALP = (0, 5)
_BONE = ((5, 9), (9, 13))
_BRAIN = (20, 30)

_LEAST_FIT = 0.4
DOUBTFUL_FIT = 0.6
# A brain that is back to front can fit at 0.54. One that fits so much better on other axes has a wrong header.
_BETTER_ON_OTHER_AXES = 0.08
# The share of a brain from which a cut is refused. SPM's bounding box takes up to 3% off every cerebellum.
_LEAST_CUT = 0.045
# The longest axis of the affine transform over its shortest.
_MOST_STRETCH = 1.5
# In a T1-weighted image, grey matter has about 0.7 of white matter's intensity.
_GREY_TO_WHITE = (0.4, 0.98)

_GIVE_A_T1 = "Give the T1-weighted scan as it came from the scanner."
_CHECK_THE_HEADER = "Check that it is a T1-weighted head, and its header's orientation and voxel size."

# The layer whose thickness shows a cut lies between these shares of the brain's volume, counted from its end. The very
# end is left out, since the masking network rounds it off.
_END_LAYER = np.array([0.01, 0.04])
_SHARES_CUT = np.linspace(0, 0.5, 101)
_POINTS_IN_A_MASK = 40_000
_FACETS_TRIED = 20


def field_of_view_ml(channel: Channel) -> float:
    return channel.values.size * abs(np.linalg.det(channel.affine)) / 1000


def thumbnail(channel: Channel) -> Channel:
    """Return every few voxels of a volume, with its background at 0 and its bright tissue at 1."""
    strides = np.maximum(1, np.round(_THUMBNAIL_MM / voxel_sizes(channel.affine))).astype(int)
    voxels = channel.values[:: strides[0], :: strides[1], :: strides[2]]
    voxels = (voxels - np.quantile(voxels, 0.01)).clip(0)
    tissue = voxels[voxels > voxels.mean()]
    bright = np.quantile(tissue, 0.9) if tissue.size else 1.0
    return Channel(channel.source, (voxels / bright).astype(np.float32), channel.affine @ np.diag([*strides, 1]))


def has_skull(volume: Channel) -> bool:
    """Return whether a `thumbnail` is too large for a brain, or has a dark layer of bone between scalp and brain."""
    # Axial slices are filled one by one, since a head is open at the neck.
    in_plane = np.zeros((3, 3, 3), bool)
    in_plane[:, :, 1] = ndimage.generate_binary_structure(2, 1)
    inside = ndimage.binary_fill_holes(volume.values > _BACKGROUND, in_plane)
    if not inside.any():
        return False
    if volume_ml(replace(volume, values=inside)) > LARGEST_BRAIN_ML:
        return True

    depth = ndimage.distance_transform_edt(inside, voxel_sizes(volume.affine))
    upper_half = np.arange(inside.shape[2]) >= ndimage.center_of_mass(inside)[2]
    layers = [volume.values[upper_half & (depth > low) & (depth <= high)] for low, high in (_SCALP, *_BONE, _BRAIN)]
    if not all(layer.size for layer in layers):
        return False
    scalp, outer_bone, inner_bone, brain = (float(np.median(layer)) for layer in layers)
    is_dark = outer_bone < 0.85 * scalp or inner_bone < 0.85 * max(scalp, outer_bone)
    # A grey-matter map also darkens below its surface, but stays dark.
    return is_dark and brain > max(0.3, 1.2 * min(outer_bone, inner_bone))


def is_in_template(volume: Channel) -> bool:
    return _tissue_correlation(volume) >= _LEAST_TISSUE_CORRELATION


def _tissue_correlation(volume: Channel) -> float:
    """Return how well the template's tissues explain a `thumbnail` where its header puts it.

    That is a multiple correlation, so it holds for any contrast: T1, T2 or a tissue map.
    """
    brain = template("brain", _COMPARISON_MM).values > 0.5
    inside = brain & in_field_of_view(volume, np.eye(4), _COMPARISON_MM)
    if inside.sum() < brain.sum() / 4:
        return 0.0
    detail = _detail(resampled(smoothed(volume, _COMPARISON_MM), template_grid(_COMPARISON_MM)))[inside]
    if np.ptp(detail) == 0:
        return 0.0
    tissues = _tissue_detail()[inside]
    explained = tissues @ np.linalg.lstsq(tissues, detail)[0]
    return float(explained.std() / detail.std())


def _detail(voxels: np.ndarray) -> np.ndarray:
    """Take away shading, and the outline that any round thing shares with a brain."""
    return voxels - ndimage.gaussian_filter(voxels, 2)


@cache
def _tissue_detail() -> np.ndarray:
    maps = [_detail(template(kind, _COMPARISON_MM).values) for kind in ("gm", "wm", "brain")]
    return np.stack([*maps, np.ones_like(maps[0])], axis=-1)


def require_possible_head(head: Channel) -> None:
    """Refuse a volume that is too small for a brain, or that no scanner could have given as a T1."""
    if field_of_view_ml(head) < SMALLEST_BRAIN_ML:
        sides = "×".join(f"{side:.0f}" for side in voxel_sizes(head.affine) * head.values.shape)
        raise InputError(f"{head.source}: it spans {sides} mm, which is too small for a brain. {_CHECK_THE_HEADER}")
    # Resampling by splines leaves deep negative values too, but only at edges.
    is_widely_negative = -head.values.clip(max=0).sum(dtype=float) > 0.05 * head.values.clip(0).sum(dtype=float)
    if is_widely_negative and has_negative_values(head.values):
        raise InputError(f"{head.source}: it has negative values, as a normalised scan or a CT has. {_GIVE_A_T1}")


def require_brain_size(mask: Channel) -> None:
    size = volume_ml(mask)
    if not SMALLEST_BRAIN_ML <= size <= LARGEST_BRAIN_ML:
        raise InputError(
            f"{mask.source}: the brain mask failed: it holds {size:.0f} ml, and a brain has {SMALLEST_BRAIN_ML} to "
            f"{LARGEST_BRAIN_ML}. {_CHECK_THE_HEADER}"
        )


def check_alignment(scan: Scan, brain: Channel, mask: Channel, matrix: np.ndarray) -> Scan:
    """Return the scan with its fit and any doubts, or refuse it with the cause."""
    seen = in_field_of_view(brain, matrix, FINE_MM)
    _require_t1_contrast(brain, matrix, seen)
    fit = registration.template_fit(brain, matrix)
    if fit < DOUBTFUL_FIT and registration.fit_on_other_axes(brain) > max(fit + _BETTER_ON_OTHER_AXES, _LEAST_FIT):
        raise InputError(
            f"{brain.source}: it fits the template far better on other axes, so its header's orientation is wrong. "
            "Convert it again from the scanner's files. Turning it by hand may swap left and right."
        )
    if fit < _LEAST_FIT:
        raise InputError(
            f"{brain.source}: the brain mask or the registration failed: its fit to the template is {fit:.2f}, and "
            f"the least is {_LEAST_FIT}. {_CHECK_THE_HEADER}"
        )
    stretches = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if stretches.max() > _MOST_STRETCH * stretches.min():
        raise InputError(
            f"{brain.source}: the registration failed: it stretched one axis {stretches.max() / stretches.min():.1f} "
            f"times as far as another. {_CHECK_THE_HEADER}"
        )
    cut = max(_share_cut_off(mask, matrix), 1 - seen[template("brain", FINE_MM).values > 0.5].mean())
    if cut >= _LEAST_CUT:
        raise InputError(
            f"{brain.source}: about {cut:.0%} of the brain lies outside the scan, so its volumes would be too low. "
            "Give a scan of all of it."
        )

    if fit < DOUBTFUL_FIT:
        scan = scan.with_note("it fits the template poorly. See its overlay from medkdu prepare.", f"{fit:.2f}")
    return replace(scan, facts=scan.facts._replace(fit=round(fit, 3)))


def _require_t1_contrast(brain: Channel, matrix: np.ndarray, seen: np.ndarray) -> None:
    """Refuse a brain whose grey and white matter, where the template has them, do not look T1-weighted."""
    aligned = resampled(smoothed(brain, FINE_MM), template_grid(FINE_MM), matrix)
    in_grey, in_white = (aligned[seen & (template(kind, FINE_MM).values > 0.7)] for kind in ("gm", "wm"))
    if not (in_grey.size and in_white.size):
        return  # its fit will be refused
    grey, white = np.median(in_grey), np.median(in_white)
    low, high = _GREY_TO_WHITE
    if low * white < grey < high * white:
        return
    holds_shares = brain.values.max() <= 10
    shows_one_tissue = min(grey, white) <= low * max(grey, white)
    if holds_shares and shows_one_tissue:
        raise InputError(
            f"{brain.source}: this looks like a tissue map, such as CAT12's, and the recipe starts from a T1-weighted "
            f"image. Maps from two tools do not stand in for each other. {_GIVE_A_T1}"
        )
    raise InputError(
        f"{brain.source}: this is no T1-weighted brain, or it could not be aligned: its white matter is not where the "
        f"template's is bright. {_CHECK_THE_HEADER}"
    )


def _share_cut_off(mask: Channel, pose: np.ndarray) -> float:
    """Return the share of the whole brain that the scan has cut off. `pose` leads from the template to the scan.

    The alignment cannot tell: it squeezes the template into what is left, and a cut scan may have been padded since.
    But a brain's end is round, so its outermost layer is thick, while at a cut the same volume lies in a thin layer.
    The result is the share that must be cut from the template's brain, in the same direction, to leave a layer as thin.
    """
    whole = template("brain", 2.0)
    expected = _points(whole.values > 0.5, whole.affine)
    # The pose's turn and middle scale alone, since a cut has shortened one of its axes.
    left, scales, right = np.linalg.svd(pose[:3, :3])
    to_template = np.linalg.solve(from_matvec(scales[1] * left @ right), mask.affine)
    found = _points(mask.values, to_template)
    layers = 1 - (_SHARES_CUT[:, None] + (1 - _SHARES_CUT[:, None]) * _END_LAYER)
    most = 0.0
    for direction in _flat_sides(mask.values, to_template):
        outer, inner = np.quantile(found @ direction, 1 - _END_LAYER)
        bounds = np.quantile(expected @ direction, layers)
        thickness = bounds[:, 0] - bounds[:, 1]
        # The layer thins as far as the brain's widest part.
        most = max(most, _SHARES_CUT[np.argmax(thickness <= max(outer - inner, thickness.min()))])
    return float(most)


def _points(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return points that fill a mask evenly, in mm. They are scattered inside their voxels, which may be thick."""
    random = np.random.default_rng(0)
    voxels = np.argwhere(mask)
    chosen = voxels[np.linspace(0, len(voxels) - 1, _POINTS_IN_A_MASK).round().astype(int)]
    return apply_affine(affine, chosen + random.uniform(-0.5, 0.5, chosen.shape))


def _flat_sides(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return the outward normals of the scan's six sides, and of the largest facets of the mask's convex hull."""
    sides = np.linalg.inv(affine[:3, :3])
    sides /= np.linalg.norm(sides, axis=1, keepdims=True)
    hull = ConvexHull(apply_affine(affine, np.argwhere(mask & ~ndimage.binary_erosion(mask))), qhull_options="QJ")
    first, second, third = np.moveaxis(hull.points[hull.simplices], 1, 0)
    areas = np.linalg.norm(np.cross(second - first, third - first), axis=1)
    return np.vstack([sides, -sides, hull.equations[np.argsort(-areas)[:_FACETS_TRIED], :3]])
