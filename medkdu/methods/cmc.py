"""CMC, in which an image's channels are its views, and each has its own encoder.

The encoders lie side by side in the recipe's one network. Each owns a block of every layer's channels, and the weights
between blocks are held at zero. So the result is an ordinary network, whose features are the encoders' in a row.

A colour picture has two views, Y and CbCr. Unlike Lab, that space is linear in RGB, so after training the conversion
becomes part of the first convolution. In any other image, each channel is a view.

Tian, Krishnan and Isola, "Contrastive Multiview Coding", 2020.
"""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrize

from medkdu.data.augmentation import Augmentation
from medkdu.data.scans import Scans
from medkdu.errors import InputError, listing
from medkdu.methods.base import Method, Monitor, Parts
from medkdu.methods.contrastive import unit_length
from medkdu.recipe.schema import Config
from medkdu.training.batches import Batches
from medkdu.training.objectives import Objective

# In these, only convolutions mix channels, and no layer joins or reorders them.
_SPLITTABLE_ENCODERS = ("convnet", "resnet18", "resnet50")
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
_PICTURES_CHECKED = 64
_LEAST_COLOUR = 3  # between a pixel's channels, of 255


def cmc_loss(z: Tensor, temperature: float) -> Tensor:
    """Return the sum, over every pair of views and both directions, of InfoNCE on the projections (n, views, d).

    An anchor's positive is its sample in the other view, and its negatives are the other samples in that view.
    """
    labels = torch.arange(len(z), device=z.device)
    losses = []
    for first, second in combinations(unit_length(z).unbind(1), 2):
        logits = first @ second.T / temperature
        losses.append(cross_entropy(logits, labels) + cross_entropy(logits.T, labels))
    return torch.stack(losses).sum()


class Multiview(Objective):
    """Splits `parts.network` between the views, in place. `_join` makes it an ordinary network again."""

    to_ycbcr: Tensor | None

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        config = parts.config
        self.temperature = config.loss.temperature
        self.register_buffer("to_ycbcr", _ycbcr_matrix(config) if _is_rgb(config) else None, persistent=False)

        input_widths = [1, 2] if _is_rgb(config) else [1] * config.colours
        views = len(input_widths)
        first, *later = _convolutions(parts.network)
        _split(first, input_widths)
        for convolution in later:
            _split(convolution, _shares(convolution.in_channels, views))

        self.encoder = parts.encoder
        self.widths = _shares(parts.width, views)
        self.heads = nn.ModuleList(parts.head(width) for width in self.widths)

    def encode(self, views: Tensor) -> Tensor:
        images = views[:, 0]
        if self.to_ycbcr is not None:
            # In half precision, rounding would leave a trace of Y in CbCr.
            with torch.autocast(images.device.type, enabled=False):
                images = torch.einsum("oc,nchw->nohw", self.to_ycbcr, images)
        return self.encoder(images)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        features = rows.split(self.widths, dim=1)
        projections = [head(own) for head, own in zip(self.heads, features, strict=True)]
        return {"loss": cmc_loss(torch.stack(projections, dim=1), self.temperature)}


class _Masked(nn.Module):
    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.mask


def _split(convolution: nn.Conv2d | nn.Conv3d, input_widths: Sequence[int]) -> None:
    """Let each view's output channels see only that view's input channels."""
    output_widths = _shares(convolution.out_channels, len(input_widths))
    blocks = [torch.ones(outputs, inputs) for outputs, inputs in zip(output_widths, input_widths, strict=True)]
    mask = torch.block_diag(*blocks).to(convolution.weight)
    for _ in convolution.kernel_size:
        mask = mask.unsqueeze(-1)
    parametrize.register_parametrization(convolution, "weight", _Masked(mask))


@torch.no_grad()
def _join(network: nn.Module, config: Config) -> None:
    """Write the masks, and the conversion to YCbCr, into the weights."""
    convolutions = _convolutions(network)
    for convolution in convolutions:
        parametrize.remove_parametrizations(convolution, "weight", leave_parametrized=True)
    if _is_rgb(config):
        weight = convolutions[0].weight
        weight.copy_(torch.einsum("oihw,ic->ochw", weight, _ycbcr_matrix(config).to(weight)))


def _convolutions(network: nn.Module) -> list[nn.Conv2d | nn.Conv3d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]


def _shares(channels: int, views: int) -> list[int]:
    """Return how many of a layer's channels each view gets."""
    each, left_over = divmod(channels, views)
    return [each + 1] * left_over + [each] * (views - left_over)


def _is_rgb(config: Config) -> bool:
    return config.traits.colours == 3


def _ycbcr_matrix(config: Config) -> Tensor:
    """Return the matrix from normalised RGB to YCbCr. Each channel spans 2, and the recipe's mean colour is 0."""
    red, _, blue = torch.eye(3)
    luma = torch.tensor(_LUMA)
    cb = (blue - luma) / (1 - luma @ blue)
    cr = (red - luma) / (1 - luma @ red)
    return torch.stack([2 * luma, cb, cr]) * torch.tensor(config.image.std)


def _check(config: Config) -> None:
    model = config.model
    if config.colours == 1:
        raise InputError(
            "method=cmc contrasts an image's channels with each other, and these images have one. "
            "Use colour pictures or scans of several channels, or set method=simclr."
        )
    if model.encoder not in _SPLITTABLE_ENCODERS:
        raise InputError(
            f"method=cmc splits the encoder between its views, which it cannot do with {model.encoder}. "
            f"Set model.encoder to one of: {listing(_SPLITTABLE_ENCODERS)}."
        )
    if model.weights:
        raise InputError("method=cmc splits the encoder, which would spoil model.weights. Unset it, or change method.")
    if max(model.head_grid) > 1:
        raise InputError("method=cmc gives each view's pooled features to a head. Unset model.head_grid.")
    if config.image.bits:
        raise InputError("method=cmc has no view for the random bits. Unset image.bits, or change method.")


def _require_colour(scans: Scans) -> None:
    """Refuse grey pictures that are stored as RGB. Their CbCr is constant, so nothing would be learnt."""
    sample = scans.sample(_PICTURES_CHECKED)
    pictures = sample.stored(range(len(sample)))
    colour = pictures.amax(1) - pictures.amin(1)
    if colour.max() < _LEAST_COLOUR:
        raise InputError(
            f"{scans.cohort.data.folder}: method=cmc contrasts a picture's brightness with its colour, and the "
            f"{len(sample)} pictures that were checked are grey. Set method=simclr."
        )


class _CMCMethod(Method):
    def batches(self, scans: Scans, config: Config, augmentation: Augmentation) -> Batches:
        if _is_rgb(config):
            _require_colour(scans)
        return super().batches(scans, config, augmentation)

    def network_in_training(self, parts: Parts) -> nn.Module:
        if not _is_rgb(parts.config):
            return parts.network
        to_ycbcr = nn.utils.skip_init(nn.Conv2d, 3, 3, kernel_size=1, bias=False)
        to_ycbcr.weight.data = _ycbcr_matrix(parts.config)[:, :, None, None]
        return nn.Sequential(to_ycbcr, parts.network)

    def train(
        self, parts: Parts, batches: Batches, guidance: Tensor | None, folder: Path, monitor: Monitor | None = None
    ) -> nn.Module:
        network = super().train(parts, batches, guidance, folder, monitor)
        _join(network, parts.config)
        return network


CMC = _CMCMethod("cmc", "the CMC encoder", Multiview, least_views=1, views=1, check=_check)
