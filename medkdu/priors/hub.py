"""An image model of timm or Hugging Face, by name or from a folder. Only safetensors are read, and no code."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from medkdu.data.cohort import Cohort
from medkdu.errors import InputError
from medkdu.priors.pretrained import PretrainedPrior
from medkdu.recipe.schema import Config
from medkdu.seeds import seeded


class HubPrior(PretrainedPrior):
    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        name = str(config.prior.path or config.prior.model or "")
        if not name:
            raise InputError(
                "prior.kind=hub needs a model. Add prior.model=facebook/dinov2-small, or prior.path=FOLDER."
            )
        size = config.prior.size
        try:
            with seeded("hub"):  # an unused layer that the weights lack is then the same every time
                self.network, transform = (_from_timm if _is_timm(name) else _from_transformers)(name, size)
                if size:  # a network with a fixed size says so only when it is run
                    self.network.eval()(transform(Image.new("RGB", (size, size)))[None])
        except InputError:
            raise
        except Exception as error:  # the hub's client and both libraries raise many kinds
            raise InputError(
                f"{name}: the model cannot be loaded ({' '.join(str(error).split())[:300]}). Check the name. It must "
                "be an image model with safetensors weights. Without a network, give its folder as prior.path."
                + (" It may not take prior.size." if size else "")
            ) from error
        self.preprocess = lambda pixels: transform(_as_rgb(pixels))
        self.warnings.append(
            "The prior's model was trained elsewhere. If its data include the scored images, the scores are too good."
        )


def _as_rgb(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(255 * np.repeat(pixels, 3 // len(pixels), 0)).astype(np.uint8).transpose(1, 2, 0))


def _is_timm(name: str) -> bool:
    if Path(name).is_dir():
        return "architecture" in json.loads((Path(name) / "config.json").read_bytes())
    return name.startswith("timm/") or "/" not in name


def _from_timm(name: str, size: int | None) -> tuple[nn.Module, Any]:
    import timm

    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        repository = name if "/" in name else timm.get_pretrained_cfg(name, allow_unregistered=False).hf_hub_id
        hf_hub_download(repository, "model.safetensors")
        folder = Path(hf_hub_download(repository, "config.json")).parent
    if not (folder / "model.safetensors").exists():
        raise InputError(
            f"{folder}: there is no model.safetensors. Other weight files are pickles, and are not opened."
        )
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0)
    settings = timm.data.resolve_model_data_config(model)
    if size:
        settings |= {"input_size": (3, size, size), "crop_pct": 1.0, "crop_mode": "squash"}
    return model, timm.data.create_transform(**settings)


def _from_transformers(name: str, size: int | None) -> tuple[nn.Module, Any]:
    try:
        from transformers import AutoImageProcessor, AutoModel
    except ImportError as error:
        raise InputError(f"{name} needs transformers. Install it with: pip install transformers") from error

    model = AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False).float()
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def transform(image: Image.Image) -> Tensor:
        if not size:
            return processor(images=image, return_tensors="pt")["pixel_values"][0]
        resized = image.resize((size, size), Image.Resampling.BICUBIC)
        return processor(images=resized, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"][0]

    return _Pooled(model), transform


class _Pooled(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        if hasattr(self.model, "get_image_features"):  # CLIP and its kin: the space that they share with text
            found = self.model.get_image_features(pixel_values=images)
            return found if isinstance(found, Tensor) else found.pooler_output
        found = self.model(pixel_values=images)
        # A ViT's own pooler is often absent from the weights, and would then be random.
        tokens = found.last_hidden_state
        if tokens.ndim == 4:
            return found.pooler_output.flatten(1)
        has_class_token = any("cls_token" in name for name, _ in self.model.named_parameters())
        return tokens[:, 0] if has_class_token else tokens.mean(1)
