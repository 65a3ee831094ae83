"""One augmentation at several strengths, with the rest of the recipe's left as they are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from medkdu.data.augmentation import Augmentation
from medkdu.errors import InputError
from medkdu.images.modalities import modality_named
from medkdu.recipe.schema import Config

Entry = dict[str, dict[str, Any]]


def entries(kind: str, config: Config) -> dict[float, Entry]:
    """Strength, weakest first -> the recipe's entry for it."""
    make: dict[str, tuple[tuple[float, ...], Callable[[float], Entry]]] = {}
    make["cutout"] = (0.1, 0.25, 0.4, 0.55, 0.7), lambda x: {"Cutout": {"fraction": x}}
    if config.traits.is_volume:
        make["crop"] = (0.1, 0.25, 0.4, 0.55, 0.7), lambda x: {"Crop": {"scale": round(1 - x, 2)}}
        make["colour"] = (0.1, 0.2, 0.4, 0.7, 1.0), lambda x: {"Contrast": {"log_gamma": x}}
    else:
        make["crop"] = (0.1, 0.3, 0.5, 0.75, 0.92), lambda x: {"RandomResizedCrop": {"scale": [round(1 - x, 2), 1]}}
        jitter = ("brightness", "contrast", "saturation")
        make["colour"] = (0.1, 0.2, 0.4, 0.7, 1.0), lambda x: {"ColorJitter": dict.fromkeys(jitter, x) | {"hue": x / 4}}
    if kind not in make:
        raise InputError(f'"{kind}" is no strength to sweep. Choose from: {", ".join(make)}.')
    return {strength: make[kind][1](strength) for strength in make[kind][0]}


def changed(config: Config, augmentation: Augmentation, entry: Entry) -> Augmentation:
    """The entry takes the place of the transform of its kind, or else comes last."""
    (new,) = modality_named(config.modality).augmentation(config.model_copy(update={"augment": (entry,)})).batched
    transforms = [new if type(old) is type(new) else old for old in augmentation.batched]
    return replace(augmentation, batched=tuple(transforms if new in transforms else [*transforms, new]))
