"""Pretrained models of timm and of transformers, by name or from a folder. Only JSON and safetensors are read.

A model has two uses. As `model.weights` it is loaded into the recipe's encoder, so medkdu must be able to build it
again, and every tensor is checked. As a prior it is only run, by its own library and with its own preprocessing.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from medkdu.errors import InputError, listing
from medkdu.networks.foreign import (
    TRANSFORMERS_TYPES,
    Foreign,
    build_foreign,
    describe_error,
    import_transformers,
    transformers_classes,
    transformers_options,
    unwrapped,
)
from medkdu.networks.state_dicts import StateDict, Taken, is_head, load_tensors
from medkdu.recipe.schema import Config

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".p", ".pkl", ".json")
# timm's networks that equal medkdu's own, which offer more: read-outs, Grad-CAM and the CPU patches.
_BUILT_IN = ("resnet18", "resnet50", "densenet121")
_VISION_TOWERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
_BESIDE_THE_VISION_MODEL = re.compile(
    r"(\w+\.)?(text_model|text_projection|visual_projection|logit_scale|logit_bias|pooler|cls_classifier"
    r"|distillation_classifier)(\.|$)"
)
_TOLERANCE = 1e-3

# Turns an RGB picture into a network's input (3, H, W).
Preprocess = Callable[[Image.Image], Tensor]


def is_hub_name(name: str) -> bool:
    """Say whether `name` may be a model's. What looks like a mistyped path is never sent to the hub."""
    if name.lower().endswith(_FILE_SUFFIXES) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        return False
    owner, slash, _ = name.partition("/")
    return not Path(owner).is_dir() if slash else _timm_repository(name) is not None


def _timm_repository(name: str) -> str | None:
    """Return where timm keeps a model that is named without an owner, or without its weights' tag."""
    import timm

    with suppress(RuntimeError):  # an unknown tag
        settings = timm.get_pretrained_cfg(name)
        return settings.hf_hub_id if settings else None
    return None


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # somebody else's files may hold anything
        raise InputError(
            f"{source}: it cannot be read as an image model ({describe_error(error)}). Download it again."
        ) from error


class _Files:
    """A model's files. One that was downloaded before is used without asking the hub again."""

    def __init__(self, name: str, key: str) -> None:
        self.name = name
        self.key = key
        self.folder = Path(name) if Path(name).is_dir() else None
        self.repository = name
        if not self.folder and ("/" not in name or (name.startswith("timm/") and "." not in name)):
            self.repository = _timm_repository(name.removeprefix("timm/")) or name

    def path(self, file: str) -> Path:
        if self.folder and not (self.folder / file).is_file():
            raise InputError(
                f"{self.folder}: there is no {file}. A model's folder holds config.json and model.safetensors, and for "
                "transformers preprocessor_config.json. Give a weights file by its own path."
            )
        return self.folder / file if self.folder else self._download(file)

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.repository, file)
            return Path(cached if isinstance(cached, str) else hf_hub_download(self.repository, file))
        except Exception as error:  # the hub's client raises many kinds
            raise InputError(
                f"{self.name}: {self.key} is no file or folder here, and its {file} cannot be downloaded "
                f"({describe_error(error)}). Check the name. Without a network, give the model's folder."
            ) from error

    def settings(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        with _reading(path):
            return dict(json.loads(path.read_bytes()))

    def tensors(self) -> dict[str, Tensor]:
        path = self.path("model.safetensors")
        with _reading(path):
            return load_file(path)


@dataclass(frozen=True)
class _Description:
    """A model in the terms of a recipe.

    Attributes:
        encoder, options: The `model.encoder` and `model.options` of its own network.
        mean, std: What its pictures, in 0..1, are normalised with. One value for each channel.
        shape: The sides of the pictures that it was trained on.
    """

    encoder: str
    options: dict[str, Any]
    mean: list[float]
    std: list[float]
    shape: list[int]


class HubModel(ABC):
    """A model's files, with the `settings` of its config.json. There is a subclass for each library."""

    def __init__(self, files: _Files, settings: dict[str, Any]) -> None:
        self.files = files
        self.settings = settings

    @abstractmethod
    def feature_extractor(self, size: int | None) -> tuple[nn.Module, Preprocess]:
        """Return the network as its library runs it, and its preprocessing. `size` squeezes pictures to a square."""

    @abstractmethod
    def _describe(self) -> _Description:
        """Read the settings, and refuse a model that a recipe cannot describe."""

    @abstractmethod
    def _original(self, config: Config, remedy: str) -> Foreign:
        """Return the model's own network, with all of its tensors loaded."""

    @cached_property
    def description(self) -> _Description:
        with _reading(self.files.name):
            return self._describe()

    def recipe_defaults(self) -> dict[str, Any]:
        """Return the dotted recipe keys that the model states."""
        model = self.description
        architecture = model.encoder.removeprefix("timm/")
        is_built_in = architecture in _BUILT_IN and not model.options
        return {
            "model.encoder": architecture if is_built_in else model.encoder,
            **{f"model.options.{name}": value for name, value in model.options.items()},
            "image.shape": model.shape[0] if len(set(model.shape)) == 1 else model.shape,
            "image.mean": model.mean,
            "image.std": model.std,
        }

    def load(self, encoder: nn.Module, config: Config) -> Taken:
        """Load the model's own network, copy its tensors over, and see that both then give the same features."""
        self._check_preprocessing(config)
        model = self.description
        remedy = (
            f"It is a {model.encoder}, trained at image.shape={model.shape}. Unset model.encoder, model.options, "
            "model.stem and image.shape, and its own are taken."
        )
        original = self._original(config, remedy).eval()
        taken = load_tensors(unwrapped(encoder), StateDict(unwrapped(original).state_dict()), self.files.name, remedy)
        difference = _difference(encoder, original, config.input_shape)
        if not difference <= _TOLERANCE:
            raise InputError(
                f"{self.files.name}: its tensors fit model.encoder={config.model.encoder}, but that network computes "
                f"other features from them (they differ by {difference:.0%}). {remedy}"
            )
        return taken

    def _check_preprocessing(self, config: Config) -> None:
        name = self.files.name
        model = self.description
        image = config.image
        if config.traits.is_volume:
            raise InputError(f"{name} is a model of 2D pictures, and these are volumes. Give other model.weights.")
        if image.bits:
            raise InputError(f"{name} has no channels for image.bits. Unset that, or model.weights.")
        channels = len(model.mean)
        pairs = ((image.mean, model.mean), (image.std, model.std))
        if config.input_shape[0] != channels or not all(np.allclose(*pair, atol=1e-4) for pair in pairs):
            raise InputError(
                f"{name} takes {channels} channel(s) with image.mean={model.mean} and image.std={model.std}, and the "
                f"recipe gives {config.input_shape[0]} with {list(image.mean)} and {list(image.std)}. Set the model's "
                "values, or leave both keys out of the recipe."
            )


@torch.no_grad()
def _difference(encoder: nn.Module, original: nn.Module, shape: tuple[int, ...]) -> float:
    """Return the relative error of the encoder's features, on noise."""
    images = torch.randn(2, *shape)
    was_training = encoder.training
    features = encoder.eval()(images)
    encoder.train(was_training)
    expected = original(images)
    if features.shape != expected.shape:
        return 1.0
    return float((features - expected).norm() / expected.norm().clamp_min(1e-12))


def open_hub_model(name: str, key: str = "model.weights") -> HubModel:
    """Return the model of this name or folder. `key` is the recipe key that gave it."""
    files = _Files(name, key)
    settings = files.settings("config.json")
    return _TimmModel(files, settings) if "architecture" in settings else _TransformersModel(files, settings)


class _TimmModel(HubModel):
    @property
    def _trained_with(self) -> dict[str, Any]:
        return self.settings.get("pretrained_cfg", self.settings)  # timm's older files have no such section

    def feature_extractor(self, size: int | None) -> tuple[nn.Module, Preprocess]:
        import timm

        # Without this file timm would open a pickle. It comes first, since its download may bring a newer revision.
        self.files.path("model.safetensors")
        folder = self.files.path("config.json").parent
        # Given another size than its own, timm resamples a transformer's position embedding.
        resized = {"img_size": size} if size and self._trained_with.get("fixed_input_size") else {}
        network = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **resized)
        preprocessing = timm.data.resolve_model_data_config(network)
        if size:
            preprocessing |= {"input_size": (3, size, size), "crop_pct": 1.0, "crop_mode": "squash"}
        return network, timm.data.create_transform(**preprocessing)

    def _describe(self) -> _Description:
        architecture = self.settings["architecture"]
        options = dict(self.settings.get("model_args") or {})
        for set_by_medkdu in ("in_chans", "num_classes"):
            options.pop(set_by_medkdu, None)
        if architecture in _BUILT_IN and options.get("global_pool") == "avg":  # as by default
            del options["global_pool"]
        mean = [float(value) for value in self._trained_with["mean"]]
        std = [float(value) for value in self._trained_with["std"]]
        shape = [int(side) for side in self._trained_with["input_size"][1:]]
        return _Description(f"timm/{architecture}", options, mean, std, shape)

    def _original(self, config: Config, remedy: str) -> Foreign:
        # These say which sizes it takes and how its last map is pooled, and are the user's to choose.
        free = ("img_size", "dynamic_img_size", "dynamic_img_pad", "global_pool")
        chosen = {name: value for name, value in config.model.options.items() if name in free}
        original = build_foreign(self.description.encoder, self.description.options | chosen, config.input_shape)
        classifier = self._trained_with.get("classifier") or []
        heads = classifier if isinstance(classifier, list) else [classifier]
        load_tensors(original.network, StateDict(self.files.tensors()), self.files.name, remedy, heads)
        return original


class _TransformersModel(HubModel):
    def feature_extractor(self, size: int | None) -> tuple[nn.Module, Preprocess]:
        """Nothing has to be built again, so this takes any image model that transformers has the code of."""
        transformers = import_transformers(self.files.name)
        source = self.files.repository
        model = transformers.AutoModel.from_pretrained(source, use_safetensors=True, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        as_it_is = {"do_resize": False, "do_center_crop": False} if size else {}

        def preprocess(image: Image.Image) -> Tensor:
            if size:
                image = image.resize((size, size), Image.Resampling.BICUBIC)
            return processor(images=image, return_tensors="pt", **as_it_is)["pixel_values"][0]

        return _Pooled(model.float()), preprocess

    def _describe(self) -> _Description:
        settings = self.settings
        if "auto_map" in settings:
            raise InputError(
                f"{self.files.name}: this model comes with code of its own, which medkdu does not run. If you trust "
                "it, build it in a function of your own, named as model.encoder=package.module:callable."
            )
        model_type = str(settings["model_type"])
        if model_type in _VISION_TOWERS:
            model_type = _VISION_TOWERS[model_type]
            settings = settings["vision_config"]
        config_class, _ = transformers_classes(model_type)
        names = [name for name in transformers_options(model_type) if name != "num_channels"]
        options = {name: settings[name] for name in names if name in settings}
        if "image_size" in names:  # or the recipe's would be taken for it
            options.setdefault("image_size", config_class().image_size)
        processor = self.files.settings("preprocessor_config.json")
        mean, std = _normalisation(processor, int(settings.get("num_channels", 3)))
        return _Description(f"transformers/{model_type}", options, mean, std, _input_sides(processor))

    def _original(self, config: Config, remedy: str) -> Foreign:
        model = self.description
        model_type = model.encoder.removeprefix("transformers/")
        kind = TRANSFORMERS_TYPES[model_type]
        config_class, model_class = transformers_classes(model_type)
        # transformers renames tensors between its versions, so it is the one to load them.
        with _reading(self.files.name), _quiet_transformers():
            network, report = model_class.from_pretrained(
                None,
                config=config_class(**model.options, num_channels=len(model.mean)),
                state_dict=self.files.tensors(),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **kind.arguments,
            )
        unexpected = [name for name in report["unexpected_keys"] if not _BESIDE_THE_VISION_MODEL.match(name)]
        faults = [*report["missing_keys"], *report["mismatched_keys"], *(x for x in unexpected if not is_head(x))]
        if faults:
            names = listing(sorted(map(str, faults)), 3)
            raise InputError(f"{self.files.name}: its tensors do not fit its config.json: {names}. Download it again.")
        return Foreign(network.float(), config.input_shape, kind.output)


class _Pooled(nn.Module):
    """Gives one row of features for each image, from any image model of transformers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # A masked autoencoder hides patches at random, and shuffles the others, also in evaluation mode.
        self.is_masked = hasattr(model.config, "mask_ratio")
        if self.is_masked:
            model.config.mask_ratio = 0.0

    def forward(self, images: Tensor) -> Tensor:
        if hasattr(self.model, "get_image_features"):  # CLIP and its kin: the space that they share with text
            found = self.model.get_image_features(pixel_values=images)
            return found if isinstance(found, Tensor) else found.pooler_output
        in_order = {}
        if self.is_masked:
            patches = images.shape[2:].numel() // self.model.config.patch_size**2
            in_order["noise"] = torch.arange(patches, device=images.device).expand(len(images), -1)
        found = self.model(pixel_values=images, **in_order)
        # A ViT's own pooler is often absent from the weights, and would then be random.
        tokens = found.last_hidden_state
        if tokens.ndim == 4:
            return found.pooler_output.flatten(1)
        has_class_token = any("cls_token" in name for name, _ in self.model.named_parameters())
        return tokens[:, 0] if has_class_token else tokens.mean(1)


def _normalisation(processor: dict[str, Any], channels: int) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation that a processor's settings mean for pictures in 0..1."""
    scale = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    normalises = processor.get("do_normalize", True)
    mean = np.broadcast_to(processor["image_mean"] if normalises else 0, channels)
    std = np.broadcast_to(processor["image_std"] if normalises else 1, channels)
    return (mean / scale).round(8).tolist(), (std / scale).round(8).tolist()


def _input_sides(processor: dict[str, Any]) -> list[int]:
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor["size"]
    if isinstance(size, dict) and "height" in size:
        return [int(size["height"]), int(size["width"])]
    return [int(size["shortest_edge"] if isinstance(size, dict) else size)] * 2


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Keep transformers from listing the classifier's tensors as unexpected, under a progress bar."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
