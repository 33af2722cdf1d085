"""Runs a plan on this machine, queued over its GPUs."""

import contextlib
import os
import queue
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from omegaconf import OmegaConf

from hydra_launch.config.points import Point
from hydra_launch.config.settings import Settings, read_environment
from hydra_launch.errors import UsageError
from hydra_launch.protocol import LOOPBACK, STOP_SIGNALS, Exit
from hydra_launch.runs.attempt import Move
from hydra_launch.runs.folder import OUTPUTS
from hydra_launch.submit.plan import Planned
from hydra_launch.supervisor.allocation import Allocation
from hydra_launch.supervisor.connections import Member, background
from hydra_launch.supervisor.forkserver import Forkservers
from hydra_launch.supervisor.ranks import Ranks
from hydra_launch.supervisor.supervisor import Supervisor


@cache
def visible_gpus() -> list[str]:
    """As CUDA names them, numbers or UUIDs, found without loading it."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(takewhile(lambda name: name and not name.startswith("-"), map(str.strip, listed.split(","))))
    if not shutil.which("nvidia-smi"):
        return []
    done = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [line for line in done.stdout.split() if line.startswith("GPU-")]


def _gpus_for(settings: Settings) -> list[str]:
    return [] if settings.device == "cpu" else visible_gpus()


def check(point: Point) -> None:
    settings = point.settings
    if point.config["launch"]["env"]:
        read_environment(OmegaConf.create(point.config | {"output_dir": ""}))
    found = len(_gpus_for(settings))
    if (found or settings.device == "cuda") and settings.num_gpus > found:
        raise UsageError(
            f"num_gpus={settings.num_gpus}, but this machine shows {found}.\n"
            "Lower it, add +slurm=PROFILE, or set launch.device=cpu."
        )


@dataclass(eq=False)
class _Running:
    supervisor: Supervisor
    servers: Forkservers
    gpus: list[str]


def run_here(runs: Sequence[Planned], show: Callable[[], None]) -> int | None:
    """Returns when all runs have ended, with the signal that stopped them if one did."""
    waiting, free = list(reversed(runs)), list(visible_gpus())
    running: list[_Running] = []
    ended: queue.SimpleQueue[_Running] = queue.SimpleQueue()
    warm: list[Forkservers] = []

    def supervise(entry: _Running) -> None:
        try:
            entry.supervisor.run()
        finally:
            ended.put(entry)

    with _signals_to(lambda: [entry.supervisor for entry in running]) as signals, contextlib.ExitStack() as stack:
        while running or (waiting and not signals):
            while waiting and not signals:
                point, history = waiting[-1].point, waiting[-1].history
                need = point.settings.num_gpus if _gpus_for(point.settings) else 0
                # A run on CPUs takes all the cores, so those go one at a time.
                if need > len(free) or (running and not need):
                    break
                waiting.pop()
                gpus, free = free[:need], free[need:]
                servers = warm.pop() if warm else stack.enter_context(contextlib.closing(Forkservers()))
                supervisor = _supervisor(point, servers, gpus if need and len(runs) > 1 else None, Allocation(history))
                running.append(_Running(supervisor, servers, gpus))
                background(supervise, running[-1])
            with contextlib.suppress(queue.Empty):
                entry = ended.get(timeout=0.1)
                running.remove(entry)
                free += entry.gpus
                warm.append(entry.servers)
            show()
    return signals[0] if signals else None


def join(point: Point) -> Move | None:
    """Lends this machine's ranks to the run that machine 0 leads."""
    with contextlib.closing(Forkservers()) as servers:
        supervisor = _supervisor(point, servers, None, None)
        with _signals_to(lambda: [supervisor]):
            try:
                last_order = supervisor.run()
            except TimeoutError as error:
                raise UsageError(
                    f"{error}.\nRun the command on machine 0 too, in a folder that all machines share."
                ) from error
    return last_order.move if isinstance(last_order, Exit) else None


def _supervisor(
    point: Point, servers: Forkservers, gpus: list[str] | None, allocation: Allocation | None
) -> Supervisor:
    settings = point.settings
    host, port = settings.meeting_point or (LOOPBACK, 0)
    if host == "localhost":
        host = LOOPBACK
    member = Member(
        index=settings.machine_rank,
        count=settings.num_machines,
        first_local_rank=0,
        machine=settings.machine_rank,
        node=socket.gethostname(),
        host=socket.gethostname() if settings.machine_rank and host != LOOPBACK else host,
        addresses=Path(point.output_dir or OUTPUTS).expanduser().absolute() / f".rendezvous-{host}-{port}",
        port=port,
    )
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = usable // max(settings.num_gpus, len(_gpus_for(settings)))
    config = (
        allocation.history.run.load_config()
        if allocation
        else OmegaConf.create({**point.config, "output_dir": point.output_dir or "???"})
    )
    return Supervisor(
        settings, member, Ranks(settings, member, lambda: servers.suited_to(config, settings, cores), gpus), allocation
    )


@contextlib.contextmanager
def _signals_to(supervisors: Callable[[], list[Supervisor]]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for supervisor in supervisors():
            supervisor.signal(number)

    # A closed terminal also stops the run with a save, unless nohup said to go on.
    numbers = [*STOP_SIGNALS, *([] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP])]
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
