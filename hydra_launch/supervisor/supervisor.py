"""The supervisor: the same on a laptop (many ranks) and in a job (one rank).

It runs no user code and needs no torch, so it still answers when its ranks are stuck.
"""

import math
import queue
import signal
import time
import traceback

from hydra_launch.config.settings import Settings
from hydra_launch.protocol import STOP_SIGNALS, Exit, Order, Orphaned, Report, ServerNews, Signalled
from hydra_launch.supervisor.allocation import Allocation
from hydra_launch.supervisor.connections import Connections, Member, background
from hydra_launch.supervisor.crew import Crew
from hydra_launch.supervisor.leader import Leader
from hydra_launch.supervisor.ranks import Ranks


class Supervisor:
    def __init__(self, settings: Settings, member: Member, ranks: Ranks, allocation: Allocation | None) -> None:
        """Only the first supervisor leads, and so has an `allocation`."""
        self._settings, self._member, self._ranks, self._allocation = settings, member, ranks, allocation
        self._inbox: queue.SimpleQueue[Order | ServerNews | Signalled] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._connections = Connections(member, on_order=self._inbox.put, on_report=self._reports.put)
        self._signalled_at = math.inf

    def signal(self, number: int) -> None:
        """Safe to call from a signal handler."""
        self._signalled_at = min(self._signalled_at, time.monotonic())
        self._inbox.put(Signalled(number))

    def run(self) -> Exit | Orphaned:
        """Returns the last order that it got. However this is left, none of its ranks runs on."""
        self._ranks.attach(post=self._inbox.put, report=self._connections.report)
        try:
            self._connections.join(self._settings.start_timeout, lambda: time.monotonic() < self._signalled_at + 5)
            if self._allocation:
                background(self._lead, self._allocation)
            return self._obey()
        finally:
            self._ranks.detach()
            self._connections.close()

    def _obey(self) -> Exit | Orphaned:
        while True:
            try:
                message = self._inbox.get(timeout=1)
            except queue.Empty:
                self._ranks.tick()
                continue
            match message:
                case Exit() | Orphaned():
                    return message
                case Signalled(number):
                    self._connections.report(Signalled(number, code_may_act=self._ranks.may_act_on(number)))
                case _:
                    self._ranks.handle(message)

    def _lead(self, allocation: Allocation) -> None:
        # A requeue signals every process of the job. The commands that this thread runs inherit its mask, and live.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        crew = Crew(self._member.count, self._reports, self._connections.order)
        move = None
        try:
            move = Leader(self._settings, self._member, allocation, crew, lambda: self._ranks.step).lead()
        except Exception:
            traceback.print_exc()
        self._connections.order(Exit(move))
