"""The validated recipe. docs/recipes.md describes every key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from medkdu.config.documents import Section
from medkdu.config.fields import Groups, Names, as_list, as_triple, expecting, guess_types
from medkdu.files import FORMAT

AtLeastTwo = Annotated[int, Field(ge=2)]
Format = Annotated[int, Field(ge=1, le=FORMAT)]
Spacing = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(as_triple)]


class Columns(Section):
    id: str | None = None
    subject: str | None = None
    session: str | None = None
    study: str | None = None
    site: str | None = None
    path: str | None = None


class Data(Section):
    root: Path | None = None
    table: Path | None = None
    sites: str | None = None
    columns: Columns = Columns()
    missing: Names = ()
    pattern: str | None = None
    stack: Path | None = None
    orientation: str | None = None
    voxel_mm: Spacing | None = None
    simulated: bool = False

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
    shape: Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(as_triple)] = (128,) * 3
    spacing: Spacing = (1.5,) * 3
    centre: Annotated[tuple[float, float, float], BeforeValidator(as_triple)] | None = None
    normalise: Literal["zscore", "none"] = "zscore"


class Model(Section):
    encoder: Literal["densenet121", "convnet"] = "densenet121"
    head_hidden: PositiveInt = 512
    head_out: PositiveInt = 128


class Loss(Section):
    kernel: Literal["rbf", "laplacian", "cosine"] = "rbf"
    sigma: Annotated[PositiveFloat | Literal["auto"], expecting('a positive number or "auto"')] = "auto"
    share: Annotated[float, Field(gt=0, lt=1)] = 0.25
    t: PositiveFloat = 2.0
    ridge: PositiveFloat | None = None


class Prior(Section):
    kind: Literal["vae", "columns", "pca", "file", "none"] = "vae"
    columns: Names = ()
    path: Path | None = None
    dim: PositiveInt = 64
    standardise: bool | None = None
    supervised: bool = False
    beta: NonNegativeFloat = 1.0
    epochs: PositiveInt | None = None
    batch_size: AtLeastTwo | None = None
    lr: PositiveFloat = 1e-3

    @model_validator(mode="after")
    def _has_its_source(self) -> Self:
        if self.kind == "columns" and not self.columns:
            raise ValueError("kind=columns needs their names, as in prior.columns=age,sex.")
        if self.path and self.kind != "file":
            raise ValueError(f"kind={self.kind} would ignore prior.path. Add prior.kind=file.")
        if self.columns and self.kind not in ("columns", "file"):
            raise ValueError(f"kind={self.kind} would ignore prior.columns. Add prior.kind=columns.")
        return self


class Train(Section):
    epochs: PositiveInt = 50
    batch_size: AtLeastTwo = 64
    micro_batch: AtLeastTwo | None = None
    views: PositiveInt = 2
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

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value


class Eval(Section):
    targets: Annotated[tuple[Target, ...], BeforeValidator(as_list)] = ()
    folds: Annotated[AtLeastTwo | Literal["site"] | None, expecting('a number from 2 up, or "site"')] = None
    covariates: Names | None = None
    resamples: Annotated[int, Field(ge=100)] = 2000
    allow_shared_sites: bool = False


class Config(Section):
    format: Format = FORMAT
    modality: Literal["mri"] = "mri"
    method: Literal["kdu", "du"] = "kdu"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    cache: Path | None = None
    data: Data = Data()
    pretrain_data: Data = Data()
    image: Image = Image()
    augment: tuple[dict[str, dict[str, Any]], ...] = ({"Cutout": {}},)
    model: Model = Model()
    loss: Loss = Loss()
    prior: Prior = Prior()
    train: Train = Train()
    eval: Eval = Eval()

    @field_validator("augment", mode="before")
    @classmethod
    def _one_transform_an_entry(cls, value: Any) -> Any:
        entries = [entry if isinstance(entry, dict) else {entry: None} for entry in as_list(value)]
        return [{name: guess_types(options or {})} for entry in entries for name, options in entry.items()]

    @model_validator(mode="after")
    def _kernel_has_a_prior(self) -> Self:
        if self.method == "kdu" and self.prior.kind == "none":
            raise ValueError("method=kdu needs a prior. Choose a prior.kind, or set method=du.")
        return self
