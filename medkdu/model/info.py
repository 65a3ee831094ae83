"""What model.json holds."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypedDict

from medkdu import plugins, upgrade
from medkdu.data.preprocessing import ANATOMY_VERSION, Appearance
from medkdu.data.seen import NO_SITE
from medkdu.data.tables.spelling import site_key
from medkdu.errors import InputError
from medkdu.evaluation.records import Alert, Score, TargetSummary
from medkdu.files import read_json
from medkdu.images.modalities import modality_named
from medkdu.recipe.fields import validate
from medkdu.recipe.schema import Config

FILE = "model.json"


class AgeGap(TypedDict):
    """The line of a control's gap on age. `spread` is the local controls' standard deviation around it, if known."""

    slope: float
    intercept: float
    spread: float | None


class SiteCalibration(TypedDict):
    """How a model was fitted to one `site`.

    Each of the `targets` has the number of its `people`, the `slope` and `offsets` that its outputs were given, and for
    two classes the `prevalence`.
    """

    site: str
    targets: dict[str, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class EncoderInfo:
    """What is known of any saved model. For a pretraining without targets it is all.

    Attributes:
        model: The name that it is scored under.
        method, method_label: The study's own model, and what a sentence calls that.
        preprocessing: The recipe's `image` keys, and the `version` of the code that follows them.
        anatomy_version: That of the brain masks and registration, if any are made.
        data: The recipe's `data` keys that say how files and columns are read.
        orients_headers: `data.orientation` was stated for files other than .npy.
        image_kind, suffixes, appearance: What the training scans were, by their names and by their looks.
        encoder: The recipe's `model` keys.
        start: The `name` of the weights that it started from, and the `gaps` in what is known of them.
        vae: The VAE's settings, if that is the encoder.
        scans: How many served for `pretraining`, and for the `probes`. Of those, `age_controls` served for brain age.
        alerts: How the training or the predictions failed.
    """

    model: str
    method: str
    method_label: str
    modality: str
    preprocessing: dict[str, Any]
    anatomy_version: int | None
    data: dict[str, Any]
    orients_headers: bool
    image_kind: str
    suffixes: list[str]
    appearance: Appearance
    encoder: dict[str, Any]
    start: dict[str, Any] | None
    vae: dict[str, Any] | None
    prior: str
    sites: list[str]
    scans: dict[str, int]
    simulated: bool
    versions: dict[str, str]
    alerts: list[Alert]

    def recipe(self, folder: Path) -> Config:
        """Return the keys of a recipe that still matter. Nothing is imported. `folder` is for messages."""
        image = dict(self.preprocessing)
        version = image.pop("version", None)
        keys = {"modality": self.modality, "image": image, "model": self.encoder, "data": self.data}
        config = validate(Config, keys, str(folder))
        if version != preprocessing_version(config):
            raise InputError(f"{folder}: its preprocessing is version {version}, from a newer medkdu. Upgrade.")
        if self.anatomy_version not in (None, ANATOMY_VERSION):
            raise InputError(f"{folder}: its brain masks and registration are those of a newer medkdu. Upgrade.")
        return config

    def as_json(self) -> dict[str, Any]:
        """Return the fields, without the optional ones that are not set."""
        optional = {each.name for each in fields(self) if each.default is None}
        return {name: value for name, value in vars(self).items() if value is not None or name not in optional}


@dataclass(frozen=True, kw_only=True)
class ModelInfo(EncoderInfo):
    """What is known of a model that predicts. A linear probe on the encoder's features sets none from `inputs` on.

    Attributes:
        labels: The recipe's `eval` keys that say how the targets are read.
        choice: The candidate of `select` that it holds.
        members: The models that it is made of.
        holds_training_rows: A probe holds features of training subjects, as an SVM's support vectors are.
        age_controls: For brain age, the column and values that mark the controls.
        estimated_by, adapted_by, baselines: Its own scores, those with `--adapt`, and those to compare them with.
        uncalibrated, uncalibrated_if_adapted: The targets whose probabilities were off where they were held out.
        ranges: The least and the most that each value can be.
        margins, margins_if_adapted: Half the width of each value's 90% interval, where that is known.
        age_gap: For brain age, what corrects a scan's gap.
        calibration: What `medkdu calibrate` has changed.
        inputs: Target -> the inputs that have a probe of it.
        encodings, residualised, estimators: As in `Predictor`.
        networks: The `encoder` and `vae` of each further input that is a network's features.
        prior_network: The `kind` and `settings` of the prior, if that is an input, and the shape of any `scaling`.
        regions_are_volumes: For each channel, whether its regions' sums are in ml.
        measures_head_size: The column of the head size is measured from the scan.
    """

    scoring: int
    protocol: str
    targets: dict[str, TargetSummary]
    labels: dict[str, Any]
    choice: str | None
    members: list[str]
    holds_training_rows: bool
    age_controls: dict[str, Sequence[str]] | None
    harmonise: str
    estimated_by: list[Score]
    adapted_by: list[Score]
    baselines: list[Score]
    uncalibrated: list[str]
    uncalibrated_if_adapted: list[str]
    ranges: dict[str, Sequence[float]]
    margins: dict[str, float]
    margins_if_adapted: dict[str, float]
    age_gap: AgeGap | None
    calibration: SiteCalibration | None
    inputs: dict[str, list[str]] | None = None
    encodings: dict[str, dict[str, Any]] | None = None
    residualised: list[str] | None = None
    estimators: dict[str, dict[str, Any]] | None = None
    networks: dict[str, dict[str, Any]] | None = None
    prior_network: dict[str, Any] | None = None
    regions_are_volumes: list[bool] | None = None
    measures_head_size: bool | None = None

    def classes(self, target: str) -> list[str]:
        return self.targets[target]["classes"]

    def is_calibrated_elsewhere(self, site: str) -> bool:
        """Return whether the model was calibrated for one named site, and this is another."""
        own_site = self.calibration["site"] if self.calibration else ""
        unnamed = ("", NO_SITE)
        if own_site in unnamed or site in unnamed:
            return False
        return site_key(own_site) != site_key(site)


def read_info(folder: Path) -> EncoderInfo:
    """Read a folder's model.json. It gives a `ModelInfo` if the model has targets."""
    try:
        content = upgrade.model_info(read_json(folder / FILE))
        kind = ModelInfo if "targets" in content else EncoderInfo
        return kind(**{each.name: content[each.name] for each in fields(kind) if each.name in content})
    except (KeyError, TypeError, AttributeError) as error:
        raise does_not_fit(folder, error) from error


def preprocessing_version(config: Config) -> int:
    return modality_named(config.modality).version if config.traits.has_images else 1


def does_not_fit(folder: Path, error: Exception) -> InputError:
    cause = " ".join(repr(error).split())[:200]
    return InputError(f"{folder}: its files do not fit together ({cause}). Copy the folder again.")


def require_trust(folder: Path, what: str, name: str, trust_code: bool) -> None:
    """Refuse to import a part that the model names, unless the user trusts its code."""
    if plugins.needs_import(name) and not trust_code:
        raise InputError(
            f"{folder}: its {what} is {name}, and importing that runs code. If you trust it, add --trust-code, or in "
            "Python trust_code=True."
        )
