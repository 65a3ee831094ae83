"""Judges a brain mask and its alignment, so that a failure is a bad row and never a number."""

from dataclasses import replace

import numpy as np
from nibabel.affines import voxel_sizes

from medkdu.data.preprocessing import Channel, Scan
from medkdu.errors import InputError
from medkdu.images.mri.anatomy import registration
from medkdu.images.mri.anatomy.appearance import LARGEST_BRAIN_ML, SMALLEST_BRAIN_ML, field_of_view_ml
from medkdu.images.mri.anatomy.coverage import share_cut_off
from medkdu.images.mri.anatomy.itk import sampled, smoothed, to_transform, volume_ml
from medkdu.images.mri.anatomy.registration import FINE_MM
from medkdu.images.mri.anatomy.template import box, covered, template

LEAST_FIT = 0.4
DOUBTFUL_FIT = 0.6
# A brain that is back to front can fit at 0.54. One that fits so much better on other axes has a wrong header.
_BETTER_ON_OTHER_AXES = 0.08
# The share of a brain from which a cut is refused. SPM's bounding box takes up to 3% off every cerebellum.
_LEAST_CUT = 0.045
# The longest axis of the affine transform over its shortest.
_MOST_STRETCH = 1.5
# In a T1-weighted image, grey matter has about 0.7 of white matter's intensity.
_GREY_TO_WHITE = (0.4, 0.98)

GIVE_A_T1 = "Give the T1-weighted scan as it came from the scanner."
_CHECK_THE_HEADER = "Check that it is a T1-weighted head, and its header's orientation and voxel size."


def require_possible_head(head: Channel) -> None:
    if field_of_view_ml(head) < SMALLEST_BRAIN_ML:
        sides = "×".join(f"{side:.0f}" for side in voxel_sizes(head.affine) * head.values.shape)
        raise InputError(f"{head.source}: it spans {sides} mm, which is too small for a brain. {_CHECK_THE_HEADER}")
    # Resampling by splines leaves deep negative values too, but only at edges.
    is_widely_negative = -head.values.clip(max=0).sum(dtype=float) > 0.05 * head.values.clip(0).sum(dtype=float)
    if is_widely_negative and head.values.min() < -0.1 * head.values.max():
        raise InputError(f"{head.source}: it has negative values, as a normalised scan or a CT has. {GIVE_A_T1}")


def require_brain_size(mask: Channel) -> None:
    size = volume_ml(mask)
    if not SMALLEST_BRAIN_ML <= size <= LARGEST_BRAIN_ML:
        raise InputError(
            f"{mask.source}: the brain mask failed: it holds {size:.0f} ml, and a brain has {SMALLEST_BRAIN_ML} to "
            f"{LARGEST_BRAIN_ML}. {_CHECK_THE_HEADER}"
        )


def judged(scan: Scan, brain: Channel, mask: Channel, matrix: np.ndarray) -> Scan:
    """Return the scan with its fit and any doubts, or refuse it with the cause."""
    seen = covered(brain, matrix, FINE_MM)
    _require_t1_contrast(brain, matrix, seen)
    fit = registration.likeness(brain, matrix)
    if fit < DOUBTFUL_FIT and registration.likeness_on_other_axes(brain) > max(fit + _BETTER_ON_OTHER_AXES, LEAST_FIT):
        raise InputError(
            f"{brain.source}: it fits the template far better on other axes, so its header's orientation is wrong. "
            "Convert it again from the scanner's files. Turning it by hand may swap left and right."
        )
    if fit < LEAST_FIT:
        raise InputError(
            f"{brain.source}: the brain mask or the registration failed: its fit to the template is {fit:.2f}, and "
            f"the least is {LEAST_FIT}. {_CHECK_THE_HEADER}"
        )
    stretches = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if stretches.max() > _MOST_STRETCH * stretches.min():
        raise InputError(
            f"{brain.source}: the registration failed: it stretched one axis {stretches.max() / stretches.min():.1f} "
            f"times as far as another. {_CHECK_THE_HEADER}"
        )
    cut = max(share_cut_off(mask, matrix), 1 - seen[template("brain", FINE_MM).values > 0.5].mean())
    if cut >= _LEAST_CUT:
        raise InputError(
            f"{brain.source}: about {cut:.0%} of the brain lies outside the scan, so its volumes would be too low. "
            "Give a scan of all of it."
        )

    if fit < DOUBTFUL_FIT:
        scan = scan.with_note("it fits the template poorly. See its overlay from medkdu prepare.", f"{fit:.2f}")
    return replace(scan, facts=scan.facts._replace(fit=round(fit, 3)))


def _require_t1_contrast(brain: Channel, matrix: np.ndarray, seen: np.ndarray) -> None:
    aligned = sampled(smoothed(brain, FINE_MM), box(FINE_MM), to_transform(matrix))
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
            f"image. Maps from two tools do not stand in for each other. {GIVE_A_T1}"
        )
    raise InputError(
        f"{brain.source}: this is no T1-weighted brain, or it could not be aligned: its white matter is not where the "
        f"template's is bright. {_CHECK_THE_HEADER}"
    )
