"""What a model's training scans are like, and how far from them a new scan may be.

Past the bounds lie noise, another modality, and values on another scale. They are far outside the training scans, since
a scan from a new hospital must pass. One that is only unusual is flagged by `Encoder.strangeness`.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import binary_erosion, gaussian_filter
from torch import nn
from torch.nn.functional import interpolate

from medkdu import upgrade
from medkdu.data.scans import Scans, pooled
from medkdu.evaluation.confounds import Harmoniser
from medkdu.evaluation.failures import unlikeness, usual_limit
from medkdu.files import read_tensors, write_tensors
from medkdu.recipe.schema import Config

FILE = "reference.safetensors"
# A scan is compared with the mean training image as so many block means.
COARSE = 2048

_SCANS_FOR_TEMPLATE = 1000
_SCANS_MEASURED = 300
_LONGEST_SIDE = 48
# The rim of a volume's tissue, and the width of its shading, as a share of a side.
_RIM = 0.07
_FEWEST_VOXELS_INSIDE = 500
# Where the training scans correlate less than this with their mean, a low correlation says nothing.
_ALIKE = 0.25
_SHARE_OF_LIKENESS = 0.45
_LEAST_INSIDE = 0.1
_ROUGH = 0.3

# The suffixes by which BIDS names a volume's contrast. A bare T1 or T2 may be a visit.
_SUFFIX = re.compile(r"(?<![a-z0-9])(t1w|t2w|t2starw|flair|pdw|dwi|bold|pet)\.")


def write_reference(folder: Path, scans: Scans, features: np.ndarray, network: nn.Module, config: Config) -> None:
    """Store what these training scans, and the network's features of them, are like."""
    some = scans.sample(_SCANS_FOR_TEMPLATE)
    template = sum((some.plain([row]) for row in range(len(some))), torch.zeros(())) / len(some)
    cached_channels = template[:, : scans.shape[0]]
    mean = features.mean(0)
    spread = features.std(0)
    distances = (
        unlikeness(some.coarse(COARSE), pooled(cached_channels, COARSE)[0]),
        feature_distance(features, mean, spread),
    )
    reference = {
        "template": template[0].numpy(),
        "template_features": template_features(network, template[0].numpy()),
        "mean": mean,
        "spread": spread,
        "within_sites": Harmoniser.fit("", features, scans.cohort.sites).spread,
        "limits": np.array([max(usual_limit(own), np.quantile(own, 0.99)) for own in distances]),
        **fit_bounds(scans, template[0].numpy(), len(some), config),
    }
    write_tensors(folder / FILE, reference, {})


def feature_distance(features: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return the mean squared z-score. A unit that was nearly silent in training does not get to decide alone."""
    return np.square((features - mean) / (spread + 0.1 * spread.mean() + 1e-12)).mean(1)


@torch.no_grad()
def template_features(network: nn.Module, template: np.ndarray) -> np.ndarray:
    """Return the features of the mean training image, by which a changed network is noticed."""
    return network.cpu().eval()(torch.tensor(template)[None])[0].numpy()


class _Measures(NamedTuple):
    """How one image looks. Each has a value for each channel.

    Attributes:
        likeness: The correlation with the mean training image.
        inside: The same within a volume's tissue and without its shading, where contrasts differ. Or NaN.
        roughness: One minus the correlation of neighbouring voxels: near 0 for anatomy, and near 1 for noise.
        spread: The standard deviation.
    """

    likeness: np.ndarray
    inside: np.ndarray
    roughness: np.ndarray
    spread: np.ndarray


def fit_bounds(scans: Scans, template: np.ndarray, count: int, config: Config) -> dict[str, np.ndarray]:
    """Return the bounds of these training scans. `template` is the mean of `count` of them, as `sample` takes them."""
    some, colours = scans.sample(_SCANS_MEASURED), config.colours
    measured = []
    for row in range(len(some)):
        image = some[row].numpy()[:colours]
        # A new scan has no share in the mean, so neither may this one.
        measured.append(_measure(image, count * template[:colours] - image))
    likeness, inside, roughness, spread = np.stack(measured, axis=1)
    least_likeness = np.quantile(likeness, 0.01, axis=0)
    # Natural images need not look alike, and a picture's exposure varies more than a volume's units.
    is_alike = (least_likeness > _ALIKE) & (not config.traits.benchmark)
    slack = 2 if config.traits.is_volume else 5
    return {
        "least_likeness": np.where(is_alike, _SHARE_OF_LIKENESS * least_likeness, -1),
        "least_inside": np.where(np.quantile(inside, 0.01, axis=0) > 4 * _LEAST_INSIDE, _LEAST_INSIDE, -1),
        "most_roughness": np.maximum(1.5 * roughness.max(0), _ROUGH),
        "spreads": np.stack([spread.min(0) / slack, spread.max(0) * slack]),
    }


def read_reference(folder: Path, config: Config) -> dict[str, np.ndarray]:
    has_units = config.traits.is_volume and config.image.normalise == "none"
    return upgrade.reference(read_tensors(folder / FILE)[0], config.colours, not config.traits.benchmark, has_units)


def out_of_bounds(image: np.ndarray, bounds: Mapping[str, np.ndarray], colours: int) -> str:
    """Return why a model cannot answer for this input of its network, or ""."""
    own = _measure(image[:colours], bounds["template"][:colours])
    low, high = bounds["spreads"]
    if (own.roughness > bounds["most_roughness"]).any():
        return "it looks like noise, and the training scans did not. Check the file."
    if (own.likeness < bounds["least_likeness"]).any():
        return (
            f"it does not look like the training scans: its correlation with their mean is {own.likeness.min():.2f}. "
            "Give the same modality, body part and orientation."
        )
    if (own.inside < bounds["least_inside"]).any():
        return "its tissues have another contrast than the training scans'. Give the same modality, aligned like them."
    if ((own.spread < low) | (own.spread > high)).any():
        size = "larger" if (own.spread > high).any() else "smaller"
        return f"its values are on a far {size} scale than the training scans'. Give it in their units."
    return ""


def suffixes_of(paths: Iterable[str | Path]) -> list[str]:
    """Return the contrasts that these files are named for, such as t1w. If one name has none, there are none."""
    found = [_SUFFIX.search(Path(path).name.lower()) for path in paths]
    return sorted({match[1] for match in found if match}) if all(found) else []


def _measure(image: np.ndarray, template: np.ndarray) -> _Measures:
    """Measure an image against the template. Both are (C, ...), and the template's scale does not matter."""
    axes = tuple(range(1, image.ndim))
    variance = image.var(axes, dtype=float)
    steps = np.mean([np.square(np.diff(image, axis=axis), dtype=float).mean(axes) for axis in axes], axis=0)
    pairs = list(zip(_shrunk(image), _shrunk(template), strict=True))
    return _Measures(
        likeness=np.array([_correlation(own, typical) for own, typical in pairs]),
        inside=np.array([_correlation_inside(own, typical) for own, typical in pairs]),
        roughness=steps / (2 * variance).clip(1e-30),
        spread=np.sqrt(variance),
    )


def _shrunk(image: np.ndarray) -> np.ndarray:
    sides = [min(side, _LONGEST_SIDE) for side in image.shape[1:]]
    return interpolate(torch.tensor(image)[None], sides, mode="area")[0].double().numpy()


def _correlation(own: np.ndarray, typical: np.ndarray) -> float:
    return float(1 - unlikeness(own.reshape(1, -1), typical.ravel())[0])


def _correlation_inside(own: np.ndarray, typical: np.ndarray) -> float:
    """Correlate two volumes within their tissue, since any two brains correlate by their outline alone."""
    rim = max(1, round(_RIM * max(own.shape)))
    inside = binary_erosion(typical > typical.mean(), iterations=rim)
    if own.ndim < 3 or inside.sum() < _FEWEST_VOXELS_INSIDE:
        return np.nan
    weights = gaussian_filter(inside.astype(float), rim)[inside]
    details = [each[inside] - gaussian_filter(each * inside, rim)[inside] / weights for each in (own, typical)]
    return _correlation(*details)
