"""`Run`: what a training loop sees of the launcher."""

import atexit
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch.distributed as dist

from hydra_launch.checkpoint.manifest import ResumePoint
from hydra_launch.errors import UsageError
from hydra_launch.protocol import LoopsEnded, UsesRun
from hydra_launch.pytorch import devices
from hydra_launch.training import context, tracing
from hydra_launch.training.loader import Loader
from hydra_launch.training.loop import Loop
from hydra_launch.training.metrics import Metrics
from hydra_launch.training.ownership import lease_on
from hydra_launch.training.stopping import shield_children
from hydra_launch.training.supervisor_channel import channel
from hydra_launch.training.tracked_state import TrackedState

Batch = TypeVar("Batch")


class Run:
    """One rank's view of the run. Every rank makes the same calls in the same order, except that `log` is free."""

    def __init__(self, known: context.Context) -> None:
        self.dir = known.folder.path
        self.device = devices.pick_device()
        devices.join_process_group(self.device)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._context, self._settings = known, known.settings
        self._lease = lease_on(known.folder) if self.rank == 0 else None
        self._metrics = Metrics()
        channel().send(UsesRun())

    @property
    def step(self) -> int:
        """Inside the loop, the number of this step, from 1. Outside it, the number of the last one."""
        return self._loop.step if self._has_begun else 0

    def loader(
        self, dataset: Any, batch_size: int, *, shuffle: bool = False, drop_last: bool = False, **options: Any
    ) -> Loader:
        """A loader whose batches hold `batch_size` samples over all ranks. Other options are DataLoader's."""
        return Loader(
            dataset,
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            rank=self.rank,
            world_size=self.world_size,
            moment=lambda: self._loop.moment() if self._has_begun else (self._context.seed,),
            **options,
        )

    def track(self, **state: Any) -> None:
        """Adds objects to every checkpoint, and restores them in place if the run is resuming.

        Takes whatever has `state_dict` and `load_state_dict`, random generators, tensors, arrays and containers.
        """
        _ = self._loop
        self._tracked.track(state)

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, from the epoch at which the run stopped."""
        return self._nothing() if self._settings.eval_only else self._loop.epochs(count)

    def steps(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches, from the one at which the run stopped. Between two of them it saves, and stops if it must."""
        return self._nothing() if self._settings.eval_only else self._loop.steps(batches)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Records rank 0's numbers for this step, without waiting for the GPU."""
        if self.rank == 0:
            self._metrics.log(self.step, {**values, **named} if values else named)

    def keep_best(self, score: Any, *, mode: Literal["max", "min"]) -> bool:
        """Saves the tracked state as the run's best checkpoint, if rank 0's score beats that one's."""
        if mode not in ("max", "min"):
            raise UsageError(f"run.keep_best needs mode='max' or mode='min', not {mode!r}.")
        if self._settings.eval_only:
            return False
        return self._tracked.keep_best(
            self._loop.step, float(score) if self.rank == 0 else 0, 1 if mode == "max" else -1
        )

    @property
    def _has_begun(self) -> bool:
        return "_loop" in vars(self)

    @cached_property
    def _tracked(self) -> TrackedState:
        return TrackedState(
            self._context.folder,
            self._lease,
            self.rank,
            self.world_size,
            self.device,
            self._context.init_from,
            self._settings.eval_only,
        )

    @cached_property
    def _loop(self) -> Loop:
        tracked = self._tracked
        loop = Loop(tracked, self._metrics, self._settings, self._context.seed, self.device)
        checkpoint, weights = tracked.resumption.checkpoint, tracked.initial_weights
        if self._settings.eval_only and not (weights or checkpoint):
            raise UsageError("eval_only has no weights to evaluate. Give launch.init_from, or the output_dir of a run.")
        if self._settings.eval_only and weights and weights.checkpoint:
            loop.step = weights.checkpoint.step
        if self._lease and checkpoint:
            assert isinstance(checkpoint.manifest.purpose, ResumePoint)
            print(f"Resuming from step {checkpoint.step} ({checkpoint.path}).")
            self._metrics.open(self._lease, checkpoint.step, checkpoint.manifest.purpose.metrics_bytes, loop.report)
        elif self._lease:
            self._metrics.open(self._lease, on_flush=loop.report)
        tracing.attach(loop, tracked, self._context.folder, self.device)
        return loop

    def _nothing(self) -> Iterator[Any]:
        _ = self._loop
        self._tracked.check_initial_weights()
        return iter(())

    def _finish(self) -> None:
        if self._has_begun:
            self._loop.finish()
        if self._lease:
            if not self._metrics.is_open:
                self._metrics.open(self._lease)
            self._metrics.end_row()
            self._metrics.flush()
        if self._has_begun:
            self._loop.report()
            if self._loop.is_through:
                channel().send(LoopsEnded())


_run: Run | None = None


def current() -> Run:
    """This process's run. In a script started by plain `python` or torchrun, it lives in `outputs/<the command>`."""
    global _run
    if _run is None:
        shield_children()
        own_group = not dist.is_initialized()
        _run = Run(context.current())
        if context.of_entry is None:
            atexit.register(_finish_script, _run, os.getpid(), own_group)
    return _run


def finish() -> None:
    if _run:
        _run._finish()


def salvage() -> None:
    """After an exception: gives a save that is under way a moment to be committed."""
    if _run and _run._has_begun:
        _run._tracked.writer.wait(timeout=10)


def _finish_script(run: Run, pid: int, own_group: bool) -> None:
    failed = hasattr(sys, "last_value")
    if os.getpid() == pid and not failed and (not run._has_begun or run._loop.all_left()):
        run._finish()
        if own_group and dist.is_initialized():  # left to the interpreter's exit, gloo may abort the process
            dist.destroy_process_group()
