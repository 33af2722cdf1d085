"""What a callback needs inside another library's loop: when to save, and how to stop."""

import time
from pathlib import Path

from hydra_launch.pytorch.peers import Peers
from hydra_launch.training import context, stopping
from hydra_launch.training.cadence import Cadence, auto_interval
from hydra_launch.training.supervisor_channel import channel


class LibraryLoop:
    """The checkpoints are the library's own, in its own format."""

    def __init__(self, library: str) -> None:
        known = context.current()
        self.folder: Path = known.folder.path / library
        self.settings = known.settings
        self._asked = self._stall = self._total_stall = 0.0
        stopping.shield_children()

    def begin(self, step: int, rank: int, world_size: int) -> None:
        self.peers = Peers(rank, world_size)
        self.cadence = Cadence(
            self.settings.checkpoint_every, self.peers, channel().page, lambda: auto_interval(self._stall, 0)
        )
        stopping.begin_training(step, rank)

    def wants_save(self, step: int) -> bool:
        """Call it on every rank after each update."""
        channel().page.step, self._asked = step, time.time()
        return self.cadence.wants_save(step)

    def saved(self, step: int) -> None:
        """Call it on every rank once a checkpoint is complete. Does not return if the run must stop."""
        self._stall = time.time() - self._asked
        self._total_stall += self._stall
        if self.peers.rank == 0:
            channel().send("saved", name=f"step-{step}", step=step, taken_at=self._asked, stall=self._stall, write=0)
            channel().send(
                "progress",
                fields={
                    "save_seconds": self._total_stall,
                    "stop_seconds": 2 * (self.cadence.longest_gap + self._stall),
                },
            )
        if self.cadence.stopping:
            self.peers.any(True)  # nobody leaves while rank 0 still writes
            raise stopping.stop()
        self.cadence.saved()
