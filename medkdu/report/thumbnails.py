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
    """Of a cached image: (C, H, W) in 8 bits, or (1, X, Y, Z)."""
    if stored.ndim == 4:
        low, high = stored.min(), np.percentile(stored[0, ::2, ::2, ::2], 99.5)
        slices = [((x - low) / max(high - low, 1e-6) * 255).clip(0, 255).astype(np.uint8) for x in cuts(stored[0])]
        tallest = max(map(len, slices))
        stored = np.hstack(
            [np.pad(x, (((tallest - len(x)) // 2, (tallest - len(x) + 1) // 2), (0, 0))) for x in slices]
        )[None]
    picture, buffer = Image.fromarray(stored[0] if len(stored) == 1 else stored.transpose(1, 2, 0)), io.BytesIO()
    picture.thumbnail((4 * _HEIGHT, _HEIGHT))
    picture.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
