"""What a method is built from."""

from dataclasses import dataclass

from torch import nn

from medkdu.config.schema import Config
from medkdu.models.encoders import ENCODERS, projection_head


@dataclass(frozen=True)
class Parts:
    """`sigma` is the kernel's, already solved. `classes` has a count for each target, 0 if it is continuous."""

    config: Config
    encoder: nn.Module
    sigma: float = 1.0
    classes: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return ENCODERS[self.config.model.encoder].width

    def head(self, width: int | None = None) -> nn.Sequential:
        return projection_head(width or self.width, self.config.model.head_hidden, self.config.model.head_out)
