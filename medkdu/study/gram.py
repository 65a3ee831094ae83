"""Inner products of a cohort's volumes, a slab of voxels at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

_VALUES_AT_ONCE = 2**25


def gram_matrix(read: Callable[[int, slice], np.ndarray], count: int, size: int, device: torch.device) -> np.ndarray:
    """`read(row, voxels)` gives some of a scan's `size` voxels. Centring cancels most digits, so sums are in fp64."""
    if device.type != "cuda":  # MPS has no fp64
        gram = np.zeros((count, count))
        for slab in _slabs(read, count, size):
            gram += slab @ slab.T
        return gram
    total = torch.zeros(count, count, dtype=torch.float64, device=device)
    for slab in _slabs(read, count, size):
        values = torch.from_numpy(slab).to(device)
        total.addmm_(values, values.T)
    return total.cpu().numpy()


def _slabs(read: Callable[[int, slice], np.ndarray], count: int, size: int) -> Iterator[np.ndarray]:
    """Each slab opens every scan's file, so a large cohort's slabs are as large as its Gram matrix."""
    width = max(count, _VALUES_AT_ONCE // count)
    for start in range(0, size, width):
        voxels = slice(start, min(start + width, size))
        slab = np.empty((count, voxels.stop - start))
        for row in range(count):
            slab[row] = read(row, voxels)
        yield slab
