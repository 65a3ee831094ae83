"""The transforms that a recipe for pictures can name."""

from medkdu.config.documents import validate
from medkdu.config.schema import Config
from medkdu.data.augmentation import Augmentation, Cutout, Transform
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.planar.colour import ColorJitter, RandomGrayscale
from medkdu.planar.geometry import RandomHorizontalFlip, RandomResizedCrop, RandomRotation, RandomVerticalFlip

_KINDS = (
    RandomResizedCrop,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    RandomRotation,
    ColorJitter,
    RandomGrayscale,
    Cutout,
)
_NAMED: dict[str, tuple[type[Transform], ...]] = {kind.__name__: (kind,) for kind in _KINDS} | {
    # The three levels of the paper's Table 3.
    "all": (RandomResizedCrop, RandomHorizontalFlip, ColorJitter, RandomGrayscale),
    "no-colour": (RandomResizedCrop, RandomHorizontalFlip),
    "no-colour-no-crop": (RandomHorizontalFlip,),
}


def augmentation(config: Config) -> Augmentation:
    known = {name.casefold().replace("colour", "color"): kinds for name, kinds in _NAMED.items()}
    transforms = []
    for entry in config.augment:
        ((name, options),) = entry.items()
        kinds = known.get(name.casefold().replace("colour", "color"))
        if not kinds:
            raise InputError(
                f'augment: "{name}" is unknown.{did_you_mean(name, _NAMED)} Choose from: {listing(_NAMED, 20)}.'
            )
        if "size" in options:
            raise InputError(f"augment: {name} takes its size from image.shape. Remove that argument.")
        for kind in kinds:
            size = {"size": config.image.shape} if kind is RandomResizedCrop else {}
            transforms.append(validate(kind, options | size, f"augment: {name}"))
    return Augmentation(tuple(transforms))
