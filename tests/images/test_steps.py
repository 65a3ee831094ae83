"""Preprocessing as an ordered list of steps, which pass along affines and a mask."""

import subprocess
import sys
from dataclasses import replace

import layouts
import numpy as np
import pytest
from nibabel.affines import apply_affine
from support import TINY, save

from medkdu.data.preprocessing import Channel
from medkdu.images.modalities import modality_named
from medkdu.images.mri.steps import to_native_space
from medkdu.images.pictures import as_scan, crop_to_shape, squeeze_to_shape
from medkdu.recipe.data_keys import Data, Image

MRI = modality_named("mri")


def test_the_recipe_chooses_the_steps():
    def names(**image):
        return [step.__name__ for step in MRI.steps(Image(**image))]

    assert names(normalise="none") == ["inspect", "resample"]
    assert names(normalise="equalise", flatten_mm=20) == [
        "inspect",
        "resample",
        "refuse_negative_values",
        "flatten_bias_field",
        "equalise_histogram",
        "zscore",
    ]


def test_a_mask_from_an_early_step_reaches_a_late_one_on_the_recipes_grid(tmp_path):
    voxels = np.ones((16, 16, 16), np.float32)
    voxels[2:8, 4:12, 6:14] = 9
    path = save(tmp_path / "a.nii", voxels[::-1], np.diag([-1.0, 1, 1, 1]))

    def find_mask(scan, image):
        (channel,) = scan.channels
        return replace(scan, mask=replace(channel, values=channel.values > 5))

    def apply_mask(scan, image):
        return scan.map_channels(lambda values: values * scan.mask.values)

    masking = replace(MRI, steps=lambda image: [find_mask, *MRI.steps(image), apply_mask])
    image = Image(shape=(20, 20, 20), spacing=1, normalise="none")
    prepared = masking.prepare(path, -1, Data(), image)
    back = to_native_space(prepared.image[0], prepared).get_fdata()
    np.testing.assert_allclose(back, np.where(voxels > 5, voxels, 0)[::-1], atol=1e-5)


@pytest.mark.parametrize("step", [squeeze_to_shape, crop_to_shape])
def test_a_pictures_affine_leads_back_to_its_files_pixels(step):
    ramps = np.indices((60, 100)).astype(np.float32) / 255
    scan = as_scan("ramps", ramps)
    scan = step(replace(scan, mask=Channel("mask", ramps[1] >= 50 / 255, np.eye(3))), Image(shape=(10, 10)))
    for pixel in ([1, 2], [8, 5]):
        np.testing.assert_allclose(scan.stacked()[:, *pixel], apply_affine(scan.channels[0].affine, pixel), atol=0.6)
    assert scan.mask.values[0].tolist() == [False] * 5 + [True] * 5


PREPARING = """
import sys
from medkdu.data.cache import prepare
from medkdu.images.modalities import modality_named
from medkdu.recipe.loading import load_recipe

for name, root in zip(("mri", "xray", "natural"), sys.argv[2:]):
    keys = {"image.spacing": 12} if name == "mri" else {"image.spacing": 1.5}
    config = load_recipe(sys.argv[1], {"modality": name, "data.root": root, "eval.targets": None, **keys})
    modality = modality_named(name)
    print(prepare(modality.load_cohort("data", config), modality, config).facts[0].in_template)
    modality.augmentation(config)
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_preparing_ordinary_scans_imports_no_slow_library(tmp_path):
    roots = [tmp_path / name for name in ("mri", "xray", "natural")]
    roots[0].mkdir()
    voxels = np.random.default_rng(0).random((24, 24, 24), np.float32)
    save(roots[0] / "large-enough-for-a-head.nii", voxels, np.diag([4.0, 4, 4, 1]))
    layouts.write_radiographs(roots[1])
    layouts.write_npz(roots[2])
    output = subprocess.check_output([sys.executable, "-c", PREPARING, TINY, *roots], text=True).split()
    assert output[0] == "False"  # so it was compared with the template
    assert "nibabel" in output
    assert not {"monai", "torchio", "torchvision", "timm", "nilearn", "matplotlib", "deepbet"} & set(output)
