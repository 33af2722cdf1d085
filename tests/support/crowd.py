"""Real supervisors by the thousand, as threads of a few processes, each with a stand-in for its rank."""

import multiprocessing
import os
import resource
import signal
import threading
import time

from omegaconf import OmegaConf

from hydra_launch import protocol
from hydra_launch.config import keys
from hydra_launch.config.settings import read_settings
from hydra_launch.protocol import LOOPBACK
from hydra_launch.runs.attempt import Cause
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History, Launch
from hydra_launch.supervisor.allocation import Allocation
from hydra_launch.supervisor.connections import Member
from hydra_launch.supervisor.supervisor import Supervisor

PROCESSES = 8


class StandIn:
    """Once all have started, the last rank crashes. Once all have started again, it is signalled."""

    step = None

    def __init__(self, index, count, shared):
        self.index, self.count, (self.started, self.moments) = index, count, shared

    def attach(self, post, report):
        self.report = report

    def detach(self):
        pass

    def tick(self):
        pass

    def handle(self, order):
        match order:
            case protocol.Start():
                self._start(order)
            case protocol.Stop():
                self._say(protocol.Stopped())
                self.report(protocol.Exited(self.rank, 143, protocol.Failure(Cause.EXCEPTION, "exit status 143")))
            case protocol.Kill():
                self.report(protocol.Cleared(self.index, None))

    def _start(self, order):
        (self.rank,), self.attempt = order.membership.ranks_of(self.index), order.attempt
        if self.index == 0:
            os.close(order.store_socket)
        with self.started.get_lock():
            self.started.value += 1
            rounds, rest = divmod(self.started.value, self.count)
        if not rest:
            self.moments[rounds] = time.time()
            self._say(protocol.Failure(Cause.EXCEPTION, "boom") if rounds == 1 else protocol.Signalled(signal.SIGTERM))

    def _say(self, report):
        self.report(protocol.FromRank(self.rank, self.attempt, report))


def _host(folder, count, indices, shared):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    settings, run, threads = (
        read_settings(OmegaConf.create(keys.TOP | {"num_gpus": count, "entry": "a:b"})),
        RunFolder(folder),
        [],
    )
    if 0 in indices:
        History(run).record("launched", launch=vars(Launch.by_this_process()))
    for index in indices:
        place = Member(index, count, index // 8, index % 8, f"node{index // 8}", LOOPBACK, run.rendezvous)
        supervisor = Supervisor(
            settings, place, StandIn(index, count, shared), None if index else Allocation(History.of(run))
        )
        threads.append(threading.Thread(target=supervisor.run))
        threads[-1].start()
    for thread in threads:
        thread.join()


def drive(folder, count):
    """Returns the run's history, and the seconds to start, to restart and to stop."""
    context = multiprocessing.get_context("spawn")
    shared = context.Value("i", 0), context.Array("d", [time.time(), 0, 0])
    RunFolder(folder).events.mkdir(parents=True)
    hosts = [
        context.Process(target=_host, args=(folder, count, range(first, count, PROCESSES), shared))
        for first in range(PROCESSES)
    ]
    for host in hosts:
        host.start()
    for host in hosts:
        host.join(120)
        host.kill()
    assert [host.exitcode for host in hosts] == [0] * PROCESSES
    began, started, restarted = shared[1]
    return History.of(RunFolder(folder)), (started - began, restarted - started, time.time() - restarted)
