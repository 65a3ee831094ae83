"""Priors that are a hub's model or GLoRIA, against those networks run by hand."""

import layouts
import numpy as np
import pytest
import torch
from PIL import Image
from prior_stage import training_prior
from support import build_tiny, small
from tiny_training import prior_values, set_up
from torch.nn.functional import interpolate
from torchvision.transforms import v2

from medkdu import InputError
from medkdu.images.pictures import read_picture
from medkdu.networks.weights import recipe_defaults
from medkdu.priors.pretrained import paper_preprocess


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return layouts.write_npz(tmp_path_factory.mktemp("pictures"), 12, 6)


def originals(root):
    return [Image.fromarray(image) for image in np.load(root / "set.npz")["x_train"][:3]]


def hub_values(root, folder, **keys):
    """Of the pictures that `originals` gives."""
    setup = set_up(**small("natural", root, prior__kind="hub", **keys))
    return prior_values(setup, np.flatnonzero(setup.scans.cohort.samples["split"] == "train")[:3], folder)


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
    for name in ("timm/resnet18.a1_in1k", "resnet18.a1_in1k"):
        np.testing.assert_allclose(hub_values(pictures, tmp_path, prior__model=name), expected, atol=1e-3)


@torch.no_grad()
def test_a_hugging_face_model_by_name(pictures, tmp_path):
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    model = from_the_hub(lambda: AutoModel.from_pretrained(name))
    expected = model(**AutoImageProcessor.from_pretrained(name)(originals(pictures), return_tensors="pt")).pooler_output
    np.testing.assert_allclose(hub_values(pictures, tmp_path, prior__model=name), expected, atol=1e-3)

    smaller = AutoImageProcessor.from_pretrained(name, size={"height": 28, "width": 28}, do_center_crop=False)
    expected = model(**smaller(originals(pictures), return_tensors="pt")).pooler_output
    np.testing.assert_allclose(hub_values(pictures, tmp_path, prior__model=name, prior__size=28), expected, atol=0.2)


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
    np.testing.assert_allclose(training_prior(tmp_path, **options).values[:3], expected, atol=1e-4)

    with pytest.raises(InputError, match=r"may not take prior\.size"):
        build_tiny(**options, prior__size=32)
    (tmp_path / "clip/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "clip/pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        build_tiny(**options)


@torch.no_grad()
def test_a_masked_autoencoder_sees_every_patch(pictures, tmp_path):
    from transformers import ViTImageProcessor, ViTMAEConfig, ViTMAEModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = ViTMAEModel(ViTMAEConfig(image_size=24, patch_size=8, initializer_range=0.5, **sizes)).eval()
    processor = ViTImageProcessor(size={"height": 24, "width": 24})
    model.save_pretrained(tmp_path / "mae")
    processor.save_pretrained(tmp_path / "mae")
    model.config.mask_ratio = 0.0
    expected = model(**processor(originals(pictures), return_tensors="pt")).last_hidden_state[:, 0]
    options = small("natural", pictures, prior__kind="hub", prior__path=tmp_path / "mae")
    np.testing.assert_allclose(training_prior(tmp_path, **options).values[:3], expected, atol=1e-4)


@torch.no_grad()
def test_gloria_takes_either_input_and_the_cache_keeps_them_apart(tmp_path):
    network = layouts.write_gloria(tmp_path / "gloria.ckpt")
    root = layouts.write_chexpert(tmp_path / "data", patients=(4, 8))
    options = small("xray", root, prior__kind="gloria", prior__path=tmp_path / "gloria.ckpt", eval__targets="Age")
    setup, rows = set_up(**options), np.arange(3)
    glorias_own = prior_values(setup, rows, tmp_path)
    papers = prior_values(set_up(**options, prior__paper_input=True), rows, tmp_path)

    steps_of_the_paper = [v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps_of_the_paper, v2.Normalize([0.5024], [0.2898])])
    paths = [path for path, _ in setup.scans.take(rows).cohort.sources()]
    images = torch.stack([transform(Image.open(path)) for path in paths]).expand(-1, 3, -1, -1)
    ours = torch.stack([paper_preprocess(read_picture(path)) for path in paths])
    torch.testing.assert_close(ours, images, atol=1.01 / 255 / 0.2898, rtol=0)  # Pillow rounds after each axis
    expected = network(interpolate(images, 299, mode="bilinear", align_corners=True)).numpy()
    assert np.linalg.norm(papers - expected) < 0.01 * np.linalg.norm(expected)
    assert np.linalg.norm(glorias_own - expected) > 0.1 * np.linalg.norm(expected)


@torch.no_grad()
def test_a_type_that_cannot_be_an_encoder_can_be_a_prior(pictures, tmp_path):
    from transformers import BeitConfig, BeitImageProcessor, BeitModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BeitModel(BeitConfig(image_size=16, patch_size=8, **sizes)).eval()
    processor = BeitImageProcessor(size={"height": 16, "width": 16}, do_center_crop=False)
    model.save_pretrained(tmp_path / "beit")
    processor.save_pretrained(tmp_path / "beit")
    expected = model(**processor(originals(pictures), return_tensors="pt")).last_hidden_state[:, 0]
    np.testing.assert_allclose(hub_values(pictures, tmp_path, prior__path=tmp_path / "beit"), expected, atol=1e-4)
    with pytest.raises(InputError, match='model type "beit" is not one that medkdu builds'):
        recipe_defaults(str(tmp_path / "beit"))
