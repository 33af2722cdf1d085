"""When to save and when to stop, agreed among the ranks at almost no cost to a step."""

import time
from collections.abc import Callable
from typing import NamedTuple

from hydra_launch.config.settings import Interval
from hydra_launch.protocol import Page
from hydra_launch.pytorch.peers import Peers

_VOTE_EVERY = 0.25  # seconds
_LONGEST_STRIDE = 32  # steps between votes
_SHORTEST_INTERVAL = 5.0
_SLOW_STEP, _SLOW_STEP_PER_RANK = 5.0, 0.2  # seconds


def auto_interval(stall: float, write: float) -> float:
    """Saves take at most 1% of the training's time, and a tenth of the disk's."""
    return max(_SHORTEST_INTERVAL, 100 * stall, 10 * write)


class Ballot(NamedTuple):
    """The most that one rank agrees to. The outcome of a vote is the least of each over the ranks."""

    go_on: int  # 0 once it has been asked to stop
    save: int  # 1 if a timed save is due by its clock, and its last one is written
    stride: int  # steps until the next vote


class Cadence:
    """Ranks vote every few steps and read each result at the next vote, so nobody waits for it.

    A vote passes through every rank twice. Only steps so slow that this is nothing beside them wait for their own,
    which makes a stop one step sooner.
    """

    def __init__(self, every: Interval, peers: Peers, page: Page, pace: Callable[[], float | None]) -> None:
        """`pace` gives the seconds that `auto` should leave between saves, or None while one is being written."""
        self._every, self._peers, self._page, self._pace = every, peers, page, pace
        self.stopping = False
        self.longest_gap = 0.0  # between votes, which is how late a stop may be noticed
        self.due = False
        self._stride = self._countdown = 0
        self._pending: Callable[[], list[int]] | None = None
        self._saved_at = self._voted_at = time.monotonic()

    def wants_save(self, step: int) -> bool:
        self._countdown -= 1
        if self._countdown <= 0:
            self._vote()
        if self._every.steps and step % self._every.steps == 0:
            self.due = True
        return self.due or self.stopping

    def saved(self) -> None:
        self._count_pending_vote()  # cast before this save, so all of it holds but that one is due
        self.due, self._saved_at = False, time.monotonic()

    def _vote(self) -> None:
        now = time.monotonic()
        gap, self._voted_at = now - self._voted_at, now
        self.longest_gap = max(self.longest_gap, gap)
        step_time = gap / max(self._stride, 1)
        stride = min(int(_VOTE_EVERY / max(step_time, 1e-9)), 2 * self._stride + 1, _LONGEST_STRIDE)
        self._count_pending_vote()
        ballot = Ballot(go_on=not self._page.must_stop, save=self._is_time_to_save(now), stride=stride)
        self._pending = self._peers.start_minimum(*ballot)
        if self._peers.world_size == 1 or step_time > _SLOW_STEP + _SLOW_STEP_PER_RANK * self._peers.world_size:
            self._count_pending_vote()
        self._countdown = self._stride if self._peers.world_size > 1 else 0

    def _is_time_to_save(self, now: float) -> bool:
        pace = self._pace()
        if self._every.steps or pace is None:
            return False
        return now - self._saved_at >= (pace if self._every.seconds is None else self._every.seconds)

    def _count_pending_vote(self) -> None:
        if self._pending:
            agreed = Ballot(*self._pending())
            self.stopping |= not agreed.go_on
            self.due |= bool(agreed.save)
            self._pending, self._stride = None, agreed.stride
