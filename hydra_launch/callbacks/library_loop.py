"""What a callback needs inside another library's loop: when to save, and how to stop."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from hydra_launch.protocol import LoopsEnded, Progress, Saved, UsesRun
from hydra_launch.pytorch.peers import Peers
from hydra_launch.training import context, stopping
from hydra_launch.training.cadence import Cadence, auto_interval
from hydra_launch.training.children import shield_children
from hydra_launch.training.ownership import lease_on
from hydra_launch.training.supervisor_channel import channel

_REPORT_EVERY = 2  # seconds


class LibraryLoop:
    """The checkpoints are the library's own, in its own format."""

    def __init__(self) -> None:
        known = context.current()
        self.run, self.settings = known.folder, known.settings
        self.has_begun = False
        self._asked = self._stall = self._total_stall = self._reported = 0.0
        self._metrics: dict[str, float] = {}
        shield_children()
        channel().send(UsesRun())

    def begin(self, step: int, rank: int, world_size: int, total_steps: int | None) -> None:
        self.has_begun, self._total_steps = True, total_steps
        self.lease = lease_on(self.run) if rank == 0 else None
        self.peers = Peers(rank, world_size)
        self.cadence = Cadence(
            self.settings.checkpoint_every, self.peers, channel().page, lambda: auto_interval(self._stall, 0)
        )
        stopping.begin_training(step, rank)

    def wants_save(self, step: int) -> bool:
        """Call it on every rank after each update."""
        channel().page.step, self._asked = step, time.time()
        return self.cadence.wants_save(step)

    def begin_save(self) -> None:
        """For a save that does not follow `wants_save` at once."""
        self._asked = time.time()

    def report(self, metrics: Mapping[str, Any], at_once: bool = False) -> None:
        """For `status`. To read a metric may wait for the GPU, so most calls do nothing."""
        if self.peers.rank == 0 and (at_once or time.monotonic() - self._reported > _REPORT_EVERY):
            self._reported = time.monotonic()
            for name, value in metrics.items():
                with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it is no single number
                    self._metrics[name] = float(value)
            stop_seconds = 2 * (self.cadence.longest_gap + self._stall)
            channel().send(Progress(self._metrics, self._total_steps, self._total_stall, stop_seconds))

    def saved(self, step: int) -> None:
        """Call it on every rank once a checkpoint is complete. Does not return if the run must stop."""
        self._stall = time.time() - self._asked
        self._total_stall += self._stall
        if self.peers.rank == 0:
            channel().send(Saved(f"step-{step}", step, self._asked, self._stall, write=0))
            self.report({}, at_once=True)
        if self.cadence.stopping:
            self.peers.barrier()  # nobody leaves while rank 0 still writes
            raise stopping.stop()
        self.cadence.saved()

    def end(self, ran_out: bool) -> None:
        """Call it on every rank when the library's training is over. `ran_out` if it took its last step."""
        if ran_out or not (stopping.was_told() or stopping.code_hears_signals()):
            channel().send(LoopsEnded())
