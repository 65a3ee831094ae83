"""The base classes of priors, and the settings that a learned one is trained with."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import nn

from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.data.seen import Seen
from medkdu.errors import InputError
from medkdu.files import safe_name
from medkdu.recipe.schema import FREE_TRAIN, Config
from medkdu.recipe.training_keys import Train
from medkdu.training.hardware import choose_hardware

# A fitted prior. It gives a row of values for each scan.
Transform = Callable[[Scans], np.ndarray]

# The keys that say what is done with a prior's values, and not how they are learned.
_APPLIED_LATER = {"standardise", "whiten", "remove", "supervised", "with_columns", "column_share"}
# The keys of `train` that hold for the training of a prior too.
_SHARED_WITH_THE_ENCODER = {"micro_batch", "checkpointing", *FREE_TRAIN}


class Prior:
    """Gives each scan the row of values that the kernel compares. A subclass must implement `fit`.

    It is made before any training, so its constructor is where bad input is refused. `cohorts` are the scored
    cohort, and then the pretraining cohort if there is one.
    """

    # What prior.standardise defaults to.
    standardise: bool = False
    # True if it is fitted by the shared loop, in which every process of a run takes part.
    trained: ClassVar[bool] = False
    # True if it implements `as_network` and `empty_network`, so that a saved model can hold it.
    is_a_network: ClassVar[bool] = False
    # The columns of its training log that the report draws.
    curves: ClassVar[tuple[str, ...]] = ("loss",)

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        self.config = config
        self.warnings: list[str] = []

    @property
    def folder_name(self) -> str:
        """The name of the folder that holds its checkpoints."""
        return safe_name(self.config.prior.kind)

    def seen(self, train: Cohort) -> Seen:
        """Return what an outside model behind the prior of `train` is known to have seen."""
        return Seen()

    def flags(self, cohort: Cohort) -> pd.Series | None:
        """Return the flags that `medkdu features` wrote beside its values, for each sample."""
        return None

    def lacks(self, cohort: Cohort) -> str | None:
        """Return why some of these samples have no prior, if any have none."""
        return None

    def given(self, cohort: Cohort) -> pd.DataFrame:
        """Return the values that the user brought, a row per sample. They are audited for the target."""
        return pd.DataFrame()

    def identity(self) -> object:
        """Return what else decides the values, beside the recipe, the images and `given`."""
        return None

    def saw_bits(self) -> bool | None:
        """Return whether it has seen the random bits of RandBits, or None where that is not known."""
        return False

    def shown(self, scans: Scans) -> Scans:
        """Return the scans as a prior that looks at images gets them."""
        return scans if self.config.prior.sees_bits else scans.without_bits()

    def failure(self, folder: Path) -> str | None:
        """Return what went wrong in the training whose log is in `folder`, if anything did."""
        return None

    def fit(self, train: Scans, folder: Path, modality: Modality) -> Transform:
        """Learn from `train` alone, and return the fitted prior. `folder` is for checkpoints."""
        raise NotImplementedError

    def as_network(self, train: Scans, folder: Path) -> tuple[nn.Module, dict[str, Any]]:
        """Return what `fit` does as a module that takes prepared images, and the settings that describe it."""
        raise NotImplementedError

    @staticmethod
    def empty_network(config: Config, settings: dict[str, Any]) -> nn.Module:
        """Return a module that takes the weights of `as_network`'s. `config` is the saved model's."""
        raise NotImplementedError


class LearnedPrior(Prior):
    """A prior that is learned from the images alone. A subclass must implement `learn`.

    One result is cached for every run with the same images and settings.
    """

    def saw_bits(self) -> bool:
        return self.config.prior.sees_bits

    def fit(self, train: Scans, folder: Path, modality: Modality) -> Transform:
        transform = self.learn(self.shown(train), folder)
        return lambda scans: transform(self.shown(scans))

    def learn(self, train: Scans, folder: Path) -> Transform:
        """Do as `fit` does, with scans that lack the random bits unless the prior may see them."""
        raise NotImplementedError


def training_inputs(config: Config, trained: bool = True) -> dict[str, Any]:
    """Return the part of a recipe that decides what a prior learns. One that is not `trained` has no epochs."""
    prior = config.prior
    inputs = {
        "seed": config.seed,
        "image": config.image.model_dump(exclude=set() if prior.sees_bits else {"bits"}, exclude_defaults=True),
        "prior": prior.model_dump(exclude={*_APPLIED_LATER, "path", "epochs", "batch_size"}, exclude_defaults=True),
    }
    if trained:
        inputs["epochs"] = prior.epochs or config.train.epochs
        inputs["batch_size"] = prior.batch_size or config.train.batch_size
        inputs["train"] = config.train.model_dump(include={"precision", "micro_batch", "checkpointing"})
    return inputs


def training_settings(config: Config, lr: float, **own: Any) -> Train:
    """Return the loop's settings for training a prior. `lr` is its default rate, and `own` are its further settings."""
    prior = config.prior
    train = config.train
    shared = train.model_dump(include=_SHARED_WITH_THE_ENCODER)
    return Train(
        epochs=prior.epochs or train.epochs,
        batch_size=prior.batch_size or train.batch_size,
        lr=prior.lr or lr,
        # The gradients of a summed squared error overflow fp16, even unscaled.
        precision="fp32" if choose_hardware(train).precision == "fp16" else train.precision,
        **shared,
        **own,
    )


def require_pictures(config: Config) -> None:
    if config.traits.is_volume:
        raise InputError(f"prior.kind={config.prior.kind} takes 2D images. For MRI choose vae, pca, columns or file.")
