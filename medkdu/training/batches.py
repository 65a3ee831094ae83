"""Batches of augmented views, and their loading. Order and augmentation follow from seed, epoch, sample and view."""

import math
import multiprocessing
import signal
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from medkdu.data.augmentation import Augmentation
from medkdu.data.scans import Scans, as_float
from medkdu.devices import to_device
from medkdu.seeds import generator, seeded, uniforms
from medkdu.training import distributed
from medkdu.training.hardware import Hardware
from medkdu.training.memory import workers_that_fit

# A batch's epoch and rows.
Key = tuple[int, list[int]]

_BYTES_COPIED_AT_ONCE = 2**27

_PARTNERS = 5

# With these a scheduler warns a job that it will be stopped.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass(frozen=True)
class Batches(Dataset[tuple[Tensor, Key]]):
    """The batches of one training, each with `views` augmented views of every sample.

    Every batch is full, since the loss depends on its size. What is left over changes each epoch. `partners` has some
    rows for each scan. With it, every scan in a batch is followed by one of its partners.
    """

    scans: Scans
    batch_size: int
    seed: int
    views: int = 1
    augmentation: Augmentation = field(default_factory=Augmentation)
    partners: np.ndarray | None = None

    @property
    def steps(self) -> int:
        """The number of batches in an epoch."""
        return max(1, len(self.scans) // self.batch_size)

    @property
    def shard_size(self) -> int:
        """The most samples that one process gets of a batch."""
        return math.ceil(min(self.batch_size, len(self.scans)) / distributed.world_size())

    @property
    def loaded_bytes(self) -> int:
        """The size of one batch, as the loaders of all processes hand it over."""
        if self.augmentation.first is None:
            return self.batch_size * self.scans.image_bytes
        return self.batch_size * self.views * math.prod(self.scans.shape) * torch.float32.itemsize

    def rows(self, epoch: int) -> list[list[int]]:
        """Return the rows of each batch of an epoch."""
        order = torch.randperm(len(self.scans), generator=generator(self.seed, "order", epoch))
        batches = [batch.tolist() for batch in order.split(self.batch_size)[: self.steps]]
        return batches if self.partners is None else [self._paired(rows, self.partners, epoch) for rows in batches]

    def _paired(self, rows: list[int], partners: np.ndarray, epoch: int) -> list[int]:
        draws = uniforms(self.scans.keys[rows], 1, self.seed, epoch, "partner")[:, 0]
        chosen = (draws * partners.shape[1]).astype(int)
        pairs = np.column_stack([rows, partners[rows, chosen]])
        without_repeats = list(dict.fromkeys(pairs.ravel().tolist()))
        return without_repeats[: len(rows)]

    def __getitem__(self, key: Key) -> tuple[Tensor, Key]:
        """Do the loader's half of a batch. Return (n, 1, ...) as stored, or (n, views, ...) if it augments too."""
        epoch, rows = key
        images = self.scans.stored(rows)
        if self.augmentation.first is None:
            return images[:, None], key
        views = None
        for sample, view in np.ndindex(len(rows), self.views):
            with seeded(self.seed, "view", epoch, self.scans.cohort.ids[rows[sample]], view):
                image = self.augmentation.first(images[sample])
            if views is None:  # only now, since a transform may crop
                views = torch.empty(len(rows), self.views, *image.shape)
            views[sample, view] = image
        assert views is not None, "no batch is empty"
        return views, key

    def augment(self, loaded: Tensor, key: Key) -> Tensor:
        """Do the device's half of a batch. Return (n, views, C, ...) as the encoder takes them."""
        epoch, rows = key
        images = as_float(loaded).expand(-1, self.views, *loaded.shape[2:]).contiguous().flatten(0, 1)
        keys = self.scans.keys[rows]
        for position, transform in enumerate(self.augmentation.batched):
            count = transform.draws + 1
            draws = [uniforms(keys, count, self.seed, epoch, view, position) for view in range(self.views)]
            images = transform(images, np.stack(draws, axis=1).reshape(-1, count))
        return self.scans.finish(images, np.repeat(rows, self.views)).unflatten(0, (len(rows), self.views))

    def draw(self, epoch: int, rows: list[int]) -> Tensor:
        """Return the views of these rows, made on the host and without a loader."""
        return self.augment(*self[epoch, rows])

    def two_samples(self) -> Tensor:
        """Return the views of the smallest batch that a network can be tried on."""
        return self.draw(0, [0, len(self.scans) - 1])

    def _keys(self, steps: range) -> Iterator[Key]:
        """Yield each step's epoch and rows."""
        for epoch, numbers in groupby(steps, lambda step: step // self.steps):
            rows = self.rows(epoch)
            yield from ((epoch, rows[number % self.steps]) for number in numbers)

    def load(
        self, steps: range, hardware: Hardware, spare_bytes: float = 0
    ) -> Generator[tuple[Tensor, list[int]], None, None]:
        """Yield for each step this process's shard of the views, and the rows of the whole batch.

        A cohort of at most `spare_bytes` is kept on the device, unless the loader has to augment it.
        """
        own_keys = ((epoch, rows[distributed.local_shard(len(rows))]) for epoch, rows in self._keys(steps))
        fits = len(self.scans) * self.scans.image_bytes <= spare_bytes
        read = self._from_device if fits and self.augmentation.first is None else self._from_loader
        with closing(read(own_keys, hardware)) as batches:
            for (loaded, key), (_, rows) in zip(batches, self._keys(steps), strict=True):
                yield self.augment(loaded, key), rows

    def _from_device(self, keys: Iterator[Key], hardware: Hardware) -> Generator[tuple[Tensor, Key], None, None]:
        scans = self.scans
        cohort = scans.stored([]).new_empty(len(scans), 1, *scans.shape, device=hardware.device)
        at_once = max(1, _BYTES_COPIED_AT_ONCE // scans.image_bytes)
        for start in range(0, len(scans), at_once):
            stop = min(start + at_once, len(scans))
            cohort[start:stop, 0].copy_(scans.stored(range(start, stop)))
        for epoch, rows in keys:
            yield cohort.index_select(0, to_device(torch.tensor(rows), hardware.device)), (epoch, rows)

    def _from_loader(self, keys: Iterator[Key], hardware: Hardware) -> Generator[tuple[Tensor, Key], None, None]:
        workers = workers_that_fit(hardware.workers, self.loaded_bytes)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            # A full-size batch is 1 GiB, so each worker keeps only one ready.
            prefetch_factor=1 if workers else None,
            pin_memory=hardware.device.type == "cuda",
            generator=torch.Generator(),
            worker_init_fn=_ignore_stop_signals,
        )
        with _iterating(loader) as batches:
            for loaded, key in batches:
                yield to_device(loaded, hardware.device), key


@contextmanager
def _iterating(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """Iterate, and end the workers on any way out. They ignore SIGTERM, so Python would wait for ever at its exit."""
    others = set(multiprocessing.active_children())
    batches = iter(loader)
    workers = set(multiprocessing.active_children()) - others
    try:
        yield batches
    finally:
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]
        for worker in workers:  # those that are stuck in a transform
            worker.kill()
            worker.join()


def _ignore_stop_signals(_worker: int) -> None:
    """Let a loader process outlive the step that is under way. It gets the job's signals too."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def partners_across_sites(prior: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return (n, up to 5): for each scan, the rows that are nearest in the prior among those of other sites."""
    from sklearn.neighbors import NearestNeighbors

    names, sizes = np.unique(sites, return_counts=True)
    partners = np.empty((len(sites), min(_PARTNERS, len(sites) - sizes.max())), int)
    for name in names:
        others = np.flatnonzero(sites != name)
        search = NearestNeighbors(n_neighbors=partners.shape[1]).fit(prior[others])
        _, nearest = search.kneighbors(prior[sites == name])
        partners[sites == name] = others[nearest]
    return partners
