"""What the training loop can train."""

from typing import ClassVar

from torch import Tensor, nn


class Objective(nn.Module):
    """A network with its loss, which a `Method` builds and medkdu's loop trains.

    Subclass it in two halves, `encode` and `losses`. The loop can then run the costly half in chunks, in mixed
    precision and on several GPUs, while the loss still sees the whole batch. It takes no arguments of its own. A
    subclass that is a method's `build` is given the `parts` to make its layers from.

    Shapes:
        encode(views): From (n, views, C, ...) to one row for each sample, (n, ...). It runs under autocast.
        losses(rows, guidance): From all the rows of a batch, in float32, to a dict of scalars. The one called "loss" is
            minimised, and all are logged. `guidance` is None, or has a row for each sample: its prior, or its labels.

    Attributes:
        separable: Set it to True if `losses` is a mean over samples, so that each chunk is encoded only once.

    Example:
        >>> import torch
        >>> class Brightness(medkdu.Objective):
        ...     separable = True
        ...     def __init__(self, parts):
        ...         super().__init__()
        ...         self.encoder = parts.encoder
        ...         self.head = torch.nn.Linear(parts.width, 1)
        ...     def encode(self, views):
        ...         images = views[:, 0]
        ...         return self.head(self.encoder(images))[:, 0] - images.flatten(1).mean(1)
        ...     def losses(self, rows, guidance):
        ...         return {"loss": rows.square().mean()}
        >>> BRIGHTNESS = medkdu.Method("brightness", "the brightness encoder", Brightness, least_views=1, views=1)
    """

    separable: ClassVar[bool] = False

    def encode(self, views: Tensor) -> Tensor:
        """Return one row for each sample of a chunk."""
        raise NotImplementedError

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        """Return the named losses of a batch's rows."""
        raise NotImplementedError

    def after_step(self, progress: float) -> None:
        """Do what follows each optimiser step, such as moving an average. `progress` runs from 0 to 1 in a training."""


def each_view(module: nn.Module, views: Tensor) -> Tensor:
    """Run `module` on all views (n, views, ...) as one batch, and return its output as (n, views, ...)."""
    return module(views.flatten(0, 1)).unflatten(0, views.shape[:2])
