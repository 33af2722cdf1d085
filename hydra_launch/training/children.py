"""Slurm signals every process of a job. A rank's children must outlive that, or the rank fails before it has saved.

So they start with the stop signals ignored, as under `nohup`, and may still set handlers of their own. A parent that
sends TERM to one that would not hear it kills it instead.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from hydra_launch.libraries import wandb_service
from hydra_launch.protocol import STOP_SIGNALS


@functools.cache
def shield_children() -> None:
    _shield_processes()
    _shield_programs()
    wandb_service.shield()
    os.kill, os.killpg = _insisting(os.kill), _insisting(os.killpg)


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """A child inherits the mask, which covers it from its first instruction until it ignores them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _shield_processes() -> None:
    start = BaseProcess.start

    def start_shielded(process: BaseProcess) -> None:
        vars(process)["run"] = functools.partial(_run_shielded, process, vars(process).get("run"))
        try:
            with _signals_held():
                start(process)
        finally:
            del vars(process)["run"]
        _exit_quietly()

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]


def _run_shielded(process: BaseProcess, own_run: Callable[[], None] | None) -> None:
    """In the child, under any start method."""
    shield_children()
    _ignore_signals()
    # A DataLoader's worker sets a handler that ends it, so there they stay blocked.
    if getattr(vars(process).get("_target"), "__name__", "") == "_worker_loop":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    return own_run() if own_run else type(process).run(process)


def _shield_programs() -> None:
    start: Any = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_shielded(self: Any, *arguments: Any, preexec_fn: Callable[[], Any] | None = None, **options: Any) -> None:
        def prepare() -> None:
            _ignore_signals()
            if preexec_fn:
                preexec_fn()

        with _signals_held():
            start(self, *arguments, preexec_fn=prepare, **options)

    subprocess.Popen.__init__ = start_shielded  # type: ignore[method-assign]


def _insisting(send: Callable[[int, int], None]) -> Callable[[int, int], None]:
    def send_or_kill(pid: int, number: int, /) -> None:
        is_unheard = number in (signal.SIGTERM, signal.SIGINT) and _is_descendant(pid) and _is_deaf(pid, number)
        send(pid, signal.SIGKILL if is_unheard else number)

    return send_or_kill


def _is_descendant(pid: int) -> bool:
    while pid > 1:
        if (pid := int(_status(pid).get("PPid", 0))) == os.getpid():
            return True
    return False


def _is_deaf(pid: int, number: int) -> bool:
    status = _status(pid)
    return any(int(status.get(name, "0"), 16) >> (number - 1) & 1 for name in ("SigIgn", "SigBlk"))


def _status(pid: int) -> dict[str, str]:
    with contextlib.suppress(OSError):
        return dict(re.findall(r"^(\w+):\s*(\S+)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.M))
    return {}


@functools.cache
def _exit_quietly() -> None:
    """Ends the daemonic children at exit ahead of multiprocessing, or torch would report its workers' deaths."""

    def end_children() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for child in multiprocessing.active_children():
            if child.daemon:
                child.terminate()

    atexit.register(end_children)
