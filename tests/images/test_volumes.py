"""Volumes of every orientation and encoding, read and put on the recipe's grid."""

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import axcodes2ornt, ornt_transform
from scipy.spatial.transform import Rotation
from support import save

from medkdu import InputError, read_image
from medkdu.data.preprocessing import Channel
from medkdu.images.mri.modality import MODALITY as MRI
from medkdu.images.mri.resampling import resampled_antialiased
from medkdu.recipe.data_keys import Data, Image

VOXELS = np.random.default_rng(0).integers(1, 200, (6, 7, 8)).astype(np.float32)
AFFINE = from_matvec(np.diag([2.0, 3, 4]), [-5, -9, -14])


def turned(code):
    return nib.Nifti1Image(VOXELS, AFFINE).as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(code)))


def prepared(path, data=None, **image):
    return MRI.prepare(path, -1, data or Data(), Image(**image))


@pytest.mark.parametrize("code", ["RAS", "LAS", "LPI", "SRA", "PIL"])
def test_every_orientation_gives_the_same_tensor(tmp_path, code):
    nib.save(turned(code), tmp_path / "a.nii")
    np.save(tmp_path / "a.npy", turned(code).get_fdata()[None, None])
    assert torch.equal(read_image(tmp_path / "a.nii"), torch.tensor(VOXELS)[None])
    grid = {"shape": (8, 9, 10), "spacing": 3}
    expected = prepared(save(tmp_path / "ras.nii", VOXELS, AFFINE), **grid).image
    np.testing.assert_allclose(prepared(tmp_path / "a.nii", **grid).image, expected, atol=1e-5)
    data = Data(orientation=code, voxel_mm=[float(x) for x in turned(code).header.get_zooms()])
    np.testing.assert_allclose(prepared(tmp_path / "a.npy", data, **grid).image, expected, atol=1e-5)


def scaled():
    image = nib.Nifti1Image((VOXELS * 2 - 20).astype(np.int16), AFFINE)
    image.header.set_slope_inter(0.5, 10)
    return image


TWINS = {
    "a.nii.gz": lambda: nib.Nifti1Image(VOXELS[..., None], AFFINE),
    "b.nii": lambda: nib.Nifti1Image(VOXELS[..., None, None], AFFINE),
    "scaled.nii": scaled,
    "big-endian.nii": lambda: nib.Nifti1Image(VOXELS, AFFINE, nib.Nifti1Header(endianness=">")),
    "two.nii": lambda: nib.Nifti2Image(VOXELS, AFFINE),
    "pair.hdr": lambda: nib.Nifti1Pair(VOXELS, AFFINE),
    "a.mgz": lambda: nib.MGHImage(VOXELS, AFFINE),
    "A.NII.GZ": lambda: nib.Nifti1Image(VOXELS, AFFINE),
}


@pytest.mark.parametrize("name", TWINS)
def test_other_encodings_equal_their_twin(tmp_path, name):
    nib.save(TWINS[name](), tmp_path / name)
    image = read_image(tmp_path / name)
    assert image.dtype == torch.float32
    assert torch.equal(image[0], torch.tensor(VOXELS))


def test_a_nan_background_is_zeroed_and_counted(tmp_path):
    voxels = VOXELS.copy()
    voxels[0] = np.nan
    with pytest.warns(UserWarning, match="56 NaN voxels"):
        assert torch.equal(read_image(save(tmp_path / "a.nii", voxels))[0], torch.tensor(np.nan_to_num(voxels)))


@pytest.mark.parametrize(
    ("voxels", "message"),
    [
        (np.stack([VOXELS] * 3, -1), "time series"),
        (VOXELS[..., :1], "single slice"),
        (VOXELS * np.nan, "every voxel is NaN"),
        (VOXELS * 0 + 3, "every voxel is 3"),
        (VOXELS * np.inf, "infinite"),
        (VOXELS.astype(np.complex64), "not real numbers"),
    ],
)
def test_what_is_no_scan_is_refused(tmp_path, voxels, message):
    with pytest.raises(InputError, match=f"bad.nii.*{message}"):
        read_image(save(tmp_path / "bad.nii", voxels))


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz"])
def test_a_truncated_file_is_refused(tmp_path, name):
    path = save(tmp_path / name, VOXELS)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=f"{name}: not a whole"):
        read_image(path)


@pytest.mark.parametrize(("spacing", "degrees"), [((1, 1, 1), 0), ((3, 1.5, 2), 0), ((2, 2, 2), 25)])
def test_resampling_keeps_things_where_they_are_in_the_world(tmp_path, spacing, degrees):
    shape = tuple(int(60 / size) for size in spacing)
    matrix = (Rotation.from_euler("z", degrees, degrees=True).as_matrix() * spacing).round(4)
    affine = from_matvec(matrix, [3, 1, -2] - matrix @ shape / 2)
    world = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    blob = np.exp(-((world - [8, -6, 4]) ** 2).sum(-1) / 32).astype(np.float32)
    image = prepared(
        save(tmp_path / "a.nii", blob, affine), shape=(32,) * 3, spacing=2, centre=0, normalise="none"
    ).image[0]
    centre = (np.indices(image.shape) * image).sum((1, 2, 3)) / image.sum()
    np.testing.assert_allclose((centre - 16) * 2, [8, -6, 4], atol=0.1)


@pytest.mark.parametrize("degrees", [0, 20])
@pytest.mark.parametrize(("spacing", "shrinks"), [((1, 2, 3), False), ((2, 3, 4.02), False), ((5, 3, 6), True)])
def test_resampling_is_torchios_bit_for_bit(degrees, spacing, shrinks):
    affine = from_matvec(Rotation.from_euler("x", degrees, degrees=True).as_matrix()) @ AFFINE
    grid = (7, 8, 9), from_matvec(np.diag(np.array(spacing, float)), [-6, -9, -14])
    expected = tio.Resample(grid, antialias=shrinks)(tio.ScalarImage(tensor=VOXELS[None], affine=affine)).numpy()[0]
    found = resampled_antialiased(Channel("scan", VOXELS, affine), grid)
    np.testing.assert_array_equal(found, expected)
    assert found.strides == expected.strides


def test_a_cat12_map_is_cropped_and_padded_but_not_interpolated(tmp_path):
    las = np.zeros((121, 145, 121), np.float32)
    las[5:-5, 10:-10, 5:-5] = np.random.default_rng(0).random((111, 125, 111))
    expected = np.pad(las[::-1, 8:136], [(4, 3), (0, 0), (4, 3)]).astype(float)
    expected = (expected - expected.mean()) / expected.std()
    save(tmp_path / "mwp1.nii", las, from_matvec(np.diag([-1.5, 1.5, 1.5]), [90, -126, -72]))
    np.save(tmp_path / "mwp1.npy", las)
    for name in ("mwp1.nii", "mwp1.npy"):
        result = prepared(tmp_path / name, Data(orientation="LAS", voxel_mm=1.5), centre=(0, -18, 18))
        np.testing.assert_allclose(result.image[0], expected, atol=1e-5)
        assert not result.notes


def test_a_scan_that_misses_the_grid_is_reported(tmp_path):
    path = save(tmp_path / "a.nii", VOXELS, AFFINE)
    assert "was cut" in next(iter(prepared(path, shape=(5, 7, 8), spacing=(2, 3, 4)).notes))
    with pytest.raises(InputError, match=r"outside the recipe's grid.*image\.centre=null"):
        prepared(path, shape=8, spacing=3, centre=(90, 0, 0))
