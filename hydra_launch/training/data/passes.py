"""One pass over any iterable: its bookmark, and the ways back to that bookmark."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from hydra_launch.checkpoint.tracked import state_digest
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import private, rng
from hydra_launch.training.data import own_state
from hydra_launch.training.data.fingerprint import fingerprint
from hydra_launch.training.data.replay import Astray, Pace

END = object()  # in place of a batch


@dataclass(frozen=True)
class Bookmark:
    """Where a pass stands. This is a permanent format: see docs/checkpoints.md."""

    taken: int = 0  # batches
    has_ended: bool = False
    earlier: int = 0  # passes over the same data
    first: str | None = None  # the fingerprint of its first batch
    random: list[rng.Captured] = field(default_factory=list)  # as it was opened, and before its first batch
    own: list[Any] = field(default_factory=list)  # the source's own state
    starts: list[list[Any]] = field(default_factory=list)  # the same, as this pass began and as the first did
    # Of `run.loader` alone:
    seed: int | None = None
    sample: int | None = None
    last: str | None = None  # the fingerprint of its latest batch, if it is beside the loop
    marks: list[dict[str, Any]] = field(default_factory=list)  # a stream's first, and its latest


@dataclass
class _Past:
    """The passes over one data set."""

    count: int = 0  # in the whole run
    begun: int = 0  # in this attempt
    first_start: list[Any] | None = None
    was_resumed: bool = False  # the latest


_pasts: dict[int, _Past] = {}


def _past_of(source: Any) -> _Past:
    # Loaders and progress bars are often made anew for each epoch.
    data = next((part.dataset for part in own_state.parts_of(source) if hasattr(part, "dataset")), source)
    if id(data) not in _pasts:
        try:
            weakref.finalize(data, _pasts.pop, id(data), None)
        except TypeError:  # a list, say, which has no memory of its passes either
            return _Past()
    return _pasts.setdefault(id(data), _Past())


@dataclass(frozen=True)
class Surroundings:
    device: torch.device
    generators: Callable[[], Sequence[Any]]  # those that are tracked


class Pass:
    """Jumps by the source's own state, and replays from the random state with which it began."""

    jump_is_sure = False  # whether it needs no fingerprint of the next batch to be trusted
    runs_users_code = True  # on its way to a bookmark

    def __init__(self, source: Any, around: Surroundings, is_beside: bool = False) -> None:
        """`is_beside` if it is not the loop's own pass."""
        self.source, self._around, self._is_beside = source, around, is_beside
        self.own = own_state.OwnState(source)
        self.iterator: Iterator[Any] | None = None
        self.taken, self.has_ended = 0, False
        self.first: str | None = None
        self.last: str | None = None
        self._past, self._earlier = _past_of(source), 0
        self._random: list[rng.Captured] = []
        self._starts: list[list[Any]] = []
        self._is_new = True  # whether nothing has been fetched since it was opened

    @property
    def length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self.source)
        return None

    def begin(self) -> None:
        past = self._past
        if past.was_resumed:
            self.own.forget_what_was_loaded()
        self._earlier, past.count, past.was_resumed = past.count, past.count + 1, False
        self._random = [self.capture_random()]
        start = self.own.take_around(self._open)
        past.first_start = start if past.first_start is None else past.first_start
        self._starts = [start, past.first_start] if start and self._earlier else [start]

    def fetch(self) -> Any:
        """The next batch, or END."""
        if self._is_new:
            return self._fetch_first()
        batch = END if self.has_ended else next(self.iterator, END)  # type: ignore[arg-type]
        if batch is END:
            self.has_ended = True
        else:
            self.taken += 1
        return batch

    def fingerprint_after(self, batch: Any) -> str:
        """Of a batch that has just been fetched, and of where that has left the generators."""
        return fingerprint(batch) if batch is END else f"{fingerprint(batch)} {state_digest(self.capture_random())}"

    def bookmark(self) -> Bookmark:
        own = self.own.take()
        return Bookmark(self.taken, self.has_ended, self._earlier, self.first, self._random, own, self._starts)

    def adopt(self, saved: Bookmark) -> None:
        """Becomes the pass of that bookmark. `jump` or `replay` must follow, unless it has ended."""
        self._earlier, self.first, self._random, self._starts = saved.earlier, saved.first, saved.random, saved.starts
        self._past.count, self._past.first_start = saved.earlier + 1, saved.starts[-1] if saved.starts else None
        self._past.was_resumed = True
        if saved.has_ended:
            self.taken, self.has_ended, self._is_new = saved.taken, True, False

    def resized(self, saved: Bookmark, is_portable: bool) -> Bookmark:
        """For another number of ranks. `is_portable` if it is known to wrap nothing but loaders of data sets."""
        cannot_tell = self.length is None and not is_portable
        if saved.taken and not saved.has_ended and (own_state.is_stream(self.source) or cannot_tell):
            raise UsageError(
                "on another number of ranks, this loop's stream would skip and repeat samples.\n"
                "Resume with as many GPUs as before. A stream that goes through run.loader resumes on any number."
            )
        return replace(saved, first=None, own=[], starts=[])

    def can_jump(self, saved: Bookmark) -> bool:
        """Not by a state that has stood still, as a data set's does while workers read copies of it."""
        has_moved = not saved.starts or (saved.taken > 0 and state_digest(saved.own) != state_digest(saved.starts[0]))
        return bool(self.own.parts and saved.own) and has_moved

    def jump(self, saved: Bookmark, is_checked: bool) -> None:
        self.own.load(saved.own)
        self._open()
        self.taken = saved.taken

    def beginnings(self, saved: Bookmark) -> list[Callable[[], None]]:
        """What may have to be done before a replay, the cheapest first."""
        ways: list[Callable[[], None]] = [partial(self.own.rewind, start) for start in saved.starts or [[]]]
        if isinstance(self.source, Iterator):  # which goes by only once
            return ways[:1]
        return [*ways, self._begin_earlier_passes] if saved.earlier else ways

    def replay(self, saved: Bookmark, is_checked: bool, patience: float = math.inf) -> None:
        self._open()
        pace = Pace(saved.taken, patience)
        if saved.taken and not self.taken:
            if saved.random[1:]:
                self.rewind_random(saved.random[1])
            batch = self.fetch()
            if is_checked and saved.first not in (None, fingerprint(batch)):
                astray = Astray()
                astray.batch = batch
                raise astray
        while self.taken < saved.taken and self.fetch() is not END:
            pace.check(self.taken)

    def capture_random(self) -> rng.Captured:
        return rng.capture(self._around.device, self._generators())

    def rewind_random(self, captured: rng.Captured) -> None:
        rng.rewind(captured, self._around.device, self._generators())

    def _generators(self) -> list[Any]:
        owners = [self.source, getattr(self.source, "sampler", None), *own_state.parts_of(self.source)[1:]]
        found = [*self._around.generators(), *(getattr(owner, "generator", None) for owner in owners)]
        return [generator for generator in found if isinstance(generator, rng.GENERATORS)]

    def _open(self) -> None:
        source = self.source
        self._random = self._random or [self.capture_random()]
        is_cold = (
            isinstance(source, DataLoader) and source.persistent_workers and not private.has_started_workers(source)
        )
        has_state = any(part is source for part in self.own.parts)  # which its first pass would use up
        if is_cold and not has_state and (self._earlier or not self._is_beside):
            self.rewind_random(self._random[0])
            self._iterate()  # the pass that starts the workers draws one more random number than the others
        self.rewind_random(self._random[0])
        if self.iterator is not source:
            self.iterator, self.taken, self.has_ended, self._is_new = self._iterate(), 0, False, True

    def _iterate(self) -> Iterator[Any]:
        self._past.begun += 1
        return iter(self.source)

    def _fetch_first(self) -> Any:
        is_at_start, self._is_new = not self.taken and self.first is None, False
        if is_at_start:
            self._random = [*self._random[:1], self.capture_random()]
        batch = self.fetch()
        if is_at_start:
            self.first = fingerprint(batch)
        return batch

    def _begin_earlier_passes(self) -> None:
        """For a source that counts its passes, and shuffles by that count."""
        while self._past.begun < self._earlier:
            next(self._iterate(), None)
