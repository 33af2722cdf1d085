"""The position in the user's loops, and what happens between two steps: saving, stopping and resuming."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

from hydra_launch.checkpoint.manifest import ResumePoint
from hydra_launch.checkpoint.writer import PendingSave
from hydra_launch.config.settings import Settings
from hydra_launch.errors import UsageError
from hydra_launch.libraries import private_wandb
from hydra_launch.protocol import Progress
from hydra_launch.pytorch import rng
from hydra_launch.training import stopping
from hydra_launch.training.cadence import Cadence, auto_interval
from hydra_launch.training.cursor import NEXT_BATCH, LoopId, Position, RandomState
from hydra_launch.training.data.passes import END
from hydra_launch.training.data.position import DataPosition
from hydra_launch.training.data.side_passes import OpenPass, SidePasses
from hydra_launch.training.metrics import Metrics
from hydra_launch.training.supervisor_channel import channel
from hydra_launch.training.tracked_state import TrackedState
from hydra_launch.training.variables import stray_iterators


class Exit(Enum):
    """How the outermost loop was left."""

    EPOCHS_RAN_OUT = auto()
    STEPS_RAN_OUT = auto()
    BREAK = auto()  # or a return, or an exception
    BREAK_WHEN_TOLD = auto()  # the same, once a notice to stop had come


class Loop:
    def __init__(
        self, tracked: TrackedState, metrics: Metrics, side: SidePasses, settings: Settings, seed: int
    ) -> None:
        self._tracked, self._resumption, self._metrics = tracked, tracked.resumption, metrics
        self._settings, self._seed, self._side, self._device = settings, seed, side, side.around.device
        self._page = channel().page
        checkpoint = self._resumption.checkpoint
        side.is_resized = bool(checkpoint and checkpoint.resharded)
        self.step = self._saved_step = checkpoint.step if checkpoint else 0
        self.place, self.offset = LoopId(), 0
        self.before_step: Callable[[], None] | None = None
        self.after_step: Callable[[Any], None] | None = None
        self.cadence = Cadence(settings.checkpoint_every, tracked.peers, self._page, self._pace)
        self.total_steps: int | None = None
        self._exit: Exit | None = None  # None within a loop, and before the first
        self._epochs: int | None = None
        self._data: DataPosition | None = None  # within `run.steps`
        self._is_searching = False
        self._end: Position | None = None  # where a longer run would go on
        self._draws: dict[tuple[int, ...], RandomState] = {}

    @property
    def ran_out(self) -> bool:
        return self._exit in (Exit.EPOCHS_RAN_OUT, Exit.STEPS_RAN_OUT)

    @property
    def is_through(self) -> bool:
        """Whether the training has ended for reasons of its own, whatever notice has come."""
        if self._exit is Exit.EPOCHS_RAN_OUT:
            return True
        # Epochs that we do not count may have been cut short by a handler that we do not know.
        return self._exit in (Exit.STEPS_RAN_OUT, Exit.BREAK) and not stopping.code_hears_signals()

    def moment(self) -> tuple[int, ...]:
        offset = self._data.offset if self._data and self._is_searching else self.offset
        return (self._seed, *self.place, offset)

    def epochs(self, count: int) -> Iterator[int]:
        phase, first = self.place.phase + 1, 0
        if target := self._resumption.target:
            first = count  # unless the checkpoint was taken in these epochs, they are all done
            if target.place.phase == phase:
                first, begun = target.place.epoch, target.place.epoch + bool(target.place.loop)
                if count < begun:
                    raise UsageError(f"run.epochs({count}) is a total, and the run has reached epoch {begun} already.")
                if not target.place.loop:
                    self._arrive(target)
        self._epochs = count
        try:
            for epoch in range(first, count):
                self.place, self.offset, self._exit = LoopId(phase, epoch), 0, None
                self._hand_back()
                yield epoch
            if not self._resumption.is_catching_up:
                self.place, self.offset, self._exit = LoopId(phase, max(first, count)), 0, Exit.EPOCHS_RAN_OUT
                self._end = self._position(None)
        except GeneratorExit:
            self._note_break()
            raise
        finally:
            self.place, self.offset, self._epochs = LoopId(phase + 1), 0, None
            self._hand_back()

    def steps(self, source: Iterable[Any], total: int | None) -> Iterator[Any]:
        if self._data:
            raise UsageError("run.steps cannot be nested. Loop over an evaluation's loader directly.")
        self.place, self.offset = self.place._replace(loop=self.place.loop + 1), 0
        target = self._resumption.target
        if target and self.place < target.place:
            return self._hand_back()
        if target and self.place > target.place:
            raise UsageError("the program passed the place where its checkpoint was taken. Have its loops changed?")
        first_step = self.step - (target.offset if target else 0)
        data = DataPosition(source, rng.derive(self.moment()), total, self._side, first_step)
        self._open(data)
        self._data, self._exit = data, None
        try:
            while (batch := self._next(data)) is not END:
                self._tracked.accumulation.begin_step()
                self.step += 1
                self.offset += 1
                if self.before_step:
                    self.before_step()
                yield batch
                self._page.step = self.step
                if self.after_step:
                    self.after_step(batch)
            self._exit = Exit.STEPS_RAN_OUT if self._epochs is None else None
        except GeneratorExit:
            self._note_break()
            raise
        finally:
            self._data = None
            doubts = self._doubts(data) if self._epochs is None else []
            self._end = self._position(data, doubts)
            self._hand_back()

    def _hand_back(self) -> None:
        """The code up to the next loop may draw its order of samples, and must draw the same one after a resume.

        So checkpoints keep the random state of two moments: the epoch's start, and the end of its last loop.
        """
        place, generators = tuple(self.place), self._tracked.generators
        target = self._resumption.target
        if target and place in target.draws:
            rng.rewind(target.draws[place], self._device, generators)
        first = {key: state for key, state in self._draws.items() if key == tuple(self.place._replace(loop=0))}
        self._draws = first | {place: rng.capture(self._device, generators)}

    def all_left(self) -> bool:
        """Whether every rank is through with its loops. One that leaves alone must not wait for the others to save."""
        nothing_to_save = self.step == self._saved_step
        return self.ran_out or nothing_to_save or self._tracked.peers.all_sign(f"left-{self.step}", seconds=5)

    def _open(self, data: DataPosition) -> None:
        private_wandb.keep_steps_single()
        self._side.follow_data_loaders()
        if target := self._resumption.target:
            self._arrive(target, data)
        else:
            data.begin()
        if data.length is not None:
            later_epochs = self._epochs - self.place.epoch - 1 if self._epochs else 0
            self.total_steps = self.step - self.offset + data.length * (1 + later_epochs)
        if self._page.step is None:
            self._tracked.begin_training()
            stopping.begin_training(self.step, self._tracked.peers.rank)

    def _arrive(self, target: Position, data: DataPosition | None = None) -> None:
        """Called where the checkpoint was taken."""
        tracked, resumption, peers = self._tracked, self._resumption, self._tracked.peers
        tracked.arrive()
        private_wandb.go_on_from(target.wandb)
        if self._side.is_resized:
            resumption.doubt("it went on with another number of ranks")
            rng.seed(rng.derive(self._seed, self.step), peers.rank)
        else:
            rng.set_state(target.rng, self._device)
        beside = [OpenPass(**found) for found in target.beside]
        self._side.check_hands(beside)
        doubts: list[str | None] = [*target.doubts]
        if data:
            generators = tracked.generators
            here = rng.capture(self._device, generators)

            def settle() -> None:
                rng.rewind(here, self._device, generators)
                self._side.restore(beside, inner_too=False)

            self._data, self._is_searching = data, True
            doubt = data.resume(
                target.data or {},
                target.offset,
                resumption.next_batch,
                settle,
                settle_state=lambda: tracked.undo_replay([*data.current.own.parts, *self._side.own_parts()]),
                on_all_ranks=peers.all,
            )
            self.offset, self._is_searching = target.offset, False
            doubts.insert(0, doubt)
        else:
            self._side.restore(beside, inner_too=True)
        for reason in filter(None, doubts):
            resumption.doubt(reason)

    def _note_break(self) -> None:
        self._exit = Exit.BREAK_WHEN_TOLD if stopping.was_told() else Exit.BREAK
        self._tracked.peers.sign(f"left-{self.step}")

    def _next(self, data: DataPosition) -> Any:
        """The next batch, after a save if one is due. There is none before a loop's end, so a resumed loop runs."""
        self._page.step = self.step  # which counts a step that the user left by `break`
        if self.offset == data.length:
            return END if data.has_budget else data.fetch()
        if not self.cadence.wants_save(self.step):
            return data.fetch()
        tracked, urgent = self._tracked, self.cadence.stopping
        if self.step == self._saved_step:
            self.cadence.saved()
            return self._stop() if urgent else data.fetch()
        if tracked.peers.any(tracked.accumulation.is_under_way()):
            return data.fetch()
        tracked.accumulation.saved()
        # Fetching may draw random numbers, so the state is taken first.
        pending = tracked.take(self._position(data, self._doubts(data)), copy=not (urgent and data.is_harmless))
        batch, pending.share.trees[NEXT_BATCH] = data.fetch_with_fingerprint()
        if batch is not END:
            self._write(pending, urgent)
            if urgent:
                self._stop()
        return batch

    def _doubts(self, data: DataPosition) -> list[str]:
        strays = stray_iterators(data.source)
        advice = "is an iterator that begins afresh on each attempt. Give its data to run.steps"
        return [*self._side.doubts(data.source), *(f"`{name}` {advice}" for name in strays)]

    def finish(self) -> None:
        """Saves the finished run's state, for export, evaluation and longer runs."""
        if self._end and self.step > self._saved_step:
            self._page.step = self.step
            self._write(self._tracked.take(self._end, copy=False, final=True), urgent=True, final=True)
        self._tracked.writer.wait()

    def _write(self, pending: PendingSave, urgent: bool, final: bool = False) -> None:
        ran_out, mark = self.ran_out, self._metrics.mark() if self._metrics.is_open else None

        def purpose() -> ResumePoint:
            return ResumePoint(final, ran_out, metrics_bytes=self._metrics.sync_up_to(mark) if mark else 0)

        keep = self._settings.keep_checkpoints
        if final:  # the run is not over until that is recorded, so the checkpoint before this one must stay
            keep = max(keep, 2)
        self._tracked.write(pending, self.step, purpose, keep, urgent)
        self._saved_step = self.step
        self.cadence.saved()

    def _stop(self) -> None:
        self._tracked.writer.wait()
        self.report()
        self._metrics.close()
        raise stopping.stop()

    def report(self) -> None:
        if self._tracked.peers.rank == 0:
            writer = self._tracked.writer
            stop_seconds = 2 * (self.cadence.longest_gap + writer.stall + writer.write_time)
            channel().send(Progress(self._metrics.latest, self.total_steps, writer.total_stall, stop_seconds))

    def _position(self, data: DataPosition | None, doubts: Sequence[str] = ()) -> Position:
        return Position(
            self.place,
            self.offset,
            data.state() if data else None,
            rng.get_state(self._device),
            self._draws,
            beside=list(map(vars, self._side.state())),
            doubts=list(doubts),
            wandb=private_wandb.next_steps(),
        )

    def _pace(self) -> float | None:
        writer = self._tracked.writer
        return None if writer.is_busy else auto_interval(writer.stall, writer.write_time)
