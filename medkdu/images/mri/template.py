"""The MNI152 2009 template, which nilearn ships, and grids in its space."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec

from medkdu.data.preprocessing import Channel, Grid
from medkdu.images.mri.resampling import resampled, smoothed

# The middle of the template's brain, and the sides of a box that holds it with a margin, in mm.
MIDDLE = np.array([0.0, -17.0, 5.0])
_BOX = np.array([168.0, 200.0, 176.0])
# The spacing at which a brain's alignment is refined, deformed and judged.
FINE_MM = 4.0


@cache
def template(kind: str, spacing: float) -> Channel:
    """Return the brain's `t1` image, or each voxel's share of `brain`, `gm` or `wm`, on `template_grid(spacing)`."""
    grid = template_grid(spacing)
    return Channel("MNI152", resampled(smoothed(_at_2_mm(kind), spacing), grid), grid[1])


@cache
def _at_2_mm(kind: str) -> Channel:
    fine = smoothed(template_at_1_mm(kind), 2.0)
    return Channel("MNI152", fine.values[::2, ::2, ::2].copy(), fine.affine @ np.diag([2, 2, 2, 1]))


def template_at_1_mm(kind: str) -> Channel:
    """Return what nilearn's `load_mni152_*` functions do, on the template's own grid.

    Its files are read directly, since every scan is compared with them and `nilearn.datasets` takes seconds to import.
    """
    if kind == "brain":
        t1 = template_at_1_mm("t1")
        return Channel("MNI152", t1.values > 0.2, t1.affine)
    nilearn = find_spec("nilearn")
    assert nilearn is not None, "nilearn is installed"
    folder = Path(str(nilearn.origin)).parent / "datasets/data"
    image = nib.load(folder / f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz")
    values = np.asarray(image.dataobj).astype(np.float32)
    return Channel("MNI152", values / values.max(), image.affine)


def template_grid(spacing: float, enlarged: float = 1.0) -> Grid:
    """Return a grid of this spacing that holds the template's brain."""
    shape = np.ceil(enlarged * _BOX / spacing).astype(int)
    return centred_grid(tuple(shape.tolist()), (spacing,) * 3)


def centred_grid(shape: tuple[int, ...], spacing: tuple[float, ...]) -> Grid:
    """Return an RAS grid about the template's brain. Flipping its first axis swaps the hemispheres."""
    corner = MIDDLE - np.array(spacing) * (np.array(shape) - 1) / 2
    return shape, from_matvec(np.diag(spacing), corner)


def in_field_of_view(channel: Channel, matrix: np.ndarray, spacing: float) -> np.ndarray:
    """Return the voxels of `template_grid(spacing)` that `matrix` takes into a scan's field of view."""
    shape, affine = template_grid(spacing)
    to_scan = np.linalg.solve(channel.affine, matrix @ affine)
    indices = apply_affine(to_scan, np.moveaxis(np.indices(shape), 0, -1))
    return ((indices >= -0.5) & (indices < np.array(channel.values.shape) - 0.5)).all(-1)
