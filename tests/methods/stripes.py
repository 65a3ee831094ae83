"""Pictures that every method can learn from in seconds."""

import numpy as np


def write_stripes(root, coloured=False, brightness=(0.3, 0.7)):
    """Stripes whose direction is the class, under noise and a random brightness. In colour, each has its own tint."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[:16, :16]
    labels = np.arange(384) % 4
    waves = np.stack([np.sin([x, y, x + y, x - y][label] * 0.6 + random.uniform(0, 7)) for label in labels])
    level = random.uniform(*brightness, (384, 1, 1, 1))
    noise = random.normal(0, 0.03, (384, 16, 16, 1))
    tint = random.uniform(0, 1.5, (384, 1, 1, 3)) if coloured else 1
    images = level + 0.2 * waves[..., None] * tint + noise

    arrays = {}
    for split, rows in (("train", slice(256)), ("test", slice(256, None))):
        arrays |= {f"x_{split}": images[rows].clip(0, 1), f"y_{split}": labels[rows]}
    root.mkdir(parents=True, exist_ok=True)
    np.savez(root / "stripes.npz", **arrays)
    return root
