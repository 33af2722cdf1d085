"""`run.loader` over a stream. Every rank reads all of it and keeps its share, so any number of ranks can go on."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, default_collate

from hydra_launch.errors import UsageError
from hydra_launch.pytorch import rng
from hydra_launch.training.data.fingerprint import fingerprint
from hydra_launch.training.data.loader import InnerLoader, Sharing, check_options, unchanged
from hydra_launch.training.data.own_state import OwnState
from hydra_launch.training.data.replay import Astray, Pace

_MARK_SHARE = 1 / 200  # of the time, which goes into asking the stream where it is


@dataclass(frozen=True)
class Mark:
    """A place in a pass, the stream's own state there, and a fingerprint of the `size` samples that follow."""

    sample: int
    state: list[Any] | None
    size: int
    fingerprint: str


@dataclass(frozen=True)
class Order:
    """For one pass, from a count of samples on. The stream is read from the mark, and else from its start."""

    seed: int
    sample: int = 0
    mark: Mark | None = None
    is_checked: bool = True
    patience: float = math.inf


class Delivery(NamedTuple):
    batch: Any
    size: int  # over all ranks
    mark: Mark | None  # of its start, now and then


class _Block(NamedTuple):
    start: int
    samples: list[Any]
    mark: Mark | None


class StreamLoader:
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
        check_options(batch_size, sharing, options)
        if shuffle:
            raise UsageError("run.loader cannot shuffle a stream. Leave out shuffle=True, and have the stream do it.")
        self.dataset, self.batch_size, self.sharing = dataset, batch_size, sharing
        self._drop_last, self._collate = drop_last, collate_fn or default_collate
        # Several workers would each read it all, or take turns in an order that depends on their number.
        workers = min(options.get("num_workers", 0), 1)
        self._options: dict[str, Any] = {**options, "num_workers": workers, "persistent_workers": False}

    def __iter__(self) -> Iterator[Any]:
        return self.sharing.open_pass(self)

    def read(self, order: Order) -> Iterator[Delivery]:
        share = self.sharing.rank, self.sharing.world_size
        reader = _Reader(self.dataset, order, self.batch_size, share, self._drop_last, self._collate)
        return iter(InnerLoader(reader, None, collate_fn=unchanged, generator=torch.Generator(), **self._options))


@dataclass(eq=False)
class _Reader(IterableDataset[Delivery]):
    """Runs in the worker, if there is one."""

    stream: Any
    order: Order
    batch_size: int
    share: tuple[int, int]  # the rank, and how many there are
    drop_last: bool
    collate: Callable[[list[Any]], Any]

    def __iter__(self) -> Iterator[Delivery]:
        rank, world_size = self.share
        blocks = (block for block in self._blocks() if len(block.samples) == self.batch_size or not self.drop_last)
        block = next(blocks, None)
        while block:
            samples, following = block.samples, next(blocks, None)
            # A last batch too small to give each rank a sample joins the one before.
            if following and len(following.samples) < world_size:
                samples, following = samples + following.samples, None
            with self._seeded(block.start, rank):
                batch = self.collate(samples[rank % len(samples) :: world_size])
            yield Delivery(batch, len(samples), block.mark)
            block = following

    def _blocks(self) -> Iterator[_Block]:
        """Global batches, from the order's sample on."""
        order, own, marker = self.order, OwnState(self.stream), _Marker()
        at, expected = (order.mark.sample, order.mark) if order.mark else (0, None)
        first, pace = at, Pace(order.sample - at, order.patience)
        with self._seeded():
            own.load((expected and expected.state) or [])
            samples = iter(self.stream)
        while True:
            is_skipped = at < order.sample
            size = (
                min(expected.size if expected else self.batch_size, order.sample - at)
                if is_skipped
                else self.batch_size
            )
            wants_mark = at == 0 or (bool(own.parts) and not is_skipped and marker.is_due())
            state = marker.timed(own.take) if wants_mark and at else None
            with self._seeded(at):
                block = list(islice(samples, size))
            is_wrong = (expected and _glance(block) != expected.fingerprint) or (is_skipped and not block)
            if order.is_checked and is_wrong:
                raise Astray
            if not block:
                return
            if is_skipped:
                pace.check(at + len(block) - first)
            else:
                yield _Block(
                    at, block, Mark(at, state, len(block), marker.timed(_glance, block)) if wants_mark else None
                )
            at, expected = at + len(block), None

    @contextlib.contextmanager
    def _seeded(self, *place: int) -> Iterator[None]:
        with rng.cpu_state_kept():
            rng.seed_cpu(rng.derive(self.order.seed, *place))
            yield


def _glance(samples: list[Any]) -> str:
    return fingerprint([len(samples), samples[:4], samples[-4:]])


class _Marker:
    """Makes marks as often as costs next to nothing."""

    def __init__(self) -> None:
        self._next = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def timed(self, work: Callable[..., Any], *arguments: Any) -> Any:
        began = time.monotonic()
        result = work(*arguments)
        self._next = max(self._next, began) + (time.monotonic() - began) / _MARK_SHARE
        return result
