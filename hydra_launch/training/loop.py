"""The position in the user's loops, and what happens between two steps: saving, stopping and resuming."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from hydra_launch.checkpoint.writer import PendingSave
from hydra_launch.config.settings import Settings
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import rng
from hydra_launch.training import stopping
from hydra_launch.training.cadence import Cadence, auto_interval
from hydra_launch.training.data_position import DataPosition, position_in
from hydra_launch.training.metrics import Metrics
from hydra_launch.training.supervisor_channel import channel
from hydra_launch.training.tracked_state import TrackedState

_END = object()


class LoopId(NamedTuple):
    """Which `run.steps` loop. Places are passed in order, so a resume skips those before its own."""

    phase: int = 0  # rises at the start and the end of each `run.epochs`
    epoch: int = 0
    loop: int = 0  # how many have begun in this epoch


class Loop:
    def __init__(
        self, tracked: TrackedState, metrics: Metrics, settings: Settings, seed: int, device: torch.device
    ) -> None:
        self._tracked, self._metrics, self._settings, self._seed, self._device = (
            tracked,
            metrics,
            settings,
            seed,
            device,
        )
        self._page = channel().page
        self._target = tracked.cursor  # where the checkpoint was taken, until we are there
        self._resharded = bool(tracked.resumed and tracked.resumed.resharded)
        self.step = self._saved_step = tracked.resumed.step if tracked.resumed else 0
        self.place, self.offset = LoopId(), 0
        self.after_step: Callable[[Any], None] | None = None
        self.cadence = Cadence(settings.checkpoint_every, tracked.peers, self._page, self._pace)
        self.total_steps: int | None = None
        self.ran_out = False  # whether the last loop ended by itself
        self._epochs: int | None = None
        self._stepping = False
        self._end: dict[str, Any] | None = None  # where a longer run would go on
        self._draws: dict[tuple[int, ...], dict[str, Any]] = {}

    def moment(self) -> tuple[int, ...]:
        return (self._seed, *self.place, self.offset)

    def epochs(self, count: int) -> Iterator[int]:
        phase, first = self.place.phase + 1, 0
        if self._target:
            target = LoopId(*self._target["place"])
            first = target.epoch if target.phase == phase else count
            if target.phase == phase and count < (begun := target.epoch + bool(target.loop)):
                raise UsageError(f"run.epochs({count}) is a total, and the run has reached epoch {begun} already.")
            if target.phase == phase and not target.loop:
                self._arrive()
        self._epochs = count
        try:
            for epoch in range(first, count):
                self.place, self.offset, self.ran_out = LoopId(phase, epoch), 0, False
                self._hand_back()
                yield epoch
            if not self._target:
                self.place, self.offset, self.ran_out = LoopId(phase, max(first, count)), 0, True
                self._end = self._cursor(None)
        except GeneratorExit:
            self._tracked.peers.sign(f"left-{self.step}")
            raise
        finally:
            self.place, self.offset, self._epochs = LoopId(phase + 1), 0, None
            self._hand_back()

    def steps(self, source: Iterable[Any]) -> Iterator[Any]:
        if self._stepping:
            raise UsageError("run.steps cannot be nested. Loop over an evaluation's loader directly.")
        self.place, self.offset = self.place._replace(loop=self.place.loop + 1), 0
        if self._target and self.place < LoopId(*self._target["place"]):
            return self._hand_back()
        if self._target and self.place > LoopId(*self._target["place"]):
            raise UsageError("the program passed the place where its checkpoint was taken. Have its loops changed?")
        feed = position_in(source, rng.derive(self.moment()), self._tracked.generators, self._device)
        iterator = self._open(feed)
        self._stepping, self.ran_out = True, False
        try:
            while (batch := self._next(feed, iterator)) is not _END:
                self._tracked.accumulation.begin_step()
                self.step += 1
                self.offset += 1
                yield batch
                self._page.step = self.step
                if self.after_step:
                    self.after_step(batch)
            self.ran_out = self._epochs is None
        except GeneratorExit:
            self._tracked.peers.sign(f"left-{self.step}")
            raise
        finally:
            self._stepping = False
            self._end = self._cursor(feed)
            self._hand_back()

    def _hand_back(self) -> None:
        """The code up to the next loop may draw its order of samples, and must draw the same one after a resume.

        So checkpoints keep the random state of two moments: the epoch's start, and the end of its last loop.
        """
        place, generators = tuple(self.place), self._tracked.generators
        if self._target and place in self._target["draws"]:
            rng.rewind(self._target["draws"][place], self._device, generators)
        first = {key: state for key, state in self._draws.items() if key == tuple(self.place._replace(loop=0))}
        self._draws = first | {place: rng.capture(self._device, generators)}

    def all_left(self) -> bool:
        """Whether every rank is through with its loops. One that leaves alone must not wait for the others to save."""
        nothing_to_save = self.step == self._saved_step
        return self.ran_out or nothing_to_save or self._tracked.peers.all_sign(f"left-{self.step}", seconds=5)

    def _open(self, feed: DataPosition) -> Iterator[Any]:
        offset, saved = (self._target["offset"], self._target["feed"]) if self._target else (0, None)
        if saved and self._resharded:
            saved = {key: value for key, value in saved.items() if key != "loader"}
        iterator, behind = feed.open(offset, saved)
        self.offset = offset - behind
        for _ in islice(iterator, behind):
            self.offset += 1
        self.offset = offset
        if self._target:
            self._arrive()
        if feed.length is not None:
            later_epochs = self._epochs - self.place.epoch - 1 if self._epochs else 0
            self.total_steps = self.step - offset + feed.length * (1 + later_epochs)
        if self._page.step is None:
            self._tracked.check_seed()
            stopping.begin_training(self.step, self._tracked.peers.rank)
        return iterator

    def _arrive(self) -> None:
        assert self._target
        self._tracked.arrive()
        if self._resharded:
            rng.seed(rng.derive(self._seed, self.step), self._tracked.peers.rank)
        else:
            rng.set_state(self._target["rng"], self._device)
        self._target = None

    def _next(self, feed: DataPosition, iterator: Iterator[Any]) -> Any:
        """The next batch, after a save if one is due. There is none before a loop's end, so a resumed loop runs."""
        self._page.step = self.step  # which counts a step that the user left by `break`
        if self.offset == feed.length or not self.cadence.wants_save(self.step):
            return next(iterator, _END)
        tracked, urgent = self._tracked, self.cadence.stopping
        if self.step == self._saved_step:
            self.cadence.saved()
            return self._stop() if urgent else next(iterator, _END)
        if tracked.peers.any(tracked.accumulation.is_under_way()):
            return next(iterator, _END)
        # Fetching may draw random numbers, so the state is taken first, even where only a fetch can tell the end.
        certain = feed.length is not None
        pending = tracked.take(self._cursor(feed), copy=not (urgent and certain))
        batch = None if certain else next(iterator, _END)
        if batch is _END:
            return _END
        self._write(pending, urgent)
        if urgent:
            self._stop()
        return next(iterator, _END) if certain else batch

    def finish(self) -> None:
        """Saves the finished run's state, for export, evaluation and longer runs."""
        if self._end and self.step > self._saved_step:
            self._page.step = self.step
            self._write(self._tracked.take(self._end, copy=False, final=True), urgent=True, final=True)
        self._tracked.writer.wait()

    def _write(self, pending: PendingSave, urgent: bool, final: bool = False) -> None:
        sync_metrics = self._metrics.mark() if self._metrics.is_open else int
        # The run is not over until that is recorded, so the checkpoint before the final one must stay.
        keep = max(self._settings.keep_checkpoints, 2 * final)
        facts = {"final": final, "ran_out": self.ran_out}
        self._tracked.write(pending, self.step, lambda: facts | {"metrics_bytes": sync_metrics()}, keep, urgent)
        self._saved_step = self.step
        self.cadence.saved()

    def _stop(self) -> None:
        self._tracked.writer.wait()
        self.report()
        raise stopping.stop()

    def report(self) -> None:
        if self._tracked.peers.rank == 0:
            writer = self._tracked.writer
            fields = {
                "metrics": self._metrics.latest,
                "total_steps": self.total_steps,
                "save_seconds": writer.total_stall,
                "stop_seconds": 2 * (self.cadence.longest_gap + writer.stall + writer.write_time),
            }
            channel().send("progress", fields=fields)

    def _cursor(self, feed: DataPosition | None) -> dict[str, Any]:
        state = feed.state(self.offset) if feed else None
        position = {"place": list(self.place), "offset": self.offset, "feed": state}
        return position | {"rng": rng.get_state(self._device), "draws": self._draws}

    def _pace(self) -> float | None:
        writer = self._tracked.writer
        return None if writer.is_busy else auto_interval(writer.stall, writer.write_time)
