"""Passes over the sources whose insides are known: a `range`, and what `run.loader` returns."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hydra_launch.errors import UsageError
from hydra_launch.training.data.fingerprint import fingerprint
from hydra_launch.training.data.loader import Loader
from hydra_launch.training.data.passes import Bookmark, Pass, Surroundings
from hydra_launch.training.data.replay import Astray
from hydra_launch.training.data.stream import Delivery, Mark, Order, StreamLoader


def pass_over(source: Any, around: Surroundings, seed: int | None = None) -> Pass:
    """The loop's own pass comes with a `seed`. Any other takes the moment of its first batch for one."""
    if isinstance(source, range):
        return _RangePass(source, around)
    if isinstance(source, Loader):
        return _LoaderPass(source, around, seed)
    if isinstance(source, StreamLoader):
        return _StreamPass(source, around, seed)
    return Pass(source, around, is_beside=seed is None)


class _KnownPass(Pass):
    """Needs no random state, and fits any number of ranks."""

    jump_is_sure, runs_users_code = True, False

    def resized(self, saved: Bookmark, is_portable: bool) -> Bookmark:
        return replace(saved, last=None)

    def can_jump(self, saved: Bookmark) -> bool:
        return True

    def beginnings(self, saved: Bookmark) -> list[Callable[[], None]]:
        return []

    def _fetch_first(self) -> Any:
        self._is_new = False
        return self.fetch()


class _RangePass(_KnownPass):
    def begin(self) -> None:
        self.iterator = iter(self.source)

    def jump(self, saved: Bookmark, is_checked: bool) -> None:
        self.iterator, self.taken, self.has_ended = iter(self.source[saved.taken :]), saved.taken, False


class _LoaderPass(_KnownPass):
    def __init__(self, source: Loader, around: Surroundings, seed: int | None) -> None:
        super().__init__(source, around)
        self.own.parts = []  # each sample is seeded, and is fetched by its index
        self._seed, self._start = seed, Bookmark(sample=0)

    @property
    def length(self) -> int:
        return self._start.taken + self.source.remaining(self._start.sample)

    def begin(self) -> None:
        self._seed = self.source.sharing.next_seed() if self._seed is None else self._seed
        self.iterator = self.source.from_sample(self._start.sample, self._seed)

    def bookmark(self) -> Bookmark:
        sample = (self._start.sample or 0) + (self.taken - self._start.taken) * self.source.batch_size
        sample = len(self.source.dataset) if self.taken == self.length else sample
        return Bookmark(self.taken, self.has_ended, seed=self._seed, sample=sample, last=self.last)

    def adopt(self, saved: Bookmark) -> None:
        super().adopt(saved)
        self._seed = self._seed if saved.seed is None else saved.seed
        self._start = replace(saved, sample=saved.taken * self.source.batch_size) if saved.sample is None else saved

    def jump(self, saved: Bookmark, is_checked: bool) -> None:
        self.taken, self.has_ended = saved.taken, False
        # Unless the size of its batches has changed, or its last was short.
        if is_checked and saved.last and saved.sample == saved.taken * self.source.batch_size:
            again = next(self.source.from_sample(saved.sample - self.source.batch_size, self._seed))
            if fingerprint(again) != saved.last:
                raise Astray
        self.begin()


class _StreamPass(_KnownPass):
    runs_users_code = True

    def __init__(self, source: StreamLoader, around: Surroundings, seed: int | None) -> None:
        super().__init__(source, around)
        self._seed, self._sample = seed, 0
        self._marks: list[Mark] = []

    def begin(self) -> None:
        self._seed = self.source.sharing.next_seed() if self._seed is None else self._seed
        Pass.begin(self)

    def bookmark(self) -> Bookmark:
        marks = list(map(vars, self._marks))
        here = Bookmark(self.taken, self.has_ended, self._earlier, starts=self._starts)
        return replace(here, seed=self._seed, sample=self._sample, marks=marks)

    def adopt(self, saved: Bookmark) -> None:
        super().adopt(saved)
        self._seed = self._seed if saved.seed is None else saved.seed
        self._sample, self._marks = saved.sample or 0, [Mark(**mark) for mark in saved.marks]

    def can_jump(self, saved: Bookmark) -> bool:
        return len(saved.marks) > 1

    def jump(self, saved: Bookmark, is_checked: bool) -> None:
        self._go_to(saved, saved.marks[-1], is_checked, math.inf)

    def beginnings(self, saved: Bookmark) -> list[Callable[[], None]]:
        return Pass.beginnings(self, saved)

    def replay(self, saved: Bookmark, is_checked: bool, patience: float = math.inf) -> None:
        self._go_to(saved, saved.marks[0] if saved.marks else None, is_checked, patience)

    def _go_to(self, saved: Bookmark, mark: dict[str, Any] | None, is_checked: bool, patience: float) -> None:
        self.adopt(saved)
        self.taken, self.has_ended = saved.taken, False
        self._read(Order(self._seed or 0, self._sample, Mark(**mark) if mark else None, is_checked, patience))

    def _open(self) -> None:
        self._read(Order(self._seed or 0))

    def _read(self, order: Order) -> None:
        self._past.begun += 1
        self.iterator = self._unpack(self.source.read(order))

    def _iterate(self) -> Iterator[Any]:
        self._past.begun += 1
        return iter(self.source.dataset)

    def _unpack(self, deliveries: Iterator[Delivery]) -> Iterator[Any]:
        for batch, size, mark in deliveries:
            if mark and not mark.sample and not self.source.sharing.is_common(f"stream-{self._seed}", mark.fingerprint):
                raise UsageError(
                    "run.loader shares a stream among the ranks itself, but this one gives each rank other samples.\n"
                    "Give all ranks the same stream, with the same seed. Or give run.steps your own DataLoader."
                )
            if mark:
                self._marks = [*self._marks[:1], mark] if mark.sample else [mark]
            self._sample += size
            yield batch
