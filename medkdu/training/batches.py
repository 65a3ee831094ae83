"""Batches of views. Order and augmentation follow from seed, epoch, sample and view alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from medkdu.core.seeds import generator, seeded
from medkdu.data.cache import Scans
from medkdu.data.modality import Augmentation
from medkdu.training.hardware import Hardware


@dataclass(frozen=True)
class Batches(Dataset[tuple[Tensor, int]]):
    """Every batch is full, since the loss depends on its size. What is left over changes each epoch."""

    scans: Scans
    batch_size: int
    seed: int
    views: int = 1
    augmentation: Augmentation | None = None

    @property
    def steps(self) -> int:
        return max(1, len(self.scans) // self.batch_size)

    @cached_property
    def _ids(self) -> np.ndarray:
        return self.scans.cohort.ids

    def rows(self, epoch: int) -> list[list[int]]:
        order = torch.randperm(len(self.scans), generator=generator(self.seed, "order", epoch))
        return [batch.tolist() for batch in order.split(self.batch_size)[: self.steps]]

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, int]:
        epoch, row = key
        image, views = self.scans[row], []
        for view in range(self.views):
            with seeded(self.seed, "view", epoch, self._ids[row], view):
                views.append(self.augmentation(image) if self.augmentation else image)
        return torch.stack(views), row

    def load(self, epochs: range, hardware: Hardware) -> Iterator[tuple[Tensor, Tensor]]:
        """(views, rows) for every step of these epochs."""
        keys = ([(epoch, row) for row in batch] for epoch in epochs for batch in self.rows(epoch))
        yield from DataLoader(
            self,
            batch_sampler=keys,
            num_workers=hardware.workers,
            # A full-size batch is 1 GiB, so each worker keeps only one ready.
            prefetch_factor=1 if hardware.workers else None,
            pin_memory=hardware.device.type == "cuda",
            generator=torch.Generator(),
        )
