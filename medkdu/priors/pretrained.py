"""Priors that are somebody else's network, which is run once on each scan: a hub's model, or GLoRIA."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import pad

from medkdu.console import progress
from medkdu.data.cache import READERS_VERSION, cache_folder, cache_key, if_writable, prepare, source_keys
from medkdu.data.channels import Files
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import Features
from medkdu.data.preprocessing import Modality, read_each
from medkdu.data.scans import Scans
from medkdu.errors import InputError
from medkdu.files import is_whole
from medkdu.images.pictures import resize
from medkdu.networks.encoders import build_encoder
from medkdu.networks.foreign import library_of, unwrapped
from medkdu.networks.heads import WithOwnInput
from medkdu.networks.hub import HubModel, Preprocess, open_hub_model
from medkdu.networks.state_dicts import read_torch_file
from medkdu.priors.base import Prior, Transform, require_pictures
from medkdu.recipe.data_keys import Image as ImageKeys
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Model
from medkdu.seeds import seeded
from medkdu.training.embedding import embed
from medkdu.training.hardware import choose_hardware

_IMAGES_AT_ONCE = 32
_TRAINED_ELSEWHERE = (
    "The prior's model was trained elsewhere. If its data include the scored images, the scores are too good."
)

_GLORIA_PREFIX = "gloria.img_encoder.model."
_CHEXPERT_MEAN = 0.5024
_CHEXPERT_STD = 0.2898


class PretrainedPrior(Prior):
    """The features of a network that is not trained here.

    A subclass sets `network`, and `preprocess`, which turns a file's picture (C, H, W) in 0..1 into its input. One that
    does not read the original files overrides `encode` and `input_key` instead.
    """

    network: nn.Module
    preprocess: Callable[[np.ndarray], Tensor]

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        require_pictures(config)
        self._cohorts = {cohort.section: cohort for cohort in cohorts}
        self._encoded: dict[Path, Features] = {}  # what the cache would not take

    def identity(self) -> object:
        """Return the weights' sums, which tell a changed model from the same one in a new place."""
        # In one order of memory, since placing the network changes it, and with it the rounding of a sum.
        arrays = (tensor.contiguous().numpy(force=True) for tensor in self.network.state_dict().values())
        return [float(array.sum(dtype=float)) for array in arrays]

    def fit(self, train: object, folder: Path, modality: Modality) -> Transform:
        return lambda scans: self._features(self._cohorts[scans.cohort.section], modality).rows(scans.cohort.ids)

    def is_cached(self, cohort: Cohort, modality: Modality) -> bool:
        return is_whole(self._cache_file(self._cohorts[cohort.section], modality))

    def input_key(self) -> object:
        """Return what tells one preprocessing from another."""
        sample = self.preprocess(np.linspace(0, 1, 40 * 56, dtype=np.float32).reshape(1, 40, 56))
        return sample[:, ::16, ::16].tolist()

    def _cache_file(self, cohort: Cohort, modality: Modality) -> Path:
        key = cache_key(
            self.input_key(),
            self.config.prior.kind,
            self.identity(),
            self.config.modality,
            modality.version,
            READERS_VERSION,
            cohort.ids.tolist(),
            source_keys(cohort),
        )
        return cache_folder(self.config) / "priors" / f"{key}.safetensors"

    def _features(self, cohort: Cohort, modality: Modality) -> Features:
        """Return the features of a whole cohort. Nothing is fitted, so every fold and run shares them."""
        path = self._cache_file(cohort, modality)
        if is_whole(path):
            return Features.load(path)
        if path not in self._encoded:
            self._encoded[path] = Features(cohort.ids.tolist(), self.encode(cohort, modality))
        features = self._encoded[path]
        with if_writable(cache_folder(self.config)):
            features.save(path)
            del self._encoded[path]
        return features

    @torch.no_grad()
    def encode(self, cohort: Cohort, modality: Modality) -> np.ndarray:
        """Run the network on the cohort's original files."""

        def read(source: tuple[Files, int]) -> Tensor:
            return self.preprocess(modality.load(*source, cohort.data, self.config.image).stacked())

        hardware = choose_hardware(self.config.train.model_copy(update={"precision": "fp32"}))
        hardware.place(self.network.eval())
        batch = []
        parts = []
        with progress(f"Encoding {len(cohort)} scans with the {self.config.prior.kind} model", len(cohort)) as advance:
            for count, image in enumerate(read_each(read, cohort.sources()), start=1):
                if isinstance(image, InputError):
                    raise image
                batch.append(image)
                if len(batch) == _IMAGES_AT_ONCE or count == len(cohort):
                    parts.append(self.network(torch.stack(batch).to(hardware.device)).float().cpu().numpy())
                    batch = []
                advance("")
        self.network.cpu()
        return np.concatenate(parts)


class HubPrior(PretrainedPrior):
    """The pooled features of an image model of timm or Hugging Face, by name or from a folder."""

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        _, self.network, transform = _load_hub_model(config, config.prior.size)
        self.preprocess = lambda pixels: transform(_as_rgb(pixels))
        self.warnings.append(_TRAINED_ELSEWHERE)


class FrozenPrior(PretrainedPrior):
    """The features of one of timm's models. It takes the prepared pictures, so a saved model can hold it too.

    Attributes:
        architecture, image: Its network and its input, as a recipe would describe them.
    """

    is_a_network = True

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        size = config.prior.size or max(config.image.shape)
        model, loaded, _ = _load_hub_model(config, size)
        described = model.description
        if library_of(described.encoder) != "timm" or config.image.bits:
            raise InputError("prior.kind=frozen takes timm's models, and no image.bits. Set prior.kind=hub.")
        options = {name: value for name, value in described.options.items() if name != "img_size"}
        self.architecture = Model(encoder=described.encoder, options=options)
        self.image = ImageKeys(shape=(size, size), mean=tuple(described.mean), std=tuple(described.std))
        with seeded("hub"):
            encoder = build_encoder(self.architecture, (len(described.mean), size, size))
        unwrapped(encoder).load_state_dict(loaded.state_dict())
        self.network = WithOwnInput(encoder, config.image, self.image)
        self.warnings.append(_TRAINED_ELSEWHERE)

    def input_key(self) -> object:
        return [self.config.image.model_dump(), self.image.model_dump()]

    def encode(self, cohort: Cohort, modality: Modality) -> np.ndarray:
        scans = prepare(cohort, modality, self.config)
        features = embed(
            self.network, scans, self.config.train, f"Encoding {len(cohort)} scans with the prior", is_a_prior=True
        )
        self.network.cpu()
        return features

    def as_network(self, train: Scans, folder: Path) -> tuple[nn.Module, dict[str, Any]]:
        encoder = self.architecture.model_dump(include={"encoder", "options"})
        return self.network, {"encoder": encoder, "image": self.image.model_dump(include={"shape", "mean", "std"})}

    @staticmethod
    def empty_network(config: Config, settings: dict[str, Any]) -> nn.Module:
        architecture, image = Model(**settings["encoder"]), ImageKeys(**settings["image"])
        if library_of(architecture.encoder) != "timm":  # any other name could import code
            raise TypeError(f"{architecture.encoder} is none of timm's models")
        return WithOwnInput(build_encoder(architecture, (len(image.mean), *image.shape)), config.image, image)


def _load_hub_model(config: Config, size: int | None) -> tuple[HubModel, nn.Module, Preprocess]:
    """Return the model that the recipe's prior names, with its network and its own preprocessing."""
    prior = config.prior
    name = str(prior.path or prior.model or "")
    if not name:
        raise InputError(
            f"prior.kind={prior.kind} needs a model. Add prior.model=timm/resnet18.a1_in1k, or prior.path=FOLDER."
        )
    try:
        model = open_hub_model(name, "prior.path" if prior.path else "prior.model")
        with seeded("hub"):  # an unused layer that the weights lack is then the same every time
            network, transform = model.feature_extractor(size)
            if size:  # a network with a fixed size says so only when it is run
                network.eval()(transform(Image.new("RGB", (size, size)))[None])
    except InputError:
        raise
    except Exception as error:  # the hub's client and both libraries raise many kinds
        raise InputError(
            f"{name}: the model cannot be loaded ({' '.join(str(error).split())[:300]}). Check the name. It must "
            "be an image model with safetensors weights. Without a network, give its folder as prior.path."
            + (" It may not take prior.size." if size else "")
        ) from error
    return model, network, transform


def _as_rgb(pixels: np.ndarray) -> Image.Image:
    colours = np.repeat(pixels, 3 // len(pixels), 0)
    return Image.fromarray(np.rint(255 * colours).astype(np.uint8).transpose(1, 2, 0))


class GloriaPrior(PretrainedPrior):
    """GLoRIA's image encoder (Huang et al., 2021), from its official checkpoint and without its package."""

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        if config.prior.path is None:
            raise InputError(
                "prior.kind=gloria needs GLoRIA's checkpoint. Add prior.path=FILE, or choose another prior.kind."
            )
        self.network = nn.Sequential(
            nn.Upsample((299, 299), mode="bilinear", align_corners=True), _gloria_backbone(config.prior.path)
        )
        self.preprocess = paper_preprocess if config.prior.paper_input else gloria_preprocess
        self.warnings.append(
            "GLoRIA was trained on CheXpert's training images with their reports, which name the findings. So this is "
            "weak supervision, and a score on any of those images is too good."
        )


def _gloria_backbone(path: Path) -> nn.Module:
    from torchvision.models import resnet18, resnet50

    weights = {}
    for name, tensor in read_torch_file(path).tensors.items():
        if name.startswith(_GLORIA_PREFIX) and not name.startswith(f"{_GLORIA_PREFIX}fc."):
            weights[name.removeprefix(_GLORIA_PREFIX)] = tensor
    network = resnet50() if "layer1.0.conv3.weight" in weights else resnet18()
    network.fc = nn.Identity()
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{path}: there is no ResNet18 or ResNet50 under {_GLORIA_PREFIX}. Give GLoRIA's checkpoint."
        ) from error
    return network


def paper_preprocess(pixels: np.ndarray) -> Tensor:
    """Return the input that the paper's code gives GLoRIA: squeezed to 224 × 224, and standardised."""
    image = torch.from_numpy(resize(pixels, (224, 224), crop=False)) / 255
    return ((image - _CHEXPERT_MEAN) / _CHEXPERT_STD).expand(3, -1, -1)


def gloria_preprocess(pixels: np.ndarray) -> Tensor:
    """Return the input that GLoRIA was trained on.

    The long side is scaled to 256 by area averaging, and zeros make it a square. Its middle 224 are scaled to -1..1.
    """
    image = torch.from_numpy(pixels)
    longest = max(pixels.shape[1:])
    height, width = (max(1, side * 256 // longest) for side in pixels.shape[1:])
    image = _areas(image.shape[1], height) @ image @ _areas(image.shape[2], width).T
    left = (256 - width) // 2
    top = (256 - height) // 2
    image = pad(image, (left, 256 - width - left, top, 256 - height - top))
    return (2 * image[:, 16:240, 16:240] - 1).expand(3, -1, -1)


def _areas(side: int, size: int) -> Tensor:
    """Return (size, side): how much of each new pixel each old one covers."""
    edges = torch.arange(size + 1.0)[:, None] * side / size
    old = torch.arange(side)
    return (edges[1:].minimum(old + 1) - edges[:-1].maximum(old)).clamp_min(0) * size / side
