"""Where in an image a score comes from, through MONAI. Both take one image (C, ...), and give (columns, ...)."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.models.encoders import blocks

_BOXES_A_SIDE = 6


class _Departure(nn.Module):
    """Scores a difference from the template, so that zeroing a box of it fills that box with the template."""

    def __init__(self, scorer: nn.Module, template: Tensor) -> None:
        super().__init__()
        self.scorer, self.template = scorer, template

    def forward(self, difference: Tensor) -> Tensor:
        return self.scorer(difference + self.template)


def occlusion_passes(shape: Sequence[int]) -> int:
    return math.prod(math.ceil(side / math.ceil(side / _BOXES_A_SIDE)) for side in shape)


@torch.no_grad()
def occlusion(scorer: nn.Module, image: Tensor, template: Tensor, overlap: float) -> np.ndarray:
    """How far the score falls when a box is replaced by the mean training image, which unlike a hole is no anomaly."""
    from monai.visualize import OcclusionSensitivity

    box, at_once = [math.ceil(side / _BOXES_A_SIDE) for side in image.shape[1:]], min(64, 2**22 // image.numel() or 1)
    departure = _Departure(scorer, template).eval()  # or MONAI would leave all of it in training mode
    occlude = OcclusionSensitivity(departure, box, at_once, False, 0.0, overlap, activate=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using a non-tuple sequence")
        occluded = occlude((image - template)[None])[0][0]
    return (scorer(image[None])[0].view(-1, *[1] * len(box)) - occluded).cpu().numpy()


def grad_cam(scorer: nn.Module, image: Tensor, columns: Sequence[int]) -> np.ndarray:
    """At the last block whose map still has four cells a side. It shows only what raises the score.

    `scorer` is left with hooks on it.
    """
    from monai.visualize import GradCAM

    sides: dict[nn.Module, int] = {}
    for layer in scorer.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = False  # which a backward hook cannot follow
    hooks = [x.register_forward_hook(lambda x, _, out: sides.update({x: min(out.shape[2:])})) for x in blocks(scorer)]
    with torch.no_grad():
        scorer(image[None])
    for hook in hooks:
        hook.remove()
    chosen = next((block for block in reversed(sides) if sides[block] >= 4), next(iter(sides)))
    name = next(name for name, layer in scorer.named_modules() if layer is chosen)
    cam = GradCAM(scorer, name, postprocessing=lambda found: found)
    return np.stack([cam(image[None].requires_grad_(), class_idx=column)[0, 0].numpy(force=True) for column in columns])
