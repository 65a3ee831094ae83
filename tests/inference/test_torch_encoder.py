"""`load_encoder`, and scans that are held in memory."""

import copy
import pickle
import re
import shutil

import layouts
import monai.transforms as mt
import nibabel as nib
import numpy as np
import pandas as pd
import PIL.ExifTags
import PIL.Image
import pytest
import torch
import torchio as tio
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor
from support import BARE, QUICK, TINY, dotted, run_tiny, same_tensors, small, table_of, write_cohort

import medkdu
from medkdu import InputError
from medkdu.inference.torch_encoder import PretrainedEncoder
from medkdu.networks.encoders import build_encoder
from medkdu.recipe.training_keys import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*Flagged")


@pytest.fixture(scope="module")
def run(clean_root, tmp_path_factory):
    out = tmp_path_factory.mktemp("torch") / "run"
    run_tiny(clean_root, out, **BARE, model__grid=2, model__mirror=True)
    return out


@pytest.fixture(scope="module")
def scan(clean_root, tmp_path_factory):
    """A scan whose axes are swapped and flipped, and whose voxels are finer than the model's."""
    image = nib.load(clean_root / "scans/p000.nii.gz")
    finer = nib.Nifti1Image(np.kron(image.get_fdata(), np.ones((2, 2, 1))), np.diag([1.0, 1, 2, 1]))
    path = tmp_path_factory.mktemp("scan") / "turned.nii.gz"
    nib.save(finer.as_reoriented([[2, -1], [0, 1], [1, -1]]), path)
    return path


def loaded(path):
    return mt.LoadImage(ensure_channel_first=True)(path)


FORMS = {
    "path": str,
    "nibabel": nib.load,
    "MetaTensor": loaded,
    "MetaTensor, reoriented": lambda path: mt.Orientation("LPI", labels=None)(loaded(path)),
    "TorchIO image": tio.ScalarImage,
    "TorchIO subject": lambda path: tio.Subject(t1=tio.ScalarImage(path), brain=tio.LabelMap(path), age=40),
    "with a label": lambda path: (loaded(path), 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_volume_gives_the_features_of_its_file(run, scan, form):
    expected = medkdu.Embedder(run).transform([scan])
    np.testing.assert_allclose(medkdu.Embedder(run).transform([FORMS[form](scan)]), expected, atol=1e-5)
    encoder = medkdu.load_encoder(run)
    np.testing.assert_allclose(encoder(encoder.preprocess(FORMS[form](scan))[None]).detach(), expected, atol=1e-5)


def test_a_dataset_and_a_loaders_batch_do_too(run, scan):
    expected = medkdu.Embedder(run).transform([scan, scan])
    dataset = Dataset([{"image": scan, "age": 40}] * 2, mt.LoadImaged("image", ensure_channel_first=True))
    in_lps = loaded(scan)
    in_lps = MetaTensor(in_lps.as_tensor(), torch.diag(torch.tensor([-1.0, -1, 1, 1])).double() @ in_lps.affine)
    in_lps.meta["space"] = "LPS"
    for scans in (dataset, next(iter(DataLoader(dataset, batch_size=2)))["image"], (in_lps for _ in range(2))):
        np.testing.assert_allclose(medkdu.Embedder(run).transform(scans), expected, atol=1e-5)


def test_a_bare_volume_is_taken_only_on_the_models_grid(run, scan, clean_root):
    path = clean_root / "scans/p001.nii.gz"
    with pytest.warns(UserWarning, match="no affine"):
        features = medkdu.Embedder(run).transform(medkdu.read_image(path)[None])
    np.testing.assert_allclose(features, medkdu.Embedder(run).transform([path]), atol=1e-5)
    bare = medkdu.read_image(scan)
    for volume in (bare, MetaTensor(bare), tio.ScalarImage(tensor=bare)):
        with pytest.raises(InputError, match=r"X\[0\] has no affine"):
            medkdu.Embedder(run).transform([volume])


def test_it_is_a_plain_module_that_can_be_trained_copied_and_composed(run, scan):
    encoder = medkdu.load_encoder(run)
    assert not encoder.training
    preprocess = pickle.loads(pickle.dumps(copy.deepcopy(encoder).preprocess))
    image = mt.Compose([mt.LoadImage(ensure_channel_first=True), preprocess, mt.Flip(0)])(scan)
    torch.testing.assert_close(image.as_tensor(), encoder.preprocess(scan).flip(1))
    maps = encoder.feature_maps(image[None])
    assert [each.shape[2] for each in maps] == [4, 2, 1]
    maps[-1].sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())


def test_monai_caches_a_prepared_scan(run, scan, tmp_path):
    copied = shutil.copy(scan, tmp_path / "scan.nii.gz")
    dataset = CacheDataset([copied], mt.Compose([medkdu.load_encoder(run).preprocess]), progress=False)
    copied.unlink()
    assert dataset[0].shape == (1, 8, 8, 8)


def test_a_segmentation_follows_its_scan(run, clean_root, tmp_path):
    scan = clean_root / "scans/p000.nii.gz"
    classes = np.random.default_rng(0).choice([0, 1, 7], (8, 8, 8)).astype(np.uint8)
    label = tmp_path / "label.nii.gz"
    nib.save(nib.Nifti1Image(classes, nib.load(scan).affine).as_reoriented([[2, -1], [0, 1], [1, -1]]), label)
    preprocess = medkdu.load_encoder(run).preprocess
    for given in (label, loaded(label)):
        sample = preprocess({"image": scan, "label": given, "id": "a"})
        np.testing.assert_array_equal(sample["label"], classes[None])
        assert sample["id"] == "a"
    assert preprocess({"image": scan, "label": "patient"})["label"] == "patient"


@pytest.mark.parametrize(
    ("name", "sides"),
    [("timm/test_resnet", [32, 16, 8, 4, 2]), ("timm/test_vit", [4]), ("monai/DenseNet121", [32, 16, 8, 4, 2])],
)
def test_a_foreign_network_has_maps_too(name, sides):
    encoder = PretrainedEncoder(build_encoder(Model(encoder=name), (3, 64, 64)), None).eval()
    assert [each.shape[2] for each in encoder.feature_maps(torch.zeros(1, 3, 64, 64))] == sides


def test_every_form_of_a_picture_gives_the_features_of_its_file(of_radiographs, tmp_path):
    root, run = of_radiographs
    path = tmp_path / "wide.png"
    PIL.Image.open(next(root.rglob("*.png"))).resize((41, 29)).save(path)
    pixels = np.array(PIL.Image.open(path))
    forms = [path, medkdu.read_image(path), PIL.Image.open(path), pixels, torch.tensor(pixels), loaded(path) / 255]
    features = medkdu.Embedder(run).transform(forms)
    np.testing.assert_allclose(features, features[[0] * len(forms)], atol=1e-5)
    with pytest.raises(InputError, match="unnormalised"):
        medkdu.Embedder(run).transform([medkdu.read_image(path) - 0.5])

    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.open(path).save(turned := tmp_path / "turned.jpg", exif=exif)
    unswapped = mt.LoadImage(reader="PILReader", reverse_indexing=False)(turned)
    features = medkdu.Embedder(run).transform([turned, PIL.Image.open(turned), loaded(turned), unswapped])
    np.testing.assert_allclose(features, features[[0] * 4], atol=1e-5)
    with pytest.raises(InputError, match="ignored the palette or the orientation"):
        medkdu.Embedder(run).transform([loaded(turned) / 255])

    left_half = np.tile(np.arange(41) < 20.5, (29, 1))
    label = medkdu.load_encoder(run).preprocess({"image": path, "label": left_half})["label"]
    assert label[0].sum(1).tolist() == [8] * 16


def test_a_study_of_a_dataset_is_that_of_its_files_and_is_audited(clean_root, tmp_path):
    table = table_of(clean_root)
    dataset = Dataset([clean_root / path for path in table.pop("path")], loaded)
    keys = dotted(BARE) | {"data.scans": dataset, "data.table": table}
    run_tiny(clean_root, tmp_path / "files", **BARE)
    for _ in range(2):
        medkdu.run(TINY, tmp_path / "memory", keys)
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "predictions.csv") for name in ("files", "memory")))

    with pytest.raises(InputError, match="holds other scans"):
        medkdu.run(TINY, tmp_path / "memory", keys | {"data.scans": [dataset[at] + 1 for at in range(36)]})
    with pytest.raises(InputError, match="36 scans, and the table 35 rows"):
        medkdu.run(TINY, tmp_path / "refused", keys | {"data.table": table[1:]})
    paths = clean_root / table_of(clean_root)["path"]
    with pytest.raises(InputError, match="different indexes"):
        medkdu.run(TINY, tmp_path / "refused", keys | {"data.scans": paths, "data.table": table.sort_values("age")})
    with pytest.raises(InputError, match="several sites"):
        medkdu.run(TINY, tmp_path / "refused", keys | {"data.table": table.assign(patient_id=np.arange(36) % 18)})
    assert not (tmp_path / "refused").exists()


def test_bare_volumes_are_pretrained_on_where_the_recipe_says_how_they_lie(clean_root, tmp_path):
    batch = torch.stack([medkdu.read_image(path) for path in sorted(clean_root.glob("scans/*"))])
    keys = dotted(QUICK) | {"data": {"scans": batch}, "eval.targets": None}
    with pytest.raises(InputError, match=r"data\.scans\[0\] has no affine"):
        medkdu.pretrain(TINY, tmp_path / "refused", keys)
    for name, scans in (("RAS", batch), ("LAS", batch.flip(2))):
        medkdu.pretrain(TINY, tmp_path / name, keys | {"data": {"scans": scans, "orientation": name, "voxel_mm": 2}})
    assert same_tensors(*(tmp_path / name / "fits/pretrain/embedding.safetensors" for name in ("RAS", "LAS")))


def test_a_tensor_of_two_channels_is_a_scan_of_two_files(tmp_path):
    roots = [write_cohort(tmp_path / name, seed=seed) for seed, name in enumerate(["t1", "flair"])]
    table = table_of(roots[0])
    pairs = [[root / path for root in roots] for path in table["path"]]
    scans = [torch.cat([loaded(path) for path in pair]) for pair in pairs]
    keys = {"data.scans": scans, "data.table": table, "image.channels": "T1w,FLAIR", "eval.targets": None}
    embedder = medkdu.Embedder(medkdu.pretrain(TINY, tmp_path / "run", dotted(QUICK) | keys))
    subject = tio.Subject(flair=tio.ScalarImage(pairs[0][1]), t1w=tio.ScalarImage(pairs[0][0]))
    features = embedder.transform([pairs[0], scans[0], subject])
    np.testing.assert_allclose(features, features[[0, 0, 0]], atol=1e-5)


def test_a_study_of_pictures_in_memory(tmp_path):
    labels = layouts.labels_of(36)
    table = pd.DataFrame({"label": labels, "split": ["train"] * 24 + ["test"] * 12})
    dataset = list(zip(layouts.pictures(labels, 32), labels, strict=True))
    keys = BARE | small("natural", None, data__scans=dataset, data__table=table, eval__folds=None)
    assert run_tiny(out=tmp_path / "run", **keys)["targets"]["label"]["scans"] == 12


def follow_the_card(folder, monkeypatch):
    """Returns the card's own `predict`, and whether it needs medkdu."""
    blocks = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    monkeypatch.chdir(folder)
    exec("\n".join(blocks), names := {})
    return names["predict"], any("medkdu" in block for block in blocks)


@pytest.mark.parametrize(
    ("keys", "needs_medkdu"),
    [
        ({}, False),
        ({"image__centre": [6, 8, 7], "image__smooth_mm": 3, "image__normalise": "none", "eval__save": "stack"}, False),
        ({"image__normalise": "equalise"}, True),
    ],
)
def test_the_card_gives_the_prediction_of_a_volume(clean_root, scan, tmp_path, monkeypatch, keys, needs_medkdu):
    run_tiny(clean_root, tmp_path / "run", **BARE | {"eval__skip": "random,prior,demographics"} | keys)
    predict, imports_medkdu = follow_the_card(medkdu.export(tmp_path / "run", tmp_path / "export"), monkeypatch)
    assert imports_medkdu == needs_medkdu
    assert ("needs medkdu's preprocessing" in (tmp_path / "export/README.md").read_text()) == needs_medkdu
    for path in (scan, clean_root / "scans/p001.nii.gz"):
        assert predict(path)["target_0"] == pytest.approx(medkdu.predict(tmp_path / "run", path)["age"][0], abs=1e-3)


@pytest.mark.parametrize("modality", ["xray", "natural"])
def test_the_card_gives_the_prediction_of_a_picture(tmp_path, monkeypatch, modality):
    layouts.write_radiographs(root := tmp_path / "data")
    keys = small(modality, root, eval__targets="age", image__resize=19, eval__folds=None)
    run_tiny(out=tmp_path / "run", **BARE | keys)
    predict, imports_medkdu = follow_the_card(medkdu.export(tmp_path / "run", tmp_path / "export"), monkeypatch)
    assert not imports_medkdu
    grey = PIL.Image.open(next(root.rglob("*.png"))).resize((41, 29))
    tinted = PIL.Image.merge("RGB", [grey, grey, grey.point(lambda value: 0.9 * value)])
    for picture, path in ((grey, tmp_path / "grey.png"), (tinted, tmp_path / "tinted.jpg")):
        picture.save(path)
        assert predict(path)["target_0"] == pytest.approx(medkdu.predict(tmp_path / "run", path)["age"][0], abs=1e-3)
