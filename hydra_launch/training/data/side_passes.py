"""Passes over loaders that do not go through `run.steps`, such as an endless iterator under a budget of steps.

Those that are open at a save go into the checkpoint. After a resume each finds its place at its next batch.
"""

import inspect
import itertools
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from hydra_launch.checkpoint.tracked import state_digest
from hydra_launch.libraries import accelerate
from hydra_launch.pytorch import rng
from hydra_launch.training.data import own_state
from hydra_launch.training.data.fingerprint import fingerprint
from hydra_launch.training.data.known_passes import pass_over
from hydra_launch.training.data.loader import InnerLoader, Loader
from hydra_launch.training.data.passes import END, Bookmark, Surroundings
from hydra_launch.training.data.search import Search


@dataclass(frozen=True)
class OpenPass:
    """This is a permanent format: see docs/checkpoints.md."""

    kind: str  # by which its loader is known again
    bookmark: dict[str, Any]
    is_inner: bool  # whether the loop's own source draws on it
    goes_on: bool  # whether the next pass that is opened over its loader is meant to be this one


@dataclass
class _Habit:
    """How the code draws on one kind of loader."""

    spans_steps: bool = False
    draws_randomly: bool = False  # on the run's generators, for each batch
    feeds_the_loop: bool = False
    passes: int = 0
    step: int = -1  # of the latest draw
    draws: int = 0  # in that step
    paces: set[int] = field(default_factory=set)  # the draws of earlier steps


class SidePass:
    """What `iter(loader)` returns."""

    def __init__(self, loader: Any, owner: "SidePasses", is_in_generator: bool, opened_at: int) -> None:
        self.current, self.kind = pass_over(loader, owner.around), _kind_of(loader)
        self.is_in_generator, self.opened_at, self.is_inner = is_in_generator, opened_at, False
        self.is_cycled = False  # whether `itertools.cycle` keeps its batches, and so needs all of them on each attempt
        self.is_owed_a_batch = False  # since the code has just opened it, and expects no end yet
        self.goal: Bookmark | None = None
        self.step: int | None = None  # of its latest draw
        self._owner, self._habit = owner, owner.habits[self.kind]

    def __iter__(self) -> "SidePass":
        return self

    def __len__(self) -> int:
        return len(self.current.source)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["current"].iterator if "current" in vars(self) else None, name)

    def __next__(self) -> Any:
        if (batch := self._owner.unseen(self._fetch)) is END:
            raise StopIteration
        self._owner.note_draw(self, batch)
        return batch

    def _fetch(self) -> Any:
        if self.goal:
            batch = self._owner.catch_up(self)
            if batch is not END or not self.is_owed_a_batch:
                return batch
            self.current = pass_over(self.current.source, self._owner.around)
        if self.current.iterator is None and not self.current.has_ended:
            self.current.begin()
        if self.current.taken != 1 or self.current.jump_is_sure:
            return self.current.fetch()
        before = state_digest(self.current.capture_random())
        batch = self.current.fetch()
        self._habit.draws_randomly = state_digest(self.current.capture_random()) != before
        return batch


def _stands_at(live: SidePass, found: OpenPass) -> bool:
    """As after a replay of the loop's source."""
    if live.goal or not live.current.taken:
        return False
    both = live.current.bookmark(), Bookmark(**found.bookmark)
    ours, theirs = ((one.taken, one.first, one.seed, one.marks[:1]) for one in both)
    return ours == theirs


def _kind_of(loader: Any) -> str:
    data: Any = getattr(loader, "dataset", None)
    size = "" if own_state.is_stream(loader) or not hasattr(data, "__len__") else len(data)
    return f"{type(data).__name__}[{size}] in batches of {getattr(loader, 'batch_size', None)}"


class SidePasses:
    def __init__(self, around: Surroundings, step: Callable[[], int], doubt: Callable[[str], None]) -> None:
        self.around, self._step, self._doubt = around, step, doubt
        self.is_fetching = False  # whether the loop's own source is at work
        self.is_unseen = False  # whether a DataLoader that is opened now is part of a pass that is followed already
        self.is_resized = False  # whether the checkpoint is of another number of ranks
        self._open: weakref.WeakValueDictionary[int, SidePass] = weakref.WeakValueDictionary()
        self._first_seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._aimed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._count = 0
        self._home, self._followed = (os.getpid(), threading.get_ident()), {InnerLoader}
        self._waiting: list[OpenPass] = []
        self.habits: dict[str, _Habit] = defaultdict(_Habit)

    def follow_data_loaders(self) -> None:
        """Of every kind. Call it whenever the code may have imported Accelerate, whose loaders only pose as such."""

        def follow_new(kind: Any, /, **options: Any) -> None:
            super(DataLoader, kind).__init_subclass__(**options)  # type: ignore[misc]
            self._follow(kind)

        DataLoader.__init_subclass__ = classmethod(follow_new)  # type: ignore[method-assign, assignment]
        for kind in (DataLoader, *accelerate.kinds_of_loader()):
            self._follow(kind)

    def _follow(self, kind: Any) -> None:
        if "__iter__" in vars(kind) and kind not in self._followed:
            self._followed.add(kind)
            kind.__iter__ = self._following(kind.__iter__)
        for subclass in kind.__subclasses__():
            self._follow(subclass)

    def _following(self, plain: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        def iterate(loader: Any) -> Iterator[Any]:
            is_ours = (os.getpid(), threading.get_ident()) == self._home and not self.is_unseen
            # The loader of a subclass may come here by `super()`, at any moment of its pass.
            return self.open(loader) if is_ours and type(loader).__iter__ is iterate else plain(loader)

        return iterate

    def open(self, loader: Any) -> SidePass:
        """Call it from the loader's `__iter__`."""
        is_in_generator = bool(sys._getframe(2).f_code.co_flags & inspect.CO_GENERATOR)
        opened = SidePass(loader, self, is_in_generator, self._step())
        self._count += 1
        self._open[self._count] = opened
        self._first_seen.setdefault(loader, self._count)
        self.habits[opened.kind].passes += 1
        waiting = next((found for found in self._waiting if found.kind == opened.kind), None)
        if waiting and loader not in self._aimed:  # whose next pass must not take another loader's bookmark
            self._waiting = [found for found in self._waiting if found is not waiting]
            self._aim(opened, waiting)
            opened.is_owed_a_batch = not is_in_generator
        elif isinstance(loader, DataLoader):  # which draws its seeds here, and not at its first batch
            self.unseen(opened.current.begin)
        return opened

    def unseen(self, work: Callable[[], Any]) -> Any:
        before, self.is_unseen = self.is_unseen, True
        try:
            return work()
        finally:
            self.is_unseen = before

    def note_draw(self, drawn: SidePass, batch: Any) -> None:
        habit, step = self.habits[drawn.kind], self._step()
        habit.feeds_the_loop |= self.is_fetching
        habit.spans_steps |= drawn.step not in (None, step)
        drawn.step, drawn.is_inner = step, self.is_fetching
        if isinstance(drawn.current.source, Loader):  # which jumps, so nothing else would show data that has changed
            is_worth_it = drawn.current.taken == 1 or self._goes_on(drawn)
            drawn.current.last = fingerprint(batch) if is_worth_it else None
        if step != habit.step:
            habit.paces |= {habit.draws} - {0}
            habit.step, habit.draws = step, 0
        habit.draws += 1

    def state(self) -> list[OpenPass]:
        return [*self._waiting, *(self._entry(live) for live in self._live() if not live.is_cycled)]

    def doubts(self, loops_source: Any) -> Iterator[str]:
        """Why a resume from here might miss, although every pass finds its place."""
        at_random = "holds samples that it drew at random, which no replay gives again"
        is_cycle = type(loops_source) is itertools.cycle
        if is_cycle and any(habit.feeds_the_loop and habit.draws_randomly for habit in self.habits.values()):
            yield f"itertools.cycle {at_random}"
        # One that has ended counts too, while a generator that has read ahead holds its last batches.
        held = (one for one in self._open.values() if not one.current.has_ended or one.is_in_generator)
        for live in (live for live in held if live.step is not None):
            habit, source = self.habits[live.kind], live.current.source
            if habit.draws_randomly and (accelerate.is_loader(source) or own_state.is_stream(source)):
                yield f"the loader of {live.kind} {at_random}"
            elif live.is_inner:  # the loop's own fingerprint covers it
                continue
            elif live.is_in_generator and len(habit.paces | {habit.draws}) > 1:
                yield f"a generator beside run.steps reads the loader of {live.kind} unevenly, and may hold batches"
            elif live.opened_at == self._step() and habit.passes == habit.draws == 1 and not self._goes_on(live):
                yield f"the loader of {live.kind} had just been opened beside run.steps"

    @property
    def inner_are_portable(self) -> bool:
        inner = [live.current.source for live in self._live() if live.is_inner]
        return bool(inner) and not any(isinstance(one, DataLoader) and own_state.is_stream(one) for one in inner)

    def own_parts(self) -> list[Any]:
        return [part for live in self._live() for part in live.current.own.parts]

    def check_hands(self, saved: Sequence[OpenPass]) -> None:
        """A batch that was drawn on the way to the checkpoint is the pass's first, and not the one that was held."""
        for live in self._live():
            has_moved = (found.kind == live.kind and found.bookmark["taken"] != live.current.taken for found in saved)
            if live.current.taken and any(has_moved):
                self._doubt(f"a batch of {live.kind} is drawn ahead of its step, and no checkpoint holds it")

    def restore(self, saved: Sequence[OpenPass], inner_too: bool) -> None:
        """Without `inner_too`, a pass that the loop's source has yet to open is left to that source."""
        awaited = {found.kind for found in self._waiting}
        unmatched, self._waiting = self._live(), []
        self._aimed.clear()
        for found in saved:
            live = next((live for live in unmatched if live.kind == found.kind), None)
            unmatched = [other for other in unmatched if other is not live]
            if live and not _stands_at(live, found):
                self._aim(live, found)
            elif not live and found.goes_on and (inner_too or not found.is_inner or found.kind in awaited):
                self._waiting.append(found)

    def catch_up(self, behind: SidePass) -> Any:
        """Returns its next batch. What the way there draws from the run's generators is undone."""
        assert behind.goal
        goal, behind.goal = behind.goal, None
        around, current = self.around, pass_over(behind.current.source, self.around)
        generators = around.generators()
        here = rng.capture(around.device, generators)
        goal = current.resized(goal, is_portable=False) if self.is_resized else goal
        search = Search(current, goal, None, lambda: rng.rewind(here, around.device, generators))
        if doubt := search.run():
            self._doubt(doubt)
        behind.current = current
        return search.batch

    def _live(self) -> list[SidePass]:
        """In the order in which their loaders were first opened, which tells apart those of one kind."""
        live = (one for one in self._open.values() if not one.current.has_ended or one.goal)
        return sorted(live, key=lambda one: self._first_seen[one.current.source])

    def _aim(self, live: SidePass, found: OpenPass) -> None:
        self._aimed.add(live.current.source)
        live.goal, live.is_inner = Bookmark(**found.bookmark), found.is_inner
        self.habits[live.kind].spans_steps |= found.goes_on

    def _entry(self, live: SidePass) -> OpenPass:
        return OpenPass(live.kind, vars(live.goal or live.current.bookmark()), live.is_inner, self._goes_on(live))

    def _goes_on(self, live: SidePass) -> bool:
        """Otherwise the code opens a pass, takes a few batches, and merely keeps the variable."""
        return live.is_in_generator or self.habits[live.kind].spans_steps
