"""The supervisor: the same on a laptop (many ranks) and in a job (one rank).

It runs no user code and needs no torch, so it still answers when its ranks are stuck.
"""

import os
import queue
import signal
import time
import traceback

from omegaconf import DictConfig

from hydra_launch.config.settings import Settings, read_environment
from hydra_launch.runs.attempt import Move
from hydra_launch.supervisor.allocation import Allocation
from hydra_launch.supervisor.connections import Connections, Member, background
from hydra_launch.supervisor.forkserver import Forkserver
from hydra_launch.supervisor.leader import Leader
from hydra_launch.supervisor.ranks import Ranks
from hydra_launch.training.stopping import STOP_SIGNALS
from hydra_launch.training.supervisor_channel import Message

# The first optimizer imports torch._dynamo, which costs as much as torch itself.
_PRELOAD = ("torch", "torch._dynamo", "hydra_launch.training.run", "hydra_launch.rank.entry")


class Supervisor:
    def __init__(self, settings: Settings, place: Member, ranks: Ranks, site: Allocation | None) -> None:
        """Only the first supervisor leads, and so has a `site`."""
        self._settings, self._place, self._ranks, self._site = settings, place, ranks, site
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._tree = Connections(place, on_order=self._inbox.put, on_report=self._reports.put)
        self._signalled_at = float("inf")

    def signal(self, number: int) -> None:
        """Safe to call from a signal handler."""
        self._signalled_at = min(self._signalled_at, time.monotonic())
        self._inbox.put({"kind": "signal", "number": number})

    def run(self) -> Move | None:
        """The leader's last move, or None if the leader was lost."""
        self._ranks.attach(post=self._inbox.put, report=self._tree.report)
        try:
            self._tree.join(self._settings.start_timeout, lambda: time.monotonic() < self._signalled_at + 5)
            self._tree.report({"kind": "hello", "index": self._place.index, "node": self._place.node})
            if self._site:
                background(self._lead, self._site)
            return self._obey()
        finally:
            self._tree.close()

    def _obey(self) -> Move | None:
        while True:
            try:
                message = self._inbox.get(timeout=1)
            except queue.Empty:
                self._ranks.tick()
                continue
            match message["kind"]:
                case "exit":
                    return Move(message["move"])
                case "orphaned":
                    return None
                case "signal":
                    self._tree.report(message)
                case _:
                    self._ranks.handle(message)

    def _lead(self, site: Allocation) -> None:
        # A requeue signals every process of the job. The commands that this thread runs inherit its mask, and live.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        leader = Leader(self._settings, self._place, site, self._reports, self._tree.order, lambda: self._ranks.step)
        try:
            self._tree.order({"kind": "exit", "move": leader.lead().value})
        except Exception:
            traceback.print_exc()
            self._tree.order({"kind": "orphaned"})


class Forkservers:
    """Keeps one forkserver warm, for the restarts of a run or for one point of a sweep after another."""

    def __init__(self) -> None:
        self._server: Forkserver | None = None

    def suited_to(self, config: DictConfig, settings: Settings, cores: int) -> Forkserver:
        """`cores` is each rank's share."""
        # Read when torch loads, so it is too late to set these in a rank.
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores)))}
        environment |= read_environment(config)
        preload = ("hydra_launch.rank.start", *(_PRELOAD if settings.entry else ()))
        server = self._server
        if not (server and server.is_alive and (server.environment, server.preload) == (environment, preload)):
            self.close()
            server = self._server = Forkserver(environment, preload)
        return server

    def close(self) -> None:
        if self._server:
            self._server.close()
