"""Small pictures of scans, as data URIs."""

import base64
import io

import numpy as np
from PIL import Image

_HEIGHT = 96


def cuts(volume: np.ndarray, at: tuple[int, ...] | None = None) -> list[np.ndarray]:
    """Sagittal, coronal and axial slices of an RAS volume, upright and with left on the left."""
    at = at or tuple(side // 2 for side in volume.shape)
    return [np.rot90(volume.take(place, axis)) for axis, place in enumerate(at)]


def thumbnail(stored: np.ndarray) -> str:
    return data_uri(jpeg(stored))


def data_uri(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def jpeg(stored: np.ndarray) -> bytes:
    """Return a cached image as a JPEG. That is (C, H, W) in 8 bits, or (C, X, Y, Z), which gets a strip a channel."""
    if stored.ndim == 4:
        picture = Image.fromarray(np.vstack([_strip(volume) for volume in stored]))
        picture.thumbnail((4 * _HEIGHT, len(stored) * _HEIGHT))
    else:
        picture = Image.fromarray(stored[0] if len(stored) == 1 else stored.transpose(1, 2, 0))
        picture.thumbnail((4 * _HEIGHT, _HEIGHT))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def _strip(volume: np.ndarray) -> np.ndarray:
    """Return the three middle slices side by side, in 8 bits."""
    low = volume.min()
    high = np.percentile(volume[::2, ::2, ::2], 99.5)
    slices = [((cut - low) / max(high - low, 1e-6) * 255).clip(0, 255).astype(np.uint8) for cut in cuts(volume)]
    tallest = max(map(len, slices))
    padded = []
    for cut in slices:
        above = (tallest - len(cut)) // 2
        padded.append(np.pad(cut, ((above, tallest - len(cut) - above), (0, 0))))
    return np.hstack(padded)
