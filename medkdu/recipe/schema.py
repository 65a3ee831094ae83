"""The validated recipe. docs/recipes.md describes every key."""

import math
import re
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from medkdu import limits
from medkdu.files import FORMAT
from medkdu.plugins import is_own, name_of
from medkdu.recipe.documents import Section
from medkdu.recipe.fields import Groups, Names, as_list, as_pairs, as_triple, expecting, guess_types
from medkdu.recipe.traits import TRAITS, Traits

AtLeastTwo = Annotated[int, Field(ge=2)]
Format = Annotated[int, Field(ge=1, le=FORMAT)]
Spacing = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(as_triple)]
Cells = Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list), Field(min_length=1, max_length=3)]
Layout = Literal["auto", "table", "chexpert", "folders", "npz", "cifar10", "cifar100", "stl10", "cub200", "utzappos"]
# Arguments for a part that no schema describes.
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: guess_types(value or {}))]
# The keys that say where a prior comes from, and the kinds that read each.
PRIOR_SOURCES = {
    "path": ("file", "run", "gloria", "hub", "atlas"),
    "columns": ("columns", "file"),
    "model": ("hub",),
    "size": ("hub",),
    "paper_input": ("gloria",),
}
_SELECTABLE = r"method|seed|augment|(model|loss|prior|train)\..+|eval\.(probe.*|standardise)"


def _plain_name(name: Any) -> Any:
    """medkdu's own names may be written in any case, and a user's import path is left as it is."""
    return name.strip().lower() if isinstance(name, str) and not is_own(name) and "/" not in name else name


PartName = Annotated[str, BeforeValidator(_plain_name)]


def _check_channel_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
            raise ValueError(
                f'"{name}" is no name for a channel. Start with a letter, and use letters, digits, - or _.'
            )
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"{', '.join(names)} repeats a name. Give each once.")
    return names


ChannelNames = Annotated[Names, AfterValidator(_check_channel_names)]


class Columns(Section):
    id: str | None = None
    subject: str | None = None
    session: str | None = None
    study: str | None = None
    site: str | None = None
    split: str | None = None
    path: str | None = None


class Join(Section):
    table: Path
    by: Annotated[dict[str, str], BeforeValidator(as_pairs)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _table_alone(cls, value: Any) -> Any:
        return {"table": value} if isinstance(value, str | Path) else value


class Extract(Section):
    column: str
    pattern: str

    @field_validator("pattern")
    @classmethod
    def _is_a_regular_expression(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f'"{pattern}" is no regular expression ({error}). Correct it.') from error
        return pattern


class Data(Section):
    root: Path | None = None
    table: Path | None = None
    join: Annotated[tuple[Join, ...], BeforeValidator(as_list)] = ()
    extract: Annotated[dict[str, Extract], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    layout: Layout = "auto"
    download: bool = False
    classes: Names = ()
    views: Names = ()
    sites: str | None = None
    site_from_dicom: bool = False
    columns: Columns = Columns()
    missing: Names = ()
    pattern: str | None = None
    stack: Path | None = None
    volumes: ChannelNames = ()
    orientation: str | None = None
    voxel_mm: Spacing | None = None
    simulated: bool = False
    skip_bad: bool = False
    allow_near_copies: bool = False
    allow_shared_ids: bool = False

    @property
    def given(self) -> bool:
        return self.root is not None or self.table is not None

    @property
    def folder(self) -> Path:
        return self.root or (self.table.parent if self.table else Path())

    @field_validator("orientation")
    @classmethod
    def _one_letter_an_axis(cls, code: str | None) -> str | None:
        if code is None:
            return None
        code = code.upper()
        if len(code) != 3 or not all(set(code) & set(axis) for axis in ("LR", "AP", "SI")):
            raise ValueError(f'"{code}" is no orientation. Give where each axis points, such as LAS or RAS.')
        return code


class Image(Section):
    channels: ChannelNames = ()
    shape: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] = (128,) * 3
    spacing: Spacing = (1.5,) * 3
    centre: Annotated[tuple[float, float, float], BeforeValidator(as_triple)] | None = None
    normalise: Literal["zscore", "equalise", "none"] = "zscore"
    flatten_mm: PositiveFloat | None = None
    brain_mask: bool = False
    n4: bool = False
    registration: Literal["none", "affine", "deformable"] = "none"
    tissues: Annotated[tuple[Literal["gm", "wm", "csf"], ...], BeforeValidator(as_list)] = ()
    modulate: bool = False
    smooth_mm: PositiveFloat | None = None
    resize: PositiveInt | None = None
    mean: Annotated[tuple[float, ...], BeforeValidator(as_list)] = ()
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(as_list)] = ()
    bits: Annotated[int, Field(ge=0, le=64)] = 0

    @property
    def stored(self) -> tuple[int, ...]:
        """The sides of a cached image, which crops are taken from."""
        if not self.resize:
            return self.shape
        return tuple(round(side * self.resize / min(self.shape)) for side in self.shape)

    @property
    def is_registered(self) -> bool:
        return self.registration != "none"

    @property
    def finds_brain(self) -> bool:
        """Whether a step needs to know where the brain is."""
        return self.brain_mask or self.n4 or self.is_registered or bool(self.tissues)

    @property
    def prepared_channels(self) -> tuple[str, ...]:
        """The names of the channels that the encoder gets, if the recipe gives any."""
        return self.tissues or self.channels

    @model_validator(mode="after")
    def _anatomy_agrees(self) -> Self:
        if len(set(self.tissues)) < len(self.tissues):
            raise ValueError("image.tissues repeats a name. Give each once.")
        if self.tissues and len(self.channels) > 1:
            raise ValueError("image.tissues are made from one T1-weighted image. Unset them, or image.channels.")
        if self.modulate and not (self.tissues and self.is_registered):
            raise ValueError("image.modulate needs image.tissues and image.registration. Set those, or unset it.")
        return self

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.shape and max(1, len(self.prepared_channels)) * math.prod(self.stored) > limits.VOXELS:
            raise ValueError(f"the shape is past the limit of {limits.VOXELS:,} values. Lower it.")
        if self.resize and self.resize < min(self.shape, default=0):
            raise ValueError(f"resize is {self.resize}, less than the shape that is cut from it. Raise or unset it.")
        return self


class Model(Section):
    encoder: PartName = "densenet121"
    options: Options = Field(default_factory=dict)
    weights: str | None = None
    freeze: str | None = None
    stem: Literal["large", "small"] = "large"
    layers: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] = ()
    grid: Cells = (1,)
    mirror: bool = False
    head_layer: PositiveInt | None = None
    head_grid: Cells = (1,)
    head_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    head_hidden: NonNegativeInt = 512
    head_out: PositiveInt = 128

    @property
    def is_plain(self) -> bool:
        """Whether the features are the encoder's own output, and not read from its inner maps."""
        return not (self.layers or self.head_layer or self.mirror or math.prod(self.grid) > 1)


class Loss(Section):
    kernel: Literal["rbf", "laplacian", "cosine"] = "rbf"
    sigma: Annotated[PositiveFloat | Literal["auto"], expecting('a positive number or "auto"')] = "auto"
    share: Annotated[float, Field(gt=0, lt=1)] = 0.25
    t: PositiveFloat = 2.0
    ridge: PositiveFloat | None = None
    temperature: PositiveFloat = 0.1
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.99
    queue: PositiveInt = 4096
    options: Options = Field(default_factory=dict)


class Prior(Section):
    kind: PartName = "vae"
    options: Options = Field(default_factory=dict)
    columns: Names = ()
    path: Path | None = None
    model: str | None = None
    size: Annotated[int, Field(ge=16, le=2048)] | None = None
    paper_input: bool = False
    network: Literal["convnet", "resnet18"] = "convnet"
    dim: PositiveInt = 64
    standardise: bool | None = None
    whiten: bool = False
    remove: Names = ()
    with_columns: Names = ()
    column_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    sees_bits: bool = True
    supervised: bool = False
    beta: NonNegativeFloat = 1.0
    epochs: PositiveInt | None = None
    batch_size: AtLeastTwo | None = None
    lr: PositiveFloat | None = None
    optimizer: Literal["adam", "sgd"] = "adam"

    @property
    def is_none(self) -> bool:
        return self.kind == "none"

    @model_validator(mode="after")
    def _has_its_source(self) -> Self:
        if self.options and not is_own(self.kind) and not self.is_none:
            raise ValueError(f"kind={self.kind} would ignore prior.options, which are for a prior of your own.")
        for key, kinds in PRIOR_SOURCES.items():
            if getattr(self, key) and self.kind not in kinds and not self.is_none:
                raise ValueError(f"kind={self.kind} would ignore prior.{key}. Add prior.kind={kinds[0]}, or unset it.")
        return self


class Train(Section):
    epochs: NonNegativeInt = 50
    batch_size: AtLeastTwo = 64
    micro_batch: Annotated[AtLeastTwo | Literal["auto"] | None, expecting('a number from 2 up, or "auto"')] = None
    checkpointing: bool = False
    compile: Annotated[bool | Literal["cudagraphs"], expecting('true, false or "cudagraphs"')] = False
    cpu_patches: bool = True
    tensorboard: bool = False
    save_minutes: NonNegativeFloat = 15.0
    views: PositiveInt = 2
    pair_sites: bool = False
    optimizer: Literal["adam", "adamw", "sgd", "lars"] = "adam"
    lr: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    schedule: Literal["constant", "step", "cosine"] = "constant"
    warmup_epochs: NonNegativeInt = 0
    step_epochs: PositiveInt = 10
    step_factor: PositiveFloat = 0.9
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    workers: NonNegativeInt | None = None


class Target(Section):
    column: str
    kind: Literal["auto", "binary", "multiclass", "continuous"] = "auto"
    classes: Groups = Field(default_factory=dict)
    ignore: Names = ()
    listed_in: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value


Baseline = Literal["initial", "random", "prior", "raw", "demographics"]


class Eval(Section):
    targets: Annotated[tuple[Target, ...], BeforeValidator(as_list)] = ()
    protocol: Literal["auto", "sites", "subjects", "split"] = "auto"
    test: Names = ()
    uncertain: Literal["ignore", "positive", "negative"] | None = None
    unmentioned: Literal["ignore", "negative"] | None = None
    mean: bool = False
    folds: Annotated[AtLeastTwo | Literal["site"] | None, expecting('a number from 2 up, or "site"')] = None
    covariates: Names | None = None
    resamples: Annotated[int, Field(ge=100)] = 2000
    allow_shared_sites: bool = False
    label_shares: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], BeforeValidator(as_list)] = ()
    label_counts: Annotated[tuple[AtLeastTwo, ...], BeforeValidator(as_list)] = ()
    label_draws: Annotated[AtLeastTwo | Literal["auto"], expecting('a number from 2 up, or "auto"')] = "auto"
    standardise: bool = True
    harmonise: Literal["none", "centre", "combat"] = "none"
    adapt: bool = False
    mirror_raw: bool = False
    standardise_raw: bool = False
    skip: Annotated[tuple[Baseline, ...], BeforeValidator(as_list)] = ()
    regions: bool = False
    atlas: Path | None = None
    features: Names = ()
    features_table: Path | None = None
    probe: PartName = "linear"
    probe_options: Options = Field(default_factory=dict)
    probe_views: NonNegativeInt = 0
    stack: Annotated[bool | Names | None, expecting("true, false or a list of models")] = None
    save: str | None = None
    trial_epochs: NonNegativeInt = 0
    finalists: PositiveInt = 2
    with_covariates: bool = False
    residualise: Names = ()
    harmonise_keep: Names = ()
    controls: Annotated[dict[str, Names], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    brain_age: bool = False
    finetune_epochs: NonNegativeInt = 0
    finetune_lr: PositiveFloat = 1e-4
    maps: Annotated[NonNegativeInt | Literal["auto"], expecting('a number of scans, or "auto"')] = "auto"

    @property
    def has_features(self) -> bool:
        return bool(self.features or self.features_table)

    @property
    def label_budgets(self) -> list[float]:
        """The shares or counts of labels that are scored beside all of them, from the smallest."""
        return sorted({*self.label_shares, *self.label_counts} - {1})

    @property
    def budget_key(self) -> str:
        return "eval.label_counts" if self.label_counts else "eval.label_shares"

    @field_validator("stack", mode="before")
    @classmethod
    def _a_truth_is_no_name(cls, value: Any) -> Any:
        return guess_types(value)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.probe not in ("linear", "svm") and not is_own(self.probe):
            raise ValueError(
                f'probe is "{self.probe}". Give linear, svm, or an estimator such as sklearn.svm:LinearSVC.'
            )
        if self.probe_options and not is_own(self.probe):
            raise ValueError(
                f"probe={self.probe} would ignore probe_options, which are for an estimator that you name."
            )
        if self.finetune_epochs and (self.probe != "linear" or self.residualise):
            raise ValueError("fine-tuning starts from a plain linear probe. Unset eval.probe and eval.residualise.")
        if self.with_covariates and "demographics" in self.skip:
            raise ValueError("with_covariates is judged against demographics. Take that out of eval.skip.")
        if self.label_shares and self.label_counts:
            raise ValueError("label_shares and label_counts cannot make one curve. Set one of them to null.")
        if self.harmonise_keep and self.harmonise == "none":
            raise ValueError("harmonise_keep needs a way to harmonise. Set eval.harmonise to centre or combat.")
        if len(self.controls) > 1 or not all(self.controls.values()):
            raise ValueError("controls takes one column and its values, as in eval.controls.diagnosis=control.")
        if self.controls and not (self.residualise or self.brain_age):
            raise ValueError("controls would be ignored. Add eval.residualise or eval.brain_age.")
        if self.brain_age and not self.controls:
            raise ValueError("brain_age is fitted on controls. Name them, as in eval.controls.diagnosis=control.")
        return self


class Config(Section):
    format: Format = FORMAT
    modality: Literal["mri", "xray", "natural", "table"] = "mri"
    method: str = "kdu"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    cache: Path | None = None
    data: Data = Data()
    pretrain_data: Data = Data()
    image: Image = Image()
    augment: tuple[dict[str, dict[str, Any]], ...] = ()
    model: Model = Model()
    loss: Loss = Loss()
    prior: Prior = Prior()
    train: Train = Train()
    eval: Eval = Eval()
    select: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(guess_types)] = Field(default_factory=dict)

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
