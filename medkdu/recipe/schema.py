"""The validated recipe, and what must hold between its sections."""

import math
import re
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from medkdu import limits
from medkdu.files import FORMAT
from medkdu.plugins import is_own, name_of
from medkdu.recipe.documents import Section
from medkdu.recipe.fields import (
    as_list,
    guess_types,
)
from medkdu.recipe.sections.data import Data
from medkdu.recipe.sections.evaluation import Eval
from medkdu.recipe.sections.image import Image
from medkdu.recipe.sections.training import Loss, Model, Prior, Train
from medkdu.recipe.traits import TRAITS, Traits

Format = Annotated[int, Field(ge=1, le=FORMAT)]
_SELECTABLE = r"method|seed|augment|(model|loss|prior|train)\..+|eval\.(probe.*|standardise)"


class Config(Section):
    format: Format = FORMAT
    """The version of the recipe format."""
    modality: Literal["mri", "xray", "natural", "table"] = "mri"
    """The kind of image, or `table` for [no images](clinical.md#a-table-of-features)."""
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
    """Transforms with their arguments, applied in order. See [Augmentation](augmentation.md)."""
    model: Model = Model()
    """The encoder, and its projection head."""
    loss: Loss = Loss()
    """The loss and its kernel. See [Training](training.md)."""
    prior: Prior = Prior()
    """What tells the kernel which scans are alike. See [Priors](priors.md)."""
    train: Train = Train()
    """The optimiser, the batches and the hardware."""
    eval: Eval = Eval()
    """What is predicted, and how it is scored. See [How scores are made](evaluation.md)."""
    select: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(guess_types)] = Field(default_factory=dict)
    """[Candidates](choosing.md#selecting), of which one is chosen inside each fold."""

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
