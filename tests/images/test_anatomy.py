"""The brain mask, N4, registration and tissue maps, on simulated heads whose truth is known."""

import re
from dataclasses import replace

import heads
import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine
from nibabel.processing import resample_to_output
from nilearn import datasets
from scipy import ndimage

from medkdu import InputError
from medkdu.data.preprocessing import apply_steps
from medkdu.images.mri import registration, segmentation
from medkdu.images.mri.modality import MODALITY as MRI
from medkdu.images.mri.regional_volumes import Atlas
from medkdu.images.mri.resampling import resampled
from medkdu.images.mri.steps import inspect, native_space_steps, to_native_space
from medkdu.images.mri.template import template, template_at_1_mm
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.loading import load_recipe

RAW = load_recipe("t1-raw").image
FAR = heads.turn((30, 0, 0), (150, -20, 40))
GRID = {"shape": (44, 52, 44), "spacing": 4, "normalise": "none"}


def prepare(path, image=RAW, cache=None):
    return MRI.prepare(path, -1, Data(), image, cache)


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def millilitres(values, spacing):
    return values.sum() * spacing**3 / 1000


@pytest.fixture(scope="module")
def brain(tmp_path_factory):
    path = tmp_path_factory.mktemp("brain") / "brain.nii"
    truth = heads.write(path, skull=False, pose=FAR)
    return path, truth, prepare(path, cache=path.parent / "cache")


@pytest.mark.parametrize(
    ("kind", "name"), [("t1", "template"), ("brain", "brain_mask"), ("gm", "gm_template"), ("wm", "wm_template")]
)
def test_the_template_is_nilearns(kind, name):
    found, expected = template_at_1_mm(kind), getattr(datasets, f"load_mni152_{name}")(resolution=1)
    assert np.array_equal(found.values, expected.dataobj)
    assert np.array_equal(found.affine, expected.affine)


def test_a_turned_moved_shaded_and_rescaled_head_gives_the_same_maps(tmp_path):
    truth = heads.write(tmp_path / "upright.nii", spacing=2.0)
    image, _ = heads.simulate(spacing=2.0, pose=heads.turn((20, -12, 18), (150, 0, 0)), shading=0.4)
    nib.save(nib.Nifti1Image(37 * image.get_fdata(dtype=np.float32), image.affine), tmp_path / "turned.nii")
    upright, turned = prepare(tmp_path / "upright.nii"), prepare(tmp_path / "turned.nii")
    assert correlation(upright.image, turned.image) > 0.97
    assert upright.facts.has_skull
    assert upright.facts.tiv_ml == pytest.approx(millilitres(truth["brain"], 2), rel=0.1)
    assert turned.facts.tiv_ml == pytest.approx(upright.facts.tiv_ml, rel=0.02)


def test_modulated_maps_keep_each_tissues_own_volume_and_lie_on_the_template(brain):
    _, truth, prepared = brain
    assert millilitres(prepared.image, 3) == pytest.approx(prepared.facts.tiv_ml, rel=0.02)
    assert prepared.facts.tiv_ml == pytest.approx(millilitres(truth["brain"], 3), rel=0.02)
    for values, name in zip(prepared.image[:2], RAW.tissues, strict=False):
        assert millilitres(values, 3) == pytest.approx(millilitres(truth[name], 3), rel=0.2)
        assert correlation(values, resampled(template(name, 2.0), (RAW.shape, prepared.affine))) > 0.9


def test_unmodulated_maps_are_shares_and_the_deformable_step_beats_the_affine_one(brain):
    path = brain[0]
    likeness = {}
    for kind in ("affine", "deformable"):
        image = Image(registration=kind, tissues="wm,gm,csf", **GRID)
        prepared = prepare(path, image, path.parent / "cache")
        assert prepared.image.sum(0).max() == pytest.approx(1, abs=1e-4)
        likeness[kind] = correlation(prepared.image[0], resampled(template("wm", 4.0), (image.shape, prepared.affine)))
    assert likeness["deformable"] > likeness["affine"] + 0.02


def test_a_map_goes_back_to_the_scans_own_voxels(brain):
    path, truth, prepared = brain
    white = resampled(template("wm", 2.0), (RAW.shape, prepared.affine))
    placed = to_native_space(white, prepared)
    np.testing.assert_allclose(placed.affine, nib.load(path).affine)
    without_shifts = to_native_space(white, replace(prepared, warp=replace(prepared.warp, shifts=None)))
    likeness = [correlation(each.get_fdata(), truth["wm"]) for each in (placed, without_shifts)]
    assert likeness[0] > max(0.95, likeness[1] + 0.02)


def test_left_stays_left(tmp_path):
    image, _ = heads.simulate(skull=False, spacing=4.0)
    world = apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    lesion = np.linalg.norm(world - [-25, 0, 28], axis=-1) < 9
    nib.save(nib.Nifti1Image(np.where(lesion, 2000, image.get_fdata()), image.affine), tmp_path / "a.nii")
    prepared = prepare(tmp_path / "a.nii", Image(registration="affine", **GRID))
    place = apply_affine(prepared.affine, ndimage.center_of_mass(prepared.image[0] > 1200))
    np.testing.assert_allclose(place, np.array([-25, 0, 28]) / heads.SIZE, atol=6)


def test_one_hot_voxel_does_not_move_the_registration(tmp_path):
    image, _ = heads.simulate(skull=False, spacing=4.0)
    nib.save(image, tmp_path / "a.nii")
    voxels = image.get_fdata()
    voxels[28, 28, 28] = 1000 * voxels.max()
    nib.save(nib.Nifti1Image(voxels, image.affine), tmp_path / "b.nii")
    first, second = (
        prepare(tmp_path / name, Image(registration="affine", **GRID)).warp.matrix for name in ("a.nii", "b.nii")
    )
    np.testing.assert_allclose(second[:3, :3], first[:3, :3], atol=0.01)


def test_n4_takes_shading_out(tmp_path):
    truth = heads.write(tmp_path / "a.nii", skull=False, spacing=4.0, shading=0.5)
    image = Image(n4=True)
    scan = MRI.load(tmp_path / "a.nii", -1, Data(), image)
    white = truth["wm"][::-1] > 0.9
    before, after = (
        each.channels[0].values[white] for each in (scan, apply_steps(native_space_steps(image), scan, image))
    )
    assert after.std() / after.mean() < before.std() / before.mean() / 2


def test_slow_steps_are_cached_whatever_the_grid(brain, monkeypatch):
    path, _, prepared = brain
    monkeypatch.setattr(registration, "affine_to_template", None)
    monkeypatch.setattr(registration, "displacement_to_template", None)
    assert np.array_equal(prepare(path, cache=path.parent / "cache").image, prepared.image)
    assert prepare(path, RAW.model_copy(update={"shape": (50, 60, 50)}), path.parent / "cache").image.shape[1] == 50


def _noise(image, truth):
    return np.random.default_rng(0).random(image.shape), image.affine


def _ball(image, truth):
    radii = np.linalg.norm(np.indices(image.shape) - image.shape[0] / 2, axis=0)
    return (radii < 17) * np.random.default_rng(0).normal(100, 5, image.shape), image.affine


def _upside_down(image, truth):
    return image.get_fdata()[:, :, ::-1], image.affine


def _back_to_front(image, truth):
    return image.get_fdata()[::-1, ::-1], image.affine


def _in_metres(image, truth):
    return image.get_fdata(), np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine


def _grey_matter(image, truth):
    return truth["gm"], image.affine


def _white_matter(image, truth):
    return truth["wm"] + 1e-3 * truth["brain"], image.affine


def _t2(image, truth):
    return 900 * truth["csf"] + 500 * truth["gm"] + 300 * truth["wm"], image.affine


def _top_half(image, truth):
    return image.slicer[:, :, 30:].get_fdata(), image.slicer[:, :, 30:].affine


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_noise, "no brain was found|mask failed"),
        (_ball, "no T1-weighted brain|fit to the template"),
        (_upside_down, "header's orientation"),
        (_back_to_front, "header's orientation is wrong"),
        (_in_metres, "Correct the header's unit"),
        (_grey_matter, "tissue map, such as CAT12's"),
        (_white_matter, "tissue map, such as CAT12's"),
        (_t2, "no T1-weighted brain"),
        (_top_half, "lies outside the scan|registration failed"),
    ],
)
def test_what_is_no_t1_brain_is_refused_with_its_cause(tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(segmentation, "_TILTS", segmentation._TILTS[:1])  # noise fails at every angle, in seconds each
    voxels, affine = fault(*heads.simulate(skull=False, spacing=4.0))
    nib.save(nib.Nifti1Image(voxels.astype(np.float32), affine), tmp_path / "a.nii")
    with pytest.raises(InputError, match=rf"a\.nii: .*({message})"):
        prepare(tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("direction", "share", "is_padded"),
    [((0, 0, 1), 0.15, False), ((0, 0, -1), 0.1, False), ((0, 1, 0), 0.08, True), ((0, 0.3, 1), 0.12, True)],
)
def test_a_brain_that_is_cut_off_is_refused_with_the_share_that_it_lacks(tmp_path, direction, share, is_padded):
    image, _ = heads.simulate(skull=False)
    voxels = image.get_fdata(dtype=np.float32)
    heights = np.moveaxis(np.indices(voxels.shape), 0, -1) @ direction
    kept = heights < np.quantile(heights[voxels > 0], 1 - share)
    cut = nib.Nifti1Image(voxels * kept, image.affine)
    nib.save(cut if is_padded else cut.slicer[ndimage.find_objects(kept.astype(int))[0]], tmp_path / "a.nii")
    with pytest.raises(InputError, match="of the brain lies outside the scan") as refusal:
        prepare(tmp_path / "a.nii", Image(brain_mask=True, **GRID))
    estimate = int(re.search(r"about (\d+)%", str(refusal.value))[1]) / 100
    assert estimate == pytest.approx(1 - kept[voxels > 0].mean(), abs=0.05)


def test_a_stripped_brain_keeps_its_volumes_when_it_is_resampled(tmp_path):
    image, _ = heads.simulate(skull=False, spacing=2.0)
    nib.save(image, tmp_path / "a.nii")
    keys = Image(tissues="gm,wm", **GRID)
    first = prepare(tmp_path / "a.nii", keys, tmp_path)
    for order, tolerance in ((1, 0.1), (3, 0.07)):  # linear interpolation blurs the tissues too
        moved = ndimage.shift(image.get_fdata(dtype=np.float32), 0.3, order=order)
        nib.save(nib.Nifti1Image(moved, image.affine), tmp_path / f"order-{order}.nii")
        second = prepare(tmp_path / f"order-{order}.nii", keys)
        assert second.facts.tiv_ml == pytest.approx(first.facts.tiv_ml, rel=0.03)
        np.testing.assert_allclose(second.image.sum((1, 2, 3)), first.image.sum((1, 2, 3)), rtol=tolerance)

    with_halo = keys.model_copy(update={"trim_halo": False})  # what earlier models were trained on
    assert prepare(tmp_path / "order-1.nii", with_halo).facts.tiv_ml > 1.05 * first.facts.tiv_ml
    assert np.array_equal(prepare(tmp_path / "a.nii", with_halo, tmp_path).image, first.image)


@pytest.mark.parametrize("skull", [True, False])
@pytest.mark.parametrize(("size", "pose", "in_template"), [(1.0, None, True), (0.8, FAR, False)])
def test_a_glance_tells_a_skull_and_the_space(tmp_path, skull, size, pose, in_template):
    heads.write(tmp_path / "a.nii", skull=skull, size=size, pose=pose)
    facts = inspect(MRI.load(tmp_path / "a.nii", -1, Data(), Image()), Image()).facts
    assert (facts.has_skull, facts.in_template) == (skull, in_template)


def test_an_atlas_needs_its_space_or_a_registration(tmp_path):
    truth = heads.write(tmp_path / "a.nii", skull=False, spacing=4.0, pose=heads.turn((15, 0, 0), (0, 12, 0)))
    halves = (template("gm", 4.0).values > 0.3) * (1 + (np.arange(42) > 20))[:, None, None]
    nib.save(nib.Nifti1Image(halves.astype(np.int16), template("gm", 4.0).affine), tmp_path / "own.nii")
    for atlas in (Atlas(None), Atlas(tmp_path / "own.nii")):
        with pytest.raises(InputError, match=r"not in MNI space.*image\.registration"):
            atlas.volumes(tmp_path / "a.nii", -1, Data(), Image())
    image = Image(registration="affine", tissues="gm", modulate=True, **GRID)
    regions = Atlas(None).volumes(tmp_path / "a.nii", -1, Data(), image)[:-2]
    assert regions.sum() == pytest.approx(millilitres(truth["gm"], 4), rel=0.25)


@pytest.mark.parametrize(
    "keys", [{"image.registration": "none"}, {"image.channels": "T1w,FLAIR"}, {"modality": "xray"}]
)
def test_steps_that_do_not_go_together_are_refused(keys):
    with pytest.raises(InputError, match="image"):
        load_recipe("t1-raw", keys)


@pytest.mark.parametrize("name", ["IXI012", "IXI093"])
@pytest.mark.slow
def test_a_real_heads_mask_agrees_with_the_given_one(real_data, name):
    image = Image(brain_mask=True)
    scan = MRI.load(real_data / f"heads/images/{name}_T1w.nii.gz", -1, Data(), image)
    given = MRI.load(real_data / f"heads/masks/{name}_mask.nii.gz", -1, Data(), image).channels[0].values > 0
    assert heads.dice(apply_steps(native_space_steps(image), scan, image).mask.values, given) > 0.95


@pytest.mark.slow
def test_a_real_head_that_is_tilted_forward_keeps_its_mask(real_data, tmp_path):
    head = nib.load(real_data / "heads/images/IXI072_T1w.nii.gz")
    tilted = nib.Nifti1Image(head.get_fdata(dtype=np.float32), heads.turn((-30, 0, 0)) @ head.affine)
    nib.save(resample_to_output(tilted, 2.0, order=1), tmp_path / "a.nii")
    given_ml = nib.load(real_data / "heads/masks/IXI072_mask.nii.gz").get_fdata().sum() * 0.008
    facts = prepare(tmp_path / "a.nii", Image(brain_mask=True, **GRID)).facts
    assert facts.tiv_ml == pytest.approx(given_ml, rel=0.04)
