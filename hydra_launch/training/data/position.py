"""The data of one `run.steps` loop: a pass, or under a budget of steps one pass after another."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from hydra_launch.errors import UsageError
from hydra_launch.pytorch import rng
from hydra_launch.training.data import own_state
from hydra_launch.training.data.known_passes import pass_over
from hydra_launch.training.data.passes import END, Bookmark, Pass
from hydra_launch.training.data.search import Search
from hydra_launch.training.data.side_passes import OpenPass, SidePasses

_NOTHING = object()


class DataPosition:
    def __init__(self, source: Any, seed: int, total: int | None, side: SidePasses, first_step: int = 0) -> None:
        """`first_step` counts the steps of earlier loops, so that no two passes of a run are given one epoch."""
        self._first_step = first_step
        self.source, self._seed, self._total, self._side = source, seed, total, side
        self._number = self._before = 0  # the passes before this one, and their steps
        self._held: Any = _NOTHING  # a batch that was fetched to check a resume
        self._beside: list[OpenPass] = []  # as this pass began
        self._shows_its_loader = any(isinstance(part, DataLoader) for part in own_state.parts_of(source))
        self.current = self._new_pass()
        self.length, self.has_budget = total, total is not None

    @property
    def offset(self) -> int:
        """How many batches have been fetched."""
        return self._before + self.current.taken

    @property
    def is_harmless(self) -> bool:
        """Whether a fetch is sure to leave the tracked tensors alone."""
        is_plain = isinstance(self.source, DataLoader | list | tuple) and not own_state.is_stream(self.source)
        return not self.current.own.parts and (is_plain or not self.current.runs_users_code)

    def begin(self) -> None:
        self._beside = self._side.state()
        self._announce_pass()
        self._at_work(self.current.begin)
        self._measure()

    def fetch(self) -> Any:
        """The next batch, or END."""
        if self._held is not _NOTHING:
            batch, self._held = self._held, _NOTHING
        else:
            batch = self._at_work(self.current.fetch)
        return self._fetch_from_next_pass() if batch is END and self._total is not None else batch

    def fetch_with_fingerprint(self) -> tuple[Any, str]:
        """The fingerprint is of what the present pass gives next, which may be its end."""
        current, batch = self.current, self.fetch()
        return batch, current.fingerprint_after(batch if self.current is current else END)

    def state(self) -> dict[str, Any]:
        return {
            "pass": self._number,
            "bookmark": vars(self.current.bookmark()),
            "beside": list(map(vars, self._beside)),
            "portable": self._side.inner_are_portable,
        }

    def resume(
        self,
        saved: dict[str, Any],
        offset: int,
        expected: str | None,
        settle: Callable[[], None],
        settle_state: Callable[[], None],
        on_all_ranks: Callable[[bool], bool],
    ) -> str | None:
        """Returns why the data is not exactly where it was."""
        if self._total is not None and self._total < offset:
            raise UsageError(f"run.steps(total={self._total}) is a total, and the loop has taken {offset} already.")
        bookmark = Bookmark(**saved["bookmark"]) if "bookmark" in saved else _bookmark_of_format_1(saved, offset)
        self._number, self._before = saved.get("pass", 0), offset - bookmark.taken
        self._beside = [OpenPass(**found) for found in saved.get("beside", [])]
        self.current = self._new_pass()
        self._announce_pass()
        if self._side.is_resized:
            is_portable = saved.get("portable", True) or isinstance(self.source, itertools.count)
            bookmark, expected = self.current.resized(bookmark, is_portable), None
        self._side.restore(self._beside, inner_too=True)
        search = Search(self.current, bookmark, expected, settle, settle_state, on_all_ranks)
        doubt = self._at_work(search.run)
        self._held = search.batch
        self._measure()
        return doubt

    def _fetch_from_next_pass(self) -> Any:
        if not self.current.taken or isinstance(self.source, Iterator):
            raise UsageError(
                f"the data ran out after {self.offset} of run.steps(total={self._total}), and gives no other pass."
            )
        self._number, self._before = self._number + 1, self.offset
        self.current = self._new_pass()
        self.begin()
        return self.fetch()

    def _new_pass(self) -> Pass:
        seed = rng.derive(self._seed, self._number) if self._number else self._seed
        return pass_over(self.source, self._side.around, seed)

    def _announce_pass(self) -> None:
        """Under a budget the user's code never sees a pass begin, and so cannot call `set_epoch` itself."""
        for part in own_state.parts_of(self.source) if self._total is not None else ():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(self._first_step + self._number)

    def _measure(self) -> None:
        self.length = self.current.length if self._total is None else self._total

    def _at_work(self, work: Callable[[], Any]) -> Any:
        side = self._side
        side.is_fetching, side.is_unseen = True, self._shows_its_loader
        try:
            return work()
        finally:
            side.is_fetching = side.is_unseen = False


def _bookmark_of_format_1(saved: dict[str, Any], offset: int) -> Bookmark:
    own = [saved["loader"]] if "loader" in saved else []
    return Bookmark(offset, random=[saved] if "global" in saved else [], own=own, sample=saved.get("sample"))
