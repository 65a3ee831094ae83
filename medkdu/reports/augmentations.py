"""A recipe's augmentations in words, for the methods of a paper."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from medkdu.data.augmentation import Transform
from medkdu.images.modalities import modality_named
from medkdu.plugins import is_own
from medkdu.recipe.schema import Config
from medkdu.reports.findings import counted

# Each of medkdu's transforms, by the name of its class.
_WORDS: dict[str, Callable[[Any], str]] = {
    "Cutout": lambda t: f"blanking a box of {_percent(t.fraction)} of each side",
    "Mirror": lambda t: "swapping left and right",
    "Shift": lambda t: f"shifting by up to {counted(t.voxels, 'voxel')} along each axis",
    "Crop": lambda t: f"cropping to at least {_percent(t.scale)} of the volume, and enlarging the crop",
    "Contrast": lambda t: f"a gamma correction with an exponent from {_either_way(t.log_gamma)}",
    "Shading": lambda t: f"a smooth bias field with a gain from {_either_way(t.log_gain)}",
    "Blur": lambda t: f"blurring or sharpening, by moving each voxel up to {_percent(t.amount)} toward its neighbours",
    "RandomResizedCrop": lambda t: (
        f"cropping to between {_percent(t.scale[0])} and {_percent(t.scale[1])} of the area, at an aspect ratio from "
        f"{t.ratio[0]:.2g} to {t.ratio[1]:.2g}, and resizing the crop"
    ),
    "RandomHorizontalFlip": lambda t: "flipping left and right",
    "RandomVerticalFlip": lambda t: "flipping upside down",
    "RandomRotation": lambda t: f"rotating by up to {t.degrees:g}° either way",
    "ColorJitter": lambda t: (
        f"changing the brightness, contrast and saturation by up to {_percent(t.brightness)}, {_percent(t.contrast)} "
        f"and {_percent(t.saturation)}, and the hue by up to {t.hue:g} of a turn"
    ),
    "RandomGrayscale": lambda t: "turning to grey",
}


def transforms_in_words(config: Config) -> list[str]:
    """Return a phrase for each transform, in their order. One of another library or the user's goes by its name."""
    phrases = []
    for entry in config.augment:
        ((name, options),) = entry.items()
        if is_own(name):
            phrases.append(f"the transform {with_options(name, options)}")
        elif _is_torchios(name, config):
            phrases.append(f"TorchIO's {with_options(name, options)}")
        else:
            alone = config.model_copy(update={"augment": (entry,)})
            phrases += map(_in_words, modality_named(config.modality).augmentation(alone).batched)
    return phrases


def uses_torchio(config: Config) -> bool:
    names = [name for entry in config.augment for name in entry]
    return any(name.startswith("torchio") or _is_torchios(name, config) for name in names)


def _is_torchios(name: str, config: Config) -> bool:
    """A recipe for volumes can name TorchIO's transforms as it does medkdu's."""
    return config.traits.is_volume and not is_own(name) and name.casefold() not in map(str.casefold, _WORDS)


def _in_words(transform: Transform) -> str:
    chance = f" (with probability {transform.p:g})" if transform.p < 1 else ""
    return _WORDS[type(transform).__name__](transform) + chance


def with_options(name: str, options: Mapping[str, Any]) -> str:
    """Return a transform or a probe with its arguments, as in "RandomAffine (scales 0.9/1.1)"."""
    arguments = []
    for key, value in options.items():
        arguments.append(f"{key} {'/'.join(map(str, value)) if isinstance(value, list | tuple) else value}")
    return f"{name} ({', '.join(arguments)})" if arguments else name


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _either_way(logarithm: float) -> str:
    return f"{math.exp(-logarithm):.2f} to {math.exp(logarithm):.2f}"
