"""GLoRIA's image encoder (Huang et al., 2021), from its official checkpoint and without its package."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from medkdu.data.cohort import Cohort
from medkdu.errors import InputError
from medkdu.images.pictures import resize
from medkdu.networks.torch_files import read_state_dict
from medkdu.priors.pretrained import PretrainedPrior
from medkdu.recipe.schema import Config

_PREFIX = "gloria.img_encoder.model."
_CHEXPERT_MEAN = 0.5024
_CHEXPERT_STD = 0.2898


class GloriaPrior(PretrainedPrior):
    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        if config.prior.path is None:
            raise InputError(
                "prior.kind=gloria needs GLoRIA's checkpoint. Add prior.path=FILE, or choose another prior.kind."
            )
        self.network = nn.Sequential(
            nn.Upsample((299, 299), mode="bilinear", align_corners=True), _backbone(config.prior.path)
        )
        self.preprocess = paper_preprocess if config.prior.paper_input else preprocess
        self.warnings.append(
            "GLoRIA was trained on CheXpert's training images with their reports, which name the findings. So this is "
            "weak supervision, and a score on any of those images is too good."
        )


def _backbone(path: Path) -> nn.Module:
    from torchvision.models import resnet18, resnet50

    weights = {name: x for name, x in read_state_dict(path, _PREFIX).items() if not name.startswith("fc.")}
    network = resnet50() if "layer1.0.conv3.weight" in weights else resnet18()
    network.fc = nn.Identity()
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{path}: there is no ResNet18 or ResNet50 under {_PREFIX}. Give GLoRIA's checkpoint."
        ) from error
    return network


def paper_preprocess(pixels: np.ndarray) -> Tensor:
    """As the code of Kernel Decoupled Uniformity feeds GLoRIA: squeezed to 224 × 224, and standardised."""
    image = torch.from_numpy(resize(pixels, (224, 224), crop=False)) / 255
    return ((image - _CHEXPERT_MEAN) / _CHEXPERT_STD).expand(3, -1, -1)


def preprocess(pixels: np.ndarray) -> Tensor:
    """As GLoRIA was trained: the long side to 256 by area averaging, zeros to a square, the middle 224, and -1..1."""
    image, longest = torch.from_numpy(pixels), max(pixels.shape[1:])
    height, width = (max(1, side * 256 // longest) for side in pixels.shape[1:])
    image = _areas(image.shape[1], height) @ image @ _areas(image.shape[2], width).T
    left, top = (256 - width) // 2, (256 - height) // 2
    image = pad(image, (left, 256 - width - left, top, 256 - height - top))
    return (2 * image[:, 16:240, 16:240] - 1).expand(3, -1, -1)


def _areas(side: int, size: int) -> Tensor:
    """(size, side): how much of each new pixel each old one covers."""
    edges, old = torch.arange(size + 1.0)[:, None] * side / size, torch.arange(side)
    return (edges[1:].minimum(old + 1) - edges[:-1].maximum(old)).clamp_min(0) * size / side
