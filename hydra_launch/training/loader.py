"""`run.loader`: batches that depend on the seed, the epoch and the sample, and on nothing else."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from hydra_launch.errors import UsageError
from hydra_launch.pytorch import rng

Order = tuple[int, list[int]]  # the pass's seed, and one rank's samples of one batch


class Loader:
    """Deals each global batch out among the ranks. Every sample comes once a pass."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool,
        drop_last: bool,
        rank: int,
        world_size: int,
        moment: Callable[[], tuple[int, ...]],
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        """`moment` tells one pass from another, in the same way on every attempt."""
        if isinstance(dataset, IterableDataset) or options.keys() & {"sampler", "batch_sampler", "generator"}:
            raise UsageError(
                "run.loader picks the samples itself. For other orders, give run.steps your own DataLoader."
            )
        if min(batch_size, len(dataset)) < world_size:
            raise UsageError(
                f"run.loader cannot share {min(batch_size, len(dataset))} samples among {world_size} ranks."
            )
        self.dataset, self.batch_size = dataset, batch_size
        self._shuffle, self._rank, self._world_size, self._moment = shuffle, rank, world_size, moment
        self._size = len(dataset) - (len(dataset) % batch_size if drop_last else 0)
        self._last_pass: tuple[tuple[int, ...], int] = ((), 0)
        self._orders = _Orders()
        self._batches = DataLoader(
            _Batches(dataset, collate_fn or default_collate),
            batch_size=None,
            sampler=self._orders,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or it would draw from the global one
            **options,
        )

    def __len__(self) -> int:
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        moment, (before, repeats) = self._moment(), self._last_pass
        self._last_pass = moment, repeats + 1 if moment == before else 0
        yield from self.from_sample(0, rng.derive(*self._last_pass))

    def remaining(self, sample: int) -> int:
        return len(self._starts(sample))

    def from_sample(self, sample: int, seed: int) -> Iterator[Any]:
        """One pass, from a count of global samples on. Nothing before it is loaded."""
        self._orders.source = lambda: self._deal(sample, seed)
        return iter(self._batches)

    def _starts(self, sample: int) -> range:
        starts = range(sample, self._size, self.batch_size)
        # A last batch too small to give each rank a sample joins the one before.
        return starts[:-1] if len(starts) > 1 and self._size - starts[-1] < self._world_size else starts

    def _deal(self, sample: int, seed: int) -> Iterator[Order]:
        count, starts = len(self.dataset), self._starts(sample)
        order = np.random.default_rng(seed).permutation(count) if self._shuffle else np.arange(count)
        for start in starts:
            batch = order[start : self._size if start == starts[-1] else start + self.batch_size]
            # Only a resume on more ranks than there are samples left makes the modulo count.
            yield seed, batch[self._rank % len(batch) :: self._world_size].tolist()


class _Orders:
    source: Callable[[], Iterator[Order]]

    def __iter__(self) -> Iterator[Order]:
        return self.source()


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    def __getitem__(self, order: Order) -> Any:
        seed, indices = order
        with rng.cpu_state_kept():
            samples = []
            for index in indices:
                rng.seed_cpu((seed + index * 0x9E3779B1) % 2**32)
                samples.append(self.dataset[index])
            return self._collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch
