"""`Run`: what a training loop sees of the launcher."""

import atexit
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, Literal, TypeVar

import torch.distributed as dist
from torch.utils.data import IterableDataset

from hydra_launch.checkpoint.manifest import ResumePoint
from hydra_launch.errors import UsageError
from hydra_launch.libraries import private_wandb
from hydra_launch.protocol import LoopsEnded, UsesRun
from hydra_launch.pytorch import devices
from hydra_launch.training import context, tracing, wandb_feed
from hydra_launch.training.children import shield_children
from hydra_launch.training.data.loader import Loader, Sharing
from hydra_launch.training.data.passes import Surroundings
from hydra_launch.training.data.side_passes import SidePasses
from hydra_launch.training.data.stream import StreamLoader
from hydra_launch.training.loop import Loop
from hydra_launch.training.metrics import Metrics
from hydra_launch.training.ownership import lease_on
from hydra_launch.training.stopping import call_users_handlers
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
        self._side = SidePasses(
            Surroundings(self.device, generators=lambda: self._tracked.generators if self._has_begun else []),
            step=lambda: self.step,
            doubt=lambda reason: self._tracked.resumption.doubt(reason),
        )
        self._side.follow_data_loaders()
        self._loaders = 0
        private_wandb.keep_steps_single()
        channel().send(UsesRun())

    @property
    def step(self) -> int:
        """Inside the loop, the number of this step, from 1. Outside it, the number of the last one."""
        return self._loop.step if self._has_begun else 0

    def loader(
        self, dataset: Any, batch_size: int, *, shuffle: bool = False, drop_last: bool = False, **options: Any
    ) -> Any:
        """A loader whose batches hold `batch_size` samples over all ranks. Other options are DataLoader's."""
        self._loaders += 1
        number = self._loaders
        sharing = Sharing(
            self.rank,
            self.world_size,
            moment=lambda: self._loop.moment() if self._has_begun else (self._context.seed,),
            open_pass=self._side.open,
            is_common=lambda name, value: (
                not self._has_begun or self._tracked.peers.is_common(f"{number}/{name}", value)
            ),
        )
        is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
        kind = StreamLoader if is_stream else Loader
        return kind(dataset, batch_size, sharing, shuffle=shuffle, drop_last=drop_last, **options)

    def track(self, **state: Any) -> None:
        """Adds objects to every checkpoint, and restores them in place if the run is resuming.

        Takes whatever has `state_dict` and `load_state_dict`, random generators, tensors, arrays and containers.
        """
        _ = self._loop
        private_wandb.keep_steps_single()
        self._side.follow_data_loaders()
        self._tracked.track(state)

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, from the epoch at which the run stopped."""
        return self._nothing() if self._settings.eval_only else self._loop.epochs(count)

    def steps(self, batches: Iterable[Batch], *, total: int | None = None) -> Iterator[Batch]:
        """The batches, from the one at which the run stopped. Between two of them it saves, and stops if it must.

        With `total`, passes over the batches follow one another until the loop has taken that many steps.
        """
        if total is not None and (isinstance(total, bool) or not isinstance(total, Real) or total < 0 or total % 1):
            raise UsageError(f"run.steps(total={total!r}) needs a whole number of steps.")
        if self._settings.eval_only:
            return self._nothing()
        return self._loop.steps(batches, None if total is None else int(total))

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
        loop = Loop(tracked, self._metrics, self._side, self._settings, self._context.seed)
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
        if self._lease and self._settings.wandb:
            self._metrics.also_send_to(wandb_feed.Feed(self._settings.wandb, self._context.folder))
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
            self._metrics.close()
        if self._has_begun:
            self._loop.report()
            if self._loop.is_through:
                channel().send(LoopsEnded())
            call_users_handlers()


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
    """After an exception: gives a save that is under way, and what W&B still holds, a moment to be written."""
    if _run and _run._has_begun:
        _run._tracked.writer.wait(timeout=10)
    private_wandb.flush_after_failure()


def _finish_script(run: Run, pid: int, own_group: bool) -> None:
    failed = hasattr(sys, "last_value")
    if os.getpid() == pid and not failed and (not run._has_begun or run._loop.all_left()):
        run._finish()
        if own_group and dist.is_initialized():  # left to the interpreter's exit, gloo may abort the process
            dist.destroy_process_group()
