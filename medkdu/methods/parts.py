"""What a method is built from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from medkdu.losses.kernels import kernel_matrix
from medkdu.networks.encoders import projection_head
from medkdu.networks.readout import for_the_head
from medkdu.recipe.schema import Config


@dataclass(frozen=True)
class Parts:
    """What `Method.build` is given.

    Attributes:
        sigma: The kernel's, already solved.
        classes: A count for each target, 0 if it is continuous.
        options: The method's options, with the recipe's `loss.options` over their defaults.
    """

    config: Config
    network: nn.Module
    sigma: float = 1.0
    classes: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def _read_out(self) -> tuple[nn.Module, int]:
        return for_the_head(self.network, self.config.model, self.config.input_shape)

    @property
    def encoder(self) -> nn.Module:
        """The network to train, from images (n, C, ...) to features (n, width)."""
        return self._read_out[0]

    @property
    def width(self) -> int:
        return self._read_out[1]

    def head(self, width: int | None = None) -> nn.Sequential:
        """Return a new projection head, as the recipe describes it."""
        model = self.config.model
        return projection_head(width or self.width, model.head_hidden, model.head_out, model.head_dropout)

    def kernel(self, prior: Tensor, like: Tensor) -> Tensor:
        """Return the kernel matrix (n, n) of a batch's prior, on the device of `like`."""
        return kernel_matrix(prior, self.config.loss.kernel, self.sigma, like)
