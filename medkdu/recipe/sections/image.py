"""The keys of preprocessing."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from medkdu import limits
from medkdu.recipe.documents import Section
from medkdu.recipe.fields import (
    ChannelNames,
    Spacing,
    as_list,
    as_triple,
)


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
    """`zscore` over all of one scan's voxels, [`equalise`](robustness.md#intensities), or `none`."""
    flatten_mm: PositiveFloat | None = None
    """The width at which the bias field is divided out."""
    brain_mask: bool = False
    """MRI: [strip the skull](anatomy.md#the-steps)."""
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
    """Pictures: [RandBits](pictures.md#randbits)."""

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
