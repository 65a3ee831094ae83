"""The MRI modality: the functions that the rest of medkdu calls on volumes."""

import numpy as np

from medkdu.data.preprocessing import Modality
from medkdu.images.mri.layouts import load_cohort
from medkdu.images.mri.steps import steps
from medkdu.images.mri.transforms import augmentation
from medkdu.images.mri.volumes import load


def picture(view: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return an axial slice of each channel, side by side and with left on the left.

    A box can miss the middle, so the slice is the most central of those where the view changed.
    """
    change = np.abs(view - original).sum((0, 1, 2))
    touched = np.flatnonzero(change >= change.max() / 4)
    height = touched[np.abs(touched - len(change) // 2).argmin()]
    return np.hstack([np.rot90(channel[:, :, height]) for channel in view])


MODALITY = Modality(
    load_cohort=load_cohort,
    load=load,
    steps=steps,
    version=1,
    augmentation=augmentation,
    picture=picture,
)
