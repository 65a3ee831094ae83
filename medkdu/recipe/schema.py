"""`Config`, a whole validated recipe: what its modality sets, what must hold between its sections, and its identity."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from medkdu import limits
from medkdu.files import FORMAT
from medkdu.plugins import is_own, name_of
from medkdu.recipe.cluster_keys import Cluster
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.eval_keys import Eval
from medkdu.recipe.fields import Section, as_list, guess_types
from medkdu.recipe.training_keys import Loss, Model, Prior, Train

Format = Annotated[int, Field(ge=1, le=FORMAT)]
_SELECTABLE = r"method|seed|augment|(model|loss|prior|train)\..+|eval\.(probe.*|standardise)"


@dataclass(frozen=True)
class Traits:
    """The plain facts about a modality. The code that reads its images is in `medkdu.images`.

    Attributes:
        axes: 3 for a volume, 2 for a picture, and 0 for a table without images.
        colours: The channels of an image, unless the recipe names its own.
        defaults: What a recipe starts from, where that is not a key's own default.
        own_keys: The keys that only some modalities read. In any other, a value would be ignored without a word.
        benchmark: The images are of no patients. They are scored by accuracy, on splits that are taken as published.
        multi_site: `eval.protocol=auto` always leaves sites out.
        findings: A column of 1, 0 and -1 is a finding, where -1 means uncertain.
        squeezed: A picture is squeezed to the recipe's shape, and not cut to it.
    """

    axes: int
    colours: int
    defaults: dict[str, Any]
    own_keys: tuple[str, ...]
    benchmark: bool = False
    multi_site: bool = False
    findings: bool = False
    squeezed: bool = False

    @property
    def has_images(self) -> bool:
        return self.axes > 0

    @property
    def is_volume(self) -> bool:
        return self.axes == 3

    @property
    def cached_dtype(self) -> str:
        return "float32" if self.is_volume else "uint8"


_PICTURE_KEYS = ("image.resize", "image.mean", "image.std", "image.bits", "data.layout")

TRAITS = {
    "mri": Traits(
        axes=3,
        colours=1,
        defaults={"augment": ["Cutout"]},
        own_keys=(
            "image.channels",
            "image.spacing",
            "image.centre",
            "image.normalise",
            "image.flatten_mm",
            "image.brain_mask",
            "image.n4",
            "image.registration",
            "image.tissues",
            "image.modulate",
            "image.smooth_mm",
            "eval.mirror_raw",
            "eval.standardise_raw",
            "eval.regions",
            "eval.atlas",
            "data.site_from_dicom",
            "data.pattern",
            "data.stack",
            "data.volumes",
            "data.orientation",
            "data.voxel_mm",
        ),
        multi_site=True,
    ),
    "xray": Traits(
        axes=2,
        colours=1,
        defaults={
            "image": {"shape": 224, "mean": 0.5024, "std": 0.2898},
            "model": {"encoder": "resnet18"},
            "augment": ["RandomResizedCrop", "RandomHorizontalFlip", "RandomRotation"],
        },
        own_keys=(*_PICTURE_KEYS, "data.views"),
        findings=True,
        squeezed=True,
    ),
    "natural": Traits(
        axes=2,
        colours=3,
        defaults={
            "image": {"shape": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
            "model": {"encoder": "resnet18"},
            "augment": ["all"],
        },
        own_keys=(*_PICTURE_KEYS, "data.download", "data.classes"),
        benchmark=True,
    ),
    "table": Traits(
        axes=0,
        colours=0,
        defaults={"prior": {"kind": "none"}, "train": {"epochs": 0}, "eval": {"features": "*"}},
        own_keys=(),
    ),
}


class Config(Section):
    format: Format = FORMAT
    """The version of the recipe format."""
    modality: Literal["mri", "xray", "natural", "table"] = "mri"
    """The kind of image, or `table` for [no images](experiments.md#measurements-from-a-table)."""
    method: str = "kdu"
    """Kernel Decoupled Uniformity, one of the [baselines](training.md#methods), or [your
    own](extending.md#a-method)."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides initial weights, order, augmentation and draws of labels."""
    cache: Path | None = None
    """Where prepared images go. Otherwise `$MEDKDU_CACHE`, then the user's cache folder."""
    data: Data = Data()
    """The cohort that is scored. See [Your data](data.md)."""
    pretrain_data: Data = Data()
    """A separate cohort to pretrain on. It has the keys of `data`."""
    image: Image = Image()
    """How a scan is prepared for the encoder."""
    augment: tuple[dict[str, dict[str, Any]], ...] = ()
    """Transforms with their arguments, applied in order. See [Augmentation](training.md#augmentation)."""
    model: Model = Model()
    """The encoder, and its projection head."""
    loss: Loss = Loss()
    """The loss and its kernel. See [Training](training.md#the-kernels-strength)."""
    prior: Prior = Prior()
    """What tells the kernel which scans are alike. See [Priors](training.md#priors)."""
    train: Train = Train()
    """The optimiser, the batches and the hardware."""
    eval: Eval = Eval()
    """What is predicted, and how it is scored. See [How scores are made](method.md#scores)."""
    cluster: Cluster = Cluster()
    """What [`medkdu submit`](hardware.md#slurm) asks Slurm for."""
    select: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(guess_types)] = Field(default_factory=dict)
    """[Candidates](experiments.md#let-each-fold-choose), of which one is chosen inside each fold."""

    @property
    def traits(self) -> Traits:
        return TRAITS[self.modality]

    @property
    def colours(self) -> int:
        """The channels of an image as it is cached and augmented. They come first in the encoder's input."""
        return len(self.image.prepared_channels) or self.traits.colours

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What the encoder takes, channels first. A grey picture is repeated for each value of image.mean or std."""
        channels = max(self.colours, len(self.image.mean), len(self.image.std))
        return (channels + self.image.bits, *self.image.shape)

    @model_validator(mode="before")
    @classmethod
    def _start_from_the_modality(cls, content: dict[str, Any]) -> dict[str, Any]:
        traits = TRAITS.get(str(content.get("modality", "mri")).strip().lower())
        if traits is None:
            return content
        content = dict(content)
        for key, default in traits.defaults.items():
            given = content.get(key, default)
            are_sections = isinstance(default, dict) and isinstance(given, dict)
            content[key] = default | given if are_sections else given
        if traits.has_images and isinstance(content.get("image"), dict) and "shape" in content["image"]:
            sides = list(as_list(content["image"]["shape"]))
            if len(sides) not in (1, traits.axes):
                count = "three" if traits.is_volume else "two"
                raise ValueError(f"image.shape: give one number or {count}, not {sides}.")
            content["image"] = content["image"] | {"shape": sides * (traits.axes // len(sides))}
        return content

    @field_validator("method", mode="before")
    @classmethod
    def _any_spelling(cls, name: Any) -> Any:
        if not isinstance(name, str) or is_own(name):
            return name
        return "".join(filter(str.isalnum, name.lower()))

    @field_validator("augment", mode="before")
    @classmethod
    def _one_transform_an_entry(cls, value: Any) -> Any:
        transforms = []
        for entry in as_list(value):
            pairs = entry.items() if isinstance(entry, dict) else [(entry, None)]
            for part, options in pairs:
                name = name_of(part) if callable(part) else part
                transforms.append({name: guess_types(options or {})})
        return transforms

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.eval.adapt and self.eval.harmonise == "none":
            raise ValueError("eval.adapt needs a way to adapt. Set eval.harmonise to centre or combat.")
        if self.eval.harmonise != "none" and self.eval.finetune_epochs:
            raise ValueError("eval.harmonise works on frozen features. Unset it, or eval.finetune_epochs.")
        if self.eval.atlas and not self.eval.regions:
            raise ValueError("eval.atlas would be ignored. Add eval.regions=true.")
        if (self.train.pair_sites or self.prior.with_columns) and self.prior.is_none:
            raise ValueError("train.pair_sites and prior.with_columns need a prior. Choose a prior.kind.")
        if not {len(self.model.grid), len(self.model.head_grid)} <= {1, len(self.image.shape)}:
            raise ValueError(f"model.grid and model.head_grid take one number or {len(self.image.shape)}.")
        if self.traits.axes == 2 and not {len(self.image.mean), len(self.image.std)} <= {1, 3}:
            raise ValueError("image.mean and image.std need one number, or three: for red, green and blue.")
        return self

    @model_validator(mode="after")
    def _candidates_score_the_same_scans(self) -> Self:
        for key in self.select:
            if not re.fullmatch(_SELECTABLE, key):
                raise ValueError(
                    f"select.{key}: candidates are scored on the same scans and folds, so they can differ only in "
                    "method, seed, augment, model.*, loss.*, prior.*, train.*, eval.probe* and eval.standardise."
                )
        count = math.prod(map(len, self.select.values()))
        if self.select and not 2 <= count <= limits.CANDIDATES:
            raise ValueError(f"select makes {count} candidate(s). Give from 2 to {limits.CANDIDATES}.")
        if self.eval.trial_epochs and not self.select:
            raise ValueError("eval.trial_epochs would be ignored. List candidates under select.")
        return self

    @model_validator(mode="after")
    def _nothing_to_train_without_images(self) -> Self:
        if self.traits.has_images:
            return self
        settings = self.eval
        trains = self.train.epochs or self.model.weights or self.pretrain_data.given or settings.finetune_epochs
        if trains or settings.probe_views or settings.trial_epochs or not settings.has_features:
            raise ValueError(
                "modality=table fits probes on eval.features, and has no encoder. Remove train.epochs, model.weights, "
                "pretrain_data, eval.finetune_epochs, eval.trial_epochs and eval.probe_views."
            )
        return self

    @model_validator(mode="after")
    def _no_key_of_another_modality(self) -> Self:
        unset = Config.model_construct()
        restricted = {key for traits in TRAITS.values() for key in traits.own_keys}
        for key in sorted(restricted - set(self.traits.own_keys)):
            spellings = [key, f"pretrain_{key}"] if key.startswith("data.") else [key]
            for spelling in spellings:
                if attrgetter(spelling)(self) != attrgetter(spelling)(unset):
                    owners = " or ".join(name for name, traits in TRAITS.items() if key in traits.own_keys)
                    raise ValueError(f"{spelling} is for modality {owners}, not {self.modality}. Remove it.")
        return self

    @model_validator(mode="after")
    def _volumes_hold_the_channels(self) -> Self:
        for section, data in (("data", self.data), ("pretrain_data", self.pretrain_data)):
            if not data.volumes:
                continue
            volumes = ",".join(data.volumes)
            if not self.image.channels:
                raise ValueError(f"{section}.volumes needs the channels to take. Add image.channels={volumes}.")
            for channel in self.image.channels:
                if channel not in data.volumes:
                    raise ValueError(
                        f"image.channels: {channel} is not among {section}.volumes ({volumes}). Correct it."
                    )
        return self


# What runs a training, and what it logs, may change between a stop and a resume.
FREE_TRAIN = {"device", "workers", "save_minutes", "tensorboard", "cpu_patches", "compile"}
# So may the checks that the data must pass, and where things are. The data's fingerprint guards what files hold.
_CHECKS = {"allow_near_copies", "allow_mixed_processing", "allow_shared_ids"}
_FREE_DATA = {"root", "table", "join", "stack", "sites", *_CHECKS}
FREE_BESIDE_PATHS = {
    "cache",
    "eval.report",
    *(f"cluster.{key}" for key in Cluster.model_fields),
    *(f"train.{key}" for key in FREE_TRAIN),
    *(f"{section}.{key}" for section in ("data", "pretrain_data") for key in _CHECKS),
}
_FREE: dict[str, Any] = {
    "format": True,
    "cache": True,
    "cluster": True,
    "data": _FREE_DATA,
    "pretrain_data": _FREE_DATA,
    "model": {"weights"},
    "prior": {"path"},
    "eval": {"atlas", "features_table", "report"},
    "train": FREE_TRAIN,
}


def without_free_keys(config: Config) -> dict[str, Any]:
    """Return a recipe without the keys that may change between a stop and a resume."""
    return config.model_dump(mode="json", exclude=_FREE)


def flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested keys with its dotted key."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def identity(config: Config) -> dict[str, Any]:
    """Return the keys that make a run what it is, dotted."""
    return dict(flatten(without_free_keys(config)))


def own_parts(config: Config) -> list[str]:
    """Return the names of the user's own parts that a recipe uses."""
    transforms = [name for entry in config.augment for name in entry]
    names = (config.method, config.model.encoder, config.prior.kind, *transforms, config.eval.probe)
    return [name for name in names if is_own(name)]


def differences(there: Config, here: Config) -> dict[str, tuple[Any, Any]]:
    """Return the keys in which two runs differ, with both values."""
    first = identity(there)
    second = identity(here)
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}
