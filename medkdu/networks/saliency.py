"""Saliency maps, which show where in an image a score comes from: occlusion and Grad-CAM.

Both take one image (C, ...), and give a map for each score: (scores, ...).
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from medkdu.errors import InputError
from medkdu.networks.layout import blocks, foreign_networks

_BOXES_A_SIDE = 6
_VOXELS_AT_ONCE = 2**22
_FEWEST_CELLS_A_SIDE = 7  # a ResNet's last map at 224 pixels. With 4, the demo's planted effect is missed.


class _AroundTemplate(nn.Module):
    """Scores a difference from the template, so that zeroing a box of it fills that box with the template."""

    def __init__(self, scorer: nn.Module, template: Tensor) -> None:
        super().__init__()
        self.scorer = scorer
        self.template = template

    def forward(self, difference: Tensor) -> Tensor:
        return self.scorer(difference + self.template)


def occlusion_passes(shape: Sequence[int]) -> int:
    """Return the number of boxes that cover an image of these sides without overlap."""
    return math.prod(math.ceil(side / math.ceil(side / _BOXES_A_SIDE)) for side in shape)


@torch.no_grad()
def occlusion(scorer: nn.Module, image: Tensor, template: Tensor, overlap: float) -> np.ndarray:
    """Return how far each score falls when a box is filled from the mean training image. A hole would be an anomaly."""
    from monai.visualize import OcclusionSensitivity

    box = [math.ceil(side / _BOXES_A_SIDE) for side in image.shape[1:]]
    at_once = min(64, max(1, _VOXELS_AT_ONCE // image.numel()))
    shifted = _AroundTemplate(scorer, template).eval()  # or MONAI would leave all of it in training mode
    occlude = OcclusionSensitivity(shifted, box, at_once, verbose=False, mode=0.0, overlap=overlap, activate=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using a non-tuple sequence")
        occluded = occlude((image - template)[None])[0][0]
    return (scorer(image[None])[0].view(-1, *[1] * len(box)) - occluded).cpu().numpy()


def supports_grad_cam(network: nn.Module) -> bool:
    """Say whether medkdu knows the feature maps of the encoder that `network` is or holds. Occlusion needs none."""
    return bool(blocks(network)) and not foreign_networks(network)


def grad_cam(scorer: nn.Module, image: Tensor, columns: Sequence[int], template: Tensor | None = None) -> np.ndarray:
    """Return signed Grad-CAM at the last block whose map still has seven cells a side.

        map(cell) = cells · Σ over channels of  ∂score/∂A(cell) · (A(cell) - the template's A(cell))

    A is the block's output. The map's mean is the image's score minus the template's: exactly where only global
    pooling follows the block, and otherwise to first order. It differs from Selvaraju et al. (2017) in three ways:

    - A is counted from the template's, not from zero. A probe centres its features, so counted from zero the map
      holds an offset that is no part of the score, and whose sign decides whether a target's maps are full or empty.
    - Each cell keeps its own gradient, as in HiResCAM. Just before global pooling all cells have the same one. At an
      earlier block they do not, and a map from their average need not follow the score.
    - There is no final ReLU, so that what lowers the score shows as negative.

    Args:
        scorer: Images -> (n, scores), in evaluation mode. It is left as it was.
        image: (C, ...).
        columns: The scores to explain.
        template: The mean training image, (C, ...). Without it, A is counted from zero.
    """
    if not supports_grad_cam(scorer):
        raise InputError(
            "Grad-CAM reads inner feature maps, which medkdu does not know of this encoder. Use occlusion."
        )
    block, baseline = _last_fine_block(scorer, image if template is None else template)
    activations = []

    def cut_graph(_block: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        activations.append(output.detach().requires_grad_())
        return activations[0].clone()  # the next layer may work in place

    with torch.enable_grad(), block.register_forward_hook(cut_graph):
        scores = scorer(image[None])[0]
        gradients = [torch.autograd.grad(scores[column], activations, retain_graph=True)[0] for column in columns]

    departure = activations[0].detach()
    if template is not None:
        departure = departure - baseline
    cells = departure.shape[2:].numel()
    coarse = cells * (torch.cat(gradients) * departure).sum(1, keepdim=True).cpu()
    mode = "trilinear" if image.ndim == 4 else "bilinear"
    return interpolate(coarse, image.shape[1:], mode=mode)[:, 0].numpy()


@torch.no_grad()
def _last_fine_block(scorer: nn.Module, image: Tensor) -> tuple[nn.Module, Tensor]:
    """Return the last block with enough cells a side, or else the first block, and its output for this image."""
    chosen: list[tuple[nn.Module, Tensor]] = []

    def consider(block: nn.Module, _inputs: object, output: Tensor) -> None:
        if not chosen or min(output.shape[2:]) >= _FEWEST_CELLS_A_SIDE:
            chosen[:] = [(block, output.clone())]

    with ExitStack() as hooks:
        for block in blocks(scorer):
            hooks.enter_context(block.register_forward_hook(consider))
        scorer(image[None])
    return chosen[0]
