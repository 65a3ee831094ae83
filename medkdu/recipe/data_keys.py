"""The keys that say where a cohort is and how its scans are prepared: `data`, `pretrain_data` and `image`."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from medkdu import limits
from medkdu.recipe.fields import ChannelNames, Names, Section, Spacing, as_list, as_pairs, as_triple

Layout = Literal["auto", "table", "chexpert", "folders", "npz", "cifar10", "cifar100", "stl10", "cub200", "utzappos"]


class Columns(Section):
    id: str | None = None
    """Names each scan."""
    subject: str | None = None
    """Names the person, who is never in training and test at once."""
    family: str | None = None
    """Names the family, or any other group that no fold may part. Columns, ids and paths that show
    [one person or family](data.md#people-and-families) are followed too, unless this is `none`."""
    session: str | None = None
    """Names the visit."""
    study: str | None = None
    """Names the cohort. Equal ids in two studies are two people."""
    site: str | None = None
    """Names the hospital or scanner."""
    split: str | None = None
    """Says `train`, `unlabelled`, `test` or `valid`."""
    path: str | None = None
    """Names the scan's file."""


class Join(Section):
    table: Path
    """The other table."""
    by: Annotated[dict[str, str], BeforeValidator(as_pairs)] = Field(default_factory=dict)
    """Each column to match, with its name in the other table. By default, the id columns that both have."""

    @model_validator(mode="before")
    @classmethod
    def _table_alone(cls, value: Any) -> Any:
        return {"table": value} if isinstance(value, str | Path) else value


class Extract(Section):
    column: str
    """The column to cut from."""
    pattern: str
    """A regular expression. Its first group, or else all that it matches, is the new value."""

    @field_validator("pattern")
    @classmethod
    def _is_a_regular_expression(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f'"{pattern}" is no regular expression ({error}). Correct it.') from error
        return pattern


def as_orientation(code: str | None) -> str | None:
    """Return a code such as `ras` in capitals, if it has one letter for each axis."""
    if code is not None and (len(code) != 3 or not all(set(code.upper()) & set(axis) for axis in ("LR", "AP", "SI"))):
        raise ValueError(f'"{code}" is no orientation. Give where each axis points, such as LAS or RAS.')
    return code and code.upper()


class Data(Section):
    root: Path | None = None
    """The folder of scans. By default, the table's."""
    table: Path | None = None
    """A file in one of [these formats](data.md#tables). By default, the one in the root."""
    join: Annotated[tuple[Join, ...], BeforeValidator(as_list)] = ()
    """[Other tables](data.md#several-tables) to add: each a path, or a `table` and the columns to join it `by`."""
    extract: Annotated[dict[str, Extract], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """New columns, each cut from a `column` by a `pattern`."""
    layout: Layout = "auto"
    """Pictures: how the [folder is laid out](data.md#other-pictures)."""
    download: bool = False
    """Natural: without a root, download the layout's data set into the cache."""
    classes: Names = ()
    """Natural: the class folders to use, or `imagenet100`. By default, all."""
    views: Names = ()
    """X-ray: any of `frontal`, `lateral`, `AP` and `PA`. By default, all."""
    sites: str | None = None
    """A site file: a path, a shipped name, or `auto` for the shipped one that knows most of the table's sites."""
    site_from_dicom: bool = False
    """MRI: where the table gives no site, take it from [DICOM tags](data.md#raw-heads)."""
    columns: Columns = Columns()
    """The column that has each role, where it has no [usual header](data.md#tables). `none` turns a role off."""
    missing: Names = ()
    """Further values that mean "not recorded", such as `-9999`."""
    unchecked: Names = ()
    """Columns, or patterns, whose numbers are all true: none counts as a
    [code or failed measurement](data.md#failed-measurements)."""
    pattern: str | None = None
    """A glob under the root that chooses files, where there is no path column. It may hold `{channel}`."""
    stack: Path | None = None
    """The stacked `.npy` that the table describes row for row. By default, those in the root."""
    volumes: ChannelNames = ()
    """MRI: the names of the volumes in each 4D file, in the file's order. `image.channels` takes from them."""
    orientation: Annotated[str | None, AfterValidator(as_orientation)] = None
    """Where the axes point, such as `RAS`, in `.npy` files and [others that do not say](data.md#orientation)."""
    voxel_mm: Spacing | None = None
    """The voxel size of `.npy` files, and of NIfTI files whose header gives none."""
    simulated: bool = False
    """Marks every output as simulated. So does a `simulated` column that holds `yes`."""
    skip_bad: bool = False
    """Leave out [bad rows](data.md#bad-rows), and list them in `check.html`."""
    allow_near_copies: bool = False
    """Take [near-copies](data.md#copies) for different images. Identical ones are still found."""
    allow_mixed_processing: bool = False
    """MRI: score scans that were [processed differently](data.md#scans-that-were-processed-differently)."""
    allow_shared_ids: bool = False
    """Only warn of ids that [a stored encoder or model has seen](encoders.md#the-leak-audit)."""

    @property
    def given(self) -> bool:
        return self.root is not None or self.table is not None

    @property
    def folder(self) -> Path:
        return self.root or (self.table.parent if self.table else Path())


class Image(Section):
    channels: ChannelNames = ()
    """MRI: the names and order of [several channels](data.md#several-channels), such as `T1w,FLAIR`."""
    shape: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] = (128,) * 3
    """The grid in voxels toward right, anterior and superior, or a picture's height and width."""
    spacing: Spacing = (1.5,) * 3
    """MRI: the grid's voxel size in mm."""
    centre: Annotated[tuple[float, float, float], BeforeValidator(as_triple)] | None = None
    """The world position, in mm, of voxel `shape // 2`. Set it for registered scans. By default, each scan's middle, or
    the template's."""
    normalise: Literal["zscore", "equalise", "none"] = "zscore"
    """`zscore` over all of one scan's voxels, [`equalise`](data.md#brain-mri), or `none`."""
    flatten_mm: PositiveFloat | None = None
    """The width at which the bias field is divided out."""
    brain_mask: bool = False
    """MRI: [strip the skull](data.md#raw-heads)."""
    trim_halo: bool = True
    """MRI: leave out of a stripped brain's mask the faint halo that resampling puts around it."""
    n4: bool = False
    """MRI: correct the bias field by N4."""
    registration: Literal["none", "affine", "deformable"] = "none"
    """MRI: how a scan is registered to MNI152."""
    tissues: Annotated[tuple[Literal["gm", "wm", "csf"], ...], BeforeValidator(as_list)] = ()
    """MRI: the tissue maps to take as channels."""
    modulate: bool = False
    """MRI: whether the tissue maps keep their volumes."""
    smooth_mm: PositiveFloat | None = None
    """MRI: the full width at half maximum of a Gaussian blur."""
    resize: PositiveInt | None = None
    """Pictures: the side that is cached. Crops are drawn from it, and its middle is scored. By default, the shape."""
    mean: Annotated[tuple[float, ...], BeforeValidator(as_list)] = ()
    """Pictures: subtracted after augmentation. Three values make three channels of a grey picture."""
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(as_list)] = ()
    """Pictures: what they are then divided by."""
    bits: Annotated[int, Field(ge=0, le=64)] = 0
    """Pictures: [RandBits](natural-images.md#a-small-benchmark-on-a-cpu)."""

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
    def needs_anatomy(self) -> bool:
        """Whether a step looks for the brain or for tissue. Any other only resamples, smooths or z-scores."""
        return self.finds_brain or bool(self.flatten_mm) or self.normalise == "equalise"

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
