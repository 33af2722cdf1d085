"""`run.loader`: batches that depend on the seed, the epoch and the sample, and on nothing else."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from hydra_launch.errors import UsageError
from hydra_launch.pytorch import rng

Order = tuple[int, list[int]]  # the pass's seed, and one rank's samples of one batch


@dataclass
class Sharing:
    """What a loader needs of its run."""

    rank: int
    world_size: int
    moment: Callable[[], tuple[int, ...]]  # tells one pass from another, in the same way on every attempt
    open_pass: Callable[[Any], Iterator[Any]]  # for a pass outside `run.steps`
    is_common: Callable[[str, str], bool] = lambda name, value: True  # whether no other rank gave a name another value
    _last_pass: tuple[tuple[int, ...], int] = ((), 0)

    def next_seed(self) -> int:
        moment, (before, repeats) = self.moment(), self._last_pass
        self._last_pass = moment, repeats + 1 if moment == before else 0
        return rng.derive(*self._last_pass)


def check_options(samples: int, sharing: Sharing, options: Mapping[str, Any]) -> None:
    if options.keys() & {"sampler", "batch_sampler", "generator"}:
        raise UsageError("run.loader picks the samples itself. For other orders, give run.steps your own DataLoader.")
    if samples < sharing.world_size:
        raise UsageError(f"run.loader cannot share {samples} samples among {sharing.world_size} ranks.")


class Loader:
    """Deals each global batch out among the ranks. Every sample comes once a pass."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        sharing: Sharing,
        *,
        shuffle: bool,
        drop_last: bool,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        check_options(min(batch_size, len(dataset)), sharing, options)
        self.dataset, self.batch_size, self.sharing = dataset, batch_size, sharing
        self._shuffle, self._rank, self._world_size = shuffle, sharing.rank, sharing.world_size
        self._size = len(dataset) - (len(dataset) % batch_size if drop_last else 0)
        self._orders = _Orders()
        self._batches = InnerLoader(
            _Batches(dataset, collate_fn or default_collate),
            batch_size=None,
            sampler=self._orders,
            collate_fn=unchanged,
            generator=torch.Generator(),  # or it would draw from the global one
            **options,
        )

    def __len__(self) -> int:
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        return self.sharing.open_pass(self)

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


class InnerLoader(DataLoader[Any]):
    """Keeps torch's own `__iter__`, whose passes nobody follows."""

    __iter__ = DataLoader.__iter__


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


def unchanged(batch: Any) -> Any:
    return batch
