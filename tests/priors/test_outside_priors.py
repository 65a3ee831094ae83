"""Priors from other models and runs, and what can be done to any prior."""

import layouts
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import build_tiny, editing, run_tiny, small, stored_fit, write_cohort
from torch.nn.functional import interpolate
from torchvision.transforms import v2

from medkdu import InputError
from medkdu.data.feature_matrix import Features
from medkdu.images.pictures import read_picture
from medkdu.priors.gloria import paper_preprocess


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return layouts.write_npz(tmp_path_factory.mktemp("pictures"), 12, 6)


def prior_of(folder, **options):
    plan = build_tiny(**options)
    return plan, stored_fit(plan, folder, 0, "prior").training_prior()


def originals(root):
    return [Image.fromarray(image) for image in np.load(root / "set.npz")["x_train"]]


def from_the_hub(load):
    try:
        return load()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded here: {error}")


@torch.no_grad()
def test_a_timm_model_by_name(pictures, tmp_path):
    import timm

    model = from_the_hub(lambda: timm.create_model("hf-hub:timm/resnet18.a1_in1k", True, num_classes=0)).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(image) for image in originals(pictures)]))
    for at, name in enumerate(["timm/resnet18.a1_in1k", "resnet18.a1_in1k"]):
        found = prior_of(tmp_path / str(at), **small("natural", pictures, prior__kind="hub", prior__model=name))[1]
        np.testing.assert_allclose(found.values, expected, atol=1e-3)


@torch.no_grad()
def test_a_hugging_face_model_by_name(pictures, tmp_path):
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    model = from_the_hub(lambda: AutoModel.from_pretrained(name))
    expected = model(**AutoImageProcessor.from_pretrained(name)(originals(pictures), return_tensors="pt")).pooler_output
    options = small("natural", pictures, prior__kind="hub", prior__model=name)
    np.testing.assert_allclose(prior_of(tmp_path / "a", **options)[1].values, expected, atol=1e-3)

    smaller = AutoImageProcessor.from_pretrained(name, size={"height": 28, "width": 28}, do_center_crop=False)
    expected = model(**smaller(originals(pictures), return_tensors="pt")).pooler_output
    np.testing.assert_allclose(prior_of(tmp_path / "b", **options, prior__size=28)[1].values, expected, atol=0.2)


@torch.no_grad()
def test_clip_from_a_folder_gives_its_image_embedding(pictures, tmp_path):
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = CLIPModel(
        CLIPConfig(text_config=tower, vision_config=tower | {"image_size": 24, "patch_size": 8}, projection_dim=6)
    ).eval()
    processor = CLIPImageProcessor(size={"shortest_edge": 24}, crop_size=24)
    model.save_pretrained(tmp_path / "clip")
    processor.save_pretrained(tmp_path / "clip")
    expected = model.visual_projection(
        model.vision_model(**processor(originals(pictures), return_tensors="pt")).pooler_output
    )
    options = small("natural", pictures, prior__kind="hub", prior__path=tmp_path / "clip")
    np.testing.assert_allclose(prior_of(tmp_path, **options)[1].values, expected, atol=1e-4)

    with pytest.raises(InputError, match=r"may not take prior\.size"):
        build_tiny(**options, prior__size=32)
    (tmp_path / "clip/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "clip/pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        build_tiny(**options)


@pytest.mark.parametrize(("side", "width"), [(32, 256 * 16), (40, 512 * 16)])
def test_the_dcgan_gives_its_last_feature_map(pictures, tmp_path, side, width):
    found = prior_of(tmp_path, **small("natural", pictures, prior__kind="dcgan", image__shape=side, prior__epochs=6))[1]
    log = pd.read_csv(tmp_path / "fits/train/dcgan/metrics.csv")
    assert found.values.shape == (12, width)
    assert log["discriminator"].iloc[-1] < log["discriminator"].iloc[0]


@torch.no_grad()
def test_gloria_takes_either_input_and_the_cache_keeps_them_apart(tmp_path):
    network = layouts.write_gloria(tmp_path / "gloria.ckpt")
    root = layouts.write_chexpert(tmp_path / "data", patients=(4, 8))
    options = small("xray", root, prior__kind="gloria", prior__path=tmp_path / "gloria.ckpt", eval__targets="Age")
    plan, glorias_own = prior_of(tmp_path / "own", **options)
    papers = prior_of(tmp_path / "paper", **options, prior__paper_input=True)[1]

    steps_of_the_paper = [v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps_of_the_paper, v2.Normalize([0.5024], [0.2898])])
    paths = [path for path, _ in plan.fits[0].train.cohort.sources()]
    images = torch.stack([transform(Image.open(path)) for path in paths]).expand(-1, 3, -1, -1)
    ours = torch.stack([paper_preprocess(read_picture(path)) for path in paths])
    torch.testing.assert_close(ours, images, atol=1.01 / 255 / 0.2898, rtol=0)  # Pillow rounds after each axis
    expected = network(interpolate(images, 299, mode="bilinear", align_corners=True)).numpy()
    assert np.linalg.norm(papers.values - expected) < 0.01 * np.linalg.norm(expected)
    assert np.linalg.norm(glorias_own.values - expected) > 0.1 * np.linalg.norm(expected)


def test_the_authors_files_are_taken_only_in_the_right_order(pictures, tmp_path):
    values, labels = np.random.default_rng(0).normal(size=(12, 3)), np.array(layouts.labels_of(12))
    options = small("natural", pictures, prior__kind="file", prior__path=tmp_path / "f.npz")
    for arrays, message in (((values, np.sort(labels)), "order differs"), ((values[1:], labels[1:]), "11 rows")):
        np.savez(tmp_path / "f.npz", prior=arrays[0], labels=arrays[1])
        with pytest.raises(InputError, match=message):
            build_tiny(**options)
    np.savez(tmp_path / "f.npz", prior=values, labels=labels)
    results = run_tiny(out=tmp_path / "run", **options)
    np.testing.assert_array_equal(Features.load(tmp_path / "run/fits/train/prior-train.safetensors").values, values)
    assert "prior" not in {x["model"] for x in results["scores"]}


def test_a_label_spread_over_columns_is_refused(tmp_path):
    ids = build_tiny(**small("natural", layouts.write_npz(tmp_path / "data"))).data.cohort.ids
    by_class = np.random.default_rng(0).normal(size=(3, 5))[layouts.labels_of(72)]
    np.savez(tmp_path / "f.npz", ids=ids, features=np.column_stack([np.arange(72) % 7, by_class]))
    with pytest.raises(InputError, match='gives away the target "label"'):
        build_tiny(**small("natural", tmp_path / "data", prior__kind="file", prior__path=tmp_path / "f.npz"))


def test_another_run_gives_each_fold_the_encoder_that_did_not_see_it(clean_root, finished, tmp_path):
    options = {"root": clean_root, "prior__kind": "run", "prior__path": finished}
    plan = build_tiny(**options)
    for number, fit in enumerate(plan.fits):
        theirs = Features.load(finished / "fits" / fit.name / "embedding.safetensors")
        np.testing.assert_array_equal(stored_fit(plan, tmp_path, number, "prior").scored_prior().values, theirs.values)
    with pytest.raises(InputError, match="held-out subject"):
        build_tiny(eval__protocol="subjects", **options)


def test_a_supervised_runs_embedding_holds_its_target(clean_root, tmp_path):
    run_tiny(clean_root, tmp_path, method="supervised", prior__kind="none", eval__targets="age")
    with pytest.raises(InputError, match='model gives away the target "age"'):
        build_tiny(clean_root, prior__kind="run", prior__path=tmp_path)


def test_the_site_and_a_column_are_regressed_out_and_the_rest_whitened(root, tmp_path):
    with editing(root) as table:
        table["site"] = table["site"].map({"alpha": 1, "beta": 2, "gamma": 4})
    plan = build_tiny(root, prior__kind="pca", prior__remove="site,volume", prior__whiten=True)
    values = stored_fit(plan, tmp_path, -1, "prior").training_prior().values
    np.testing.assert_allclose(np.cov(values.T, bias=True), np.eye(4), atol=1e-4)
    np.testing.assert_allclose(pd.DataFrame(values).groupby(table["site"]).mean(), 0, atol=1e-4)
    np.testing.assert_allclose(table["volume"].astype(float) @ values / 1400, 0, atol=1e-3)
    with pytest.raises(InputError, match=r'prior\.remove.*gives away the target "age"'):
        build_tiny(root, prior__remove="age")


def test_bits_can_be_hidden_from_a_prior_or_regressed_out(tmp_path):
    root = layouts.write_npz(tmp_path / "data")

    def leak(name, **options):
        plan, found = prior_of(tmp_path / name, **small("natural", root, image__bits=2, **options))
        return np.abs(np.corrcoef(found.values.T, plan.fits[0].train.bits(range(48)).T)[:4, 4:]).max(), found.values

    assert leak("seen")[0] > 0.7
    assert leak("removed", prior__remove="bits")[0] < 1e-4
    np.testing.assert_array_equal(
        leak("hidden", prior__sees_bits=False)[1], prior_of(tmp_path / "none", **small("natural", root))[1].values
    )


def test_a_run_remembers_the_columns_and_sites_that_it_saw(clean_root, tmp_path):
    healthy = write_cohort(tmp_path / "healthy", {"beta": (14, 0)}, prefix="h", seed=1)
    options = {
        "prior__kind": "columns",
        "prior__columns": "age",
        "eval__targets": "sex",
        "eval__allow_shared_sites": True,
    }
    plan = build_tiny(clean_root, pretrain_data__root=healthy, **options)
    stored_fit(plan, tmp_path / "run").embedding()
    options = {"prior__kind": "run", "prior__path": tmp_path / "run"}
    with pytest.raises(InputError, match="has seen scans from beta"):
        build_tiny(clean_root, **options)
    with pytest.raises(InputError, match='gives away the target "age"'):
        build_tiny(clean_root, eval__allow_shared_sites=True, **options)
    other = build_tiny(
        write_cohort(tmp_path / "b", seed=2), eval__allow_shared_sites=True, eval__targets="sex", **options
    )
    assert other.shared_sites == ["beta"]
    assert any("by id alone" in warning for warning in other.warnings)
