"""Left and right are never guessed."""

import nibabel as nib
import numpy as np
import pytest
from support import editing

from medkdu import InputError, read_image
from medkdu.commands.init.write import init
from medkdu.images.mri.volume_files import HeaderDefaults
from medkdu.images.mri.volumes import load, read_volume
from medkdu.recipe.data_keys import Image
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study

VOXELS = np.random.default_rng(0).random((6, 7, 8), np.float32)
RAS, LAS = np.diag([2.0, 3, 4, 1]), np.diag([-2.0, 3, 4, 1])


@pytest.mark.parametrize(("name", "kind"), [("a.nii", nib.Nifti1Image), ("a.hdr", nib.AnalyzeImage)])
def test_a_silent_header_is_read_as_stated(tmp_path, name, kind):
    kind(VOXELS, None).to_filename(tmp_path / name)
    with pytest.raises(InputError, match=r"no orientation.*data\.orientation"):
        read_image(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name, "ras")[0], VOXELS)
    np.testing.assert_array_equal(read_image(tmp_path / name, "LAS")[0], VOXELS[::-1])
    np.testing.assert_array_equal(read_image(tmp_path / name, "SAR")[0], VOXELS.T)


def test_a_header_that_speaks_is_obeyed(tmp_path):
    image = nib.Nifti1Image(VOXELS, RAS)
    image.set_qform(nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2) @ RAS[:3, :3], [5, 6, 7]), code=1)
    image.to_filename(tmp_path / "registered.nii")
    volume = read_volume(tmp_path / "registered.nii", HeaderDefaults("LAS", (1, 1, 1)))
    np.testing.assert_array_equal(volume.affine, RAS)
    assert not volume.notes


def test_forms_that_mirror_each_other_need_a_choice(tmp_path):
    image = nib.Nifti1Image(VOXELS, RAS)
    image.set_qform(LAS, code=1)
    image.to_filename(path := tmp_path / "a.nii")
    with pytest.raises(InputError, match=r"mirror images \(LAS and RAS\).*data\.orientation"):
        read_image(path)
    np.testing.assert_array_equal(read_image(path, "RAS")[0], VOXELS)
    np.testing.assert_array_equal(read_image(path, "LAS")[0], VOXELS[::-1])


def test_a_voxel_size_is_not_guessed(tmp_path):
    nib.Nifti1Image(VOXELS, None).to_filename(path := tmp_path / "a.nii")
    header = nib.load(path).header
    header["pixdim"][1:4], header["vox_offset"] = 0, 352
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    with pytest.raises(InputError, match=r"data\.voxel_mm"):
        read_volume(path, HeaderDefaults("RAS"))
    np.testing.assert_allclose(read_volume(path, HeaderDefaults("RAS", (2, 3, 4))).affine[:3, :3], RAS[:3, :3])


@pytest.mark.parametrize("recipe", ["bipolar", "bipolar-robust"])
def test_only_a_known_archives_arrays_are_taken_for_las(tmp_path, recipe):
    data = load_recipe(recipe, {}).data
    voxels = np.zeros((1, 1, 121, 145, 121), np.uint8)
    voxels[0, 0, 0] = 1
    for name in ("biobd_t1mri_mwp1_gs-raw_data64.npy", "sub-1_preproc-cat12vbm_desc-gm_T1w.npy", "mine.npy"):
        np.save(tmp_path / name, voxels)
        if name == "mine.npy":
            with pytest.raises(InputError, match=r"data\.orientation"):
                load(tmp_path / name, -1, data, Image())
        else:
            (channel,) = load(tmp_path / name, -1, data, Image()).channels
            assert (channel.values[-1].all(), channel.affine[0, 0]) == (True, 1.5)


@pytest.mark.parametrize("suffix", [".npy", ".nii"])
def test_init_asks(root, tmp_path, suffix):
    with editing(root) as table:
        for row, listed in enumerate(table["path"]):
            voxels = nib.load(root / listed).get_fdata()
            path = (root / listed).with_suffix("").with_suffix(suffix)
            if suffix == ".npy":
                np.save(path, voxels)
            else:
                nib.Nifti1Image(voxels, None).to_filename(path)
            table.loc[row, "path"] = str(path)
    assert init(root, None, tmp_path / "study").count("data.orientation") == 1
    recipe = tmp_path / "study/recipe.yaml"
    with pytest.raises(InputError, match=r"data\.orientation"):
        build_study(load_recipe(recipe, {}))
    assert len(build_study(load_recipe(recipe, {"data.orientation": "RAS", "data.voxel_mm": 1.5})).data.cohort) == 36
