"""Finds a bookmark again: tries the ways that a pass has, the cheapest first, and takes one that fits."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from hydra_launch.checkpoint.tracked import state_digest
from hydra_launch.training.data import replay
from hydra_launch.training.data.fingerprint import fingerprint
from hydra_launch.training.data.passes import END, Bookmark, Pass
from hydra_launch.training.data.replay import Astray, TooFar

_DIFFERS = "the data is not what it was. It may draw on a generator that is not tracked, or have changed"
_TOO_FAR = "the data's own state is not known to be exact, and a replay would take over ten minutes"


class _Replay(Enum):
    FITS = auto()
    BEGINS_ELSEWHERE = auto()
    ENDS_ELSEWHERE = auto()
    TOO_FAR = auto()


@dataclass
class Search:
    current: Pass
    saved: Bookmark
    expected: str | None  # the fingerprint of the batch at the bookmark, where that is known
    settle: Callable[[], None]  # undoes what a way there has done to the generators, and to other passes
    settle_state: Callable[[], None] = lambda: None  # and to tracked state
    on_all_ranks: Callable[[bool], bool] = bool  # some sources talk to each other, so all must try the same ways
    batch: Any = END  # the one at the bookmark, once it has been fetched

    def run(self) -> str | None:
        """Returns why the pass, which goes on in any case, is not exactly where it was."""
        current, saved = self.current, self.saved
        current.adopt(saved)
        if saved.has_ended:
            self.settle()
            return None
        can_jump = self.on_all_ranks(current.can_jump(saved))
        can_check = current.jump_is_sure or self.expected is not None or not saved.random
        if can_jump and can_check and self.on_all_ranks(self._fits_after(lambda: current.jump(saved, True))):
            return None

        doubt, beginnings = _DIFFERS, current.beginnings(saved)
        for turn in itertools.count():
            if self.on_all_ranks(turn >= len(beginnings)):  # ranks may have made more passes than others
                break
            beginnings[min(turn, len(beginnings) - 1)]()
            outcome = self._replay(replay.PATIENCE if can_jump else math.inf)
            if self.on_all_ranks(outcome is _Replay.FITS):
                return None
            # The pass began as it did, so no other beginning can help.
            has_arrived = outcome in (_Replay.FITS, _Replay.ENDS_ELSEWHERE)
            if self.on_all_ranks(has_arrived and (saved.taken > 0 or isinstance(current.source, Iterator))):
                return doubt
            if not self.on_all_ranks(outcome is not _Replay.TOO_FAR):
                doubt = _TOO_FAR
                break

        if can_jump:
            self._fits_after(lambda: current.jump(saved, False))
            return doubt
        beginnings[0]()
        # A source that only hands on a loader's batches may begin elsewhere, and still have that loader put right.
        fits = self._fits_after(lambda: current.replay(saved, False)) and self.expected is not None
        return None if fits and isinstance(current.source, Iterator) else doubt

    def _replay(self, patience: float) -> _Replay:
        try:
            self.current.replay(self.saved, True, patience)
            return _Replay.FITS if self._next_fits() else _Replay.ENDS_ELSEWHERE
        except TooFar:
            return _Replay.TOO_FAR
        except Astray as astray:
            return _Replay.FITS if self._was_there_already(astray.batch) else _Replay.BEGINS_ELSEWHERE

    def _fits_after(self, go: Callable[[], None]) -> bool:
        try:
            go()
            return self._next_fits()
        except Astray:
            return False

    def _next_fits(self) -> bool:
        if self.current.runs_users_code:
            self.settle_state()
        self.settle()
        self.batch = self.current.fetch()
        return self.expected in (None, self.current.fingerprint_after(self.batch))

    def _was_there_already(self, batch: Any) -> bool:
        """A source that reads its place from tracked state begins at the bookmark."""
        if batch is None or fingerprint(batch) != str(self.expected).partition(" ")[0] or not self.saved.random[1:]:
            return False
        has_drawn = state_digest(self.current.capture_random()) != state_digest(self.saved.random[1])
        if not has_drawn:
            self.batch, self.current.taken = batch, self.saved.taken + (batch is not END)
            self.settle()
        return not has_drawn
