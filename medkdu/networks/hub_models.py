"""Pretrained models of timm and of transformers, by name or from a folder. Only JSON and safetensors are read."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from medkdu.errors import InputError, listing
from medkdu.networks.foreign import Foreign, build_foreign, unwrapped
from medkdu.networks.libraries import TRANSFORMERS_TYPES, describe_error, transformers_classes, transformers_options
from medkdu.networks.tensors import is_head, load_tensors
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


def is_hub_name(name: str) -> bool:
    """What looks like a mistyped path is never sent to the hub."""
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


class _Files:
    """A model's files. One that was downloaded before is used without asking the hub again."""

    def __init__(self, name: str) -> None:
        self.name = name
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
                f"{self.name}: model.weights is no file or folder here, and its {file} cannot be downloaded "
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


class HubModel(ABC):
    """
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

    def __init__(self, files: _Files) -> None:
        self.files = files

    def recipe_defaults(self) -> dict[str, Any]:
        architecture = self.encoder.removeprefix("timm/")
        is_built_in = architecture in _BUILT_IN and not self.options
        return {
            "model.encoder": architecture if is_built_in else self.encoder,
            **{f"model.options.{name}": value for name, value in self.options.items()},
            "image.shape": self.shape[0] if len(set(self.shape)) == 1 else self.shape,
            "image.mean": self.mean,
            "image.std": self.std,
        }

    def load(self, encoder: nn.Module, config: Config) -> None:
        """Load the model's own network, copy its tensors over, and see that both then give the same features."""
        self._check_preprocessing(config)
        remedy = (
            f"It is a {self.encoder}, trained at image.shape={self.shape}. Unset model.encoder, model.options, "
            "model.stem and image.shape, and its own are taken."
        )
        original = self.original(config, remedy).eval()
        load_tensors(unwrapped(encoder), unwrapped(original).state_dict(), self.files.name, remedy)
        difference = _difference(encoder, original, config.input_shape)
        if not difference <= _TOLERANCE:
            raise InputError(
                f"{self.files.name}: its tensors fit model.encoder={config.model.encoder}, but that network computes "
                f"other features from them (they differ by {difference:.0%}). {remedy}"
            )

    @abstractmethod
    def original(self, config: Config, remedy: str) -> Foreign:
        """Return the model as its own library runs it."""

    def _check_preprocessing(self, config: Config) -> None:
        name = self.files.name
        image = config.image
        if config.traits.is_volume:
            raise InputError(f"{name} is a model of 2D pictures, and these are volumes. Give other model.weights.")
        if image.bits:
            raise InputError(f"{name} has no channels for image.bits. Unset that, or model.weights.")
        channels = len(self.mean)
        pairs = ((image.mean, self.mean), (image.std, self.std))
        if config.input_shape[0] != channels or not all(np.allclose(*pair, atol=1e-4) for pair in pairs):
            raise InputError(
                f"{name} takes {channels} channel(s) with image.mean={self.mean} and image.std={self.std}, and the "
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


def open_hub_model(name: str) -> HubModel:
    files = _Files(name)
    settings = files.settings("config.json")
    with _reading(name):
        return _TimmModel(files, settings) if "architecture" in settings else _TransformersModel(files, settings)


class _TimmModel(HubModel):
    def __init__(self, files: _Files, settings: dict[str, Any]) -> None:
        super().__init__(files)
        trained_with = settings.get("pretrained_cfg", settings)  # older files have no such section
        self.encoder = f"timm/{settings['architecture']}"
        self.options = dict(settings.get("model_args") or {})
        for set_by_medkdu in ("in_chans", "num_classes"):
            self.options.pop(set_by_medkdu, None)
        if settings["architecture"] in _BUILT_IN and self.options.get("global_pool") == "avg":  # as by default
            del self.options["global_pool"]
        self.mean = [float(value) for value in trained_with["mean"]]
        self.std = [float(value) for value in trained_with["std"]]
        self.shape = [int(side) for side in trained_with["input_size"][1:]]
        classifier = trained_with.get("classifier") or []
        self.classifiers = [classifier] if isinstance(classifier, str) else list(classifier)

    def original(self, config: Config, remedy: str) -> Foreign:
        # These say which sizes it takes and how its last map is pooled, and are the user's to choose.
        free = ("img_size", "dynamic_img_size", "dynamic_img_pad", "global_pool")
        chosen = {name: value for name, value in config.model.options.items() if name in free}
        original = build_foreign(self.encoder, self.options | chosen, config.input_shape)
        load_tensors(original.network, self.files.tensors(), self.files.name, remedy, self.classifiers)
        return original


class _TransformersModel(HubModel):
    def __init__(self, files: _Files, settings: dict[str, Any]) -> None:
        super().__init__(files)
        if "auto_map" in settings:
            raise InputError(
                f"{files.name}: this model comes with code of its own, which medkdu does not run. If you trust it, "
                "build it in a function of your own, named as model.encoder=package.module:callable."
            )
        self.model_type = str(settings["model_type"])
        if self.model_type in _VISION_TOWERS:
            self.model_type = _VISION_TOWERS[self.model_type]
            settings = settings["vision_config"]
        self.encoder = f"transformers/{self.model_type}"
        config_class, _ = transformers_classes(self.model_type)
        names = [name for name in transformers_options(self.model_type) if name != "num_channels"]
        self.options = {name: settings[name] for name in names if name in settings}
        if "image_size" in names:  # or the recipe's would be taken for it
            self.options.setdefault("image_size", config_class().image_size)
        self._read_preprocessing(int(settings.get("num_channels", 3)))

    def _read_preprocessing(self, channels: int) -> None:
        processor = self.files.settings("preprocessor_config.json")
        # medkdu's pictures are already divided by 255.
        scale = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
        normalises = processor.get("do_normalize", True)
        mean = np.broadcast_to(processor["image_mean"] if normalises else 0, channels)
        std = np.broadcast_to(processor["image_std"] if normalises else 1, channels)
        self.mean = (mean / scale).round(8).tolist()
        self.std = (std / scale).round(8).tolist()
        crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
        size = crop or processor["size"]
        if isinstance(size, dict) and "height" in size:
            self.shape = [int(size["height"]), int(size["width"])]
        else:
            self.shape = [int(size["shortest_edge"] if isinstance(size, dict) else size)] * 2

    def original(self, config: Config, remedy: str) -> Foreign:
        """transformers renames tensors between its versions, so it is the one to load them."""
        kind = TRANSFORMERS_TYPES[self.model_type]
        config_class, model_class = transformers_classes(self.model_type)
        with _reading(self.files.name), _quiet_transformers():
            network, report = model_class.from_pretrained(
                None,
                config=config_class(**self.options, num_channels=len(self.mean)),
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


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """It would list the classifier's tensors as unexpected, under a progress bar."""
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
