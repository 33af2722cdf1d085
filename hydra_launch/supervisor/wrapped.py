"""A shell script passes no signal on. This finds the programs that it has started, which are the ones that save."""

import contextlib
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


@dataclass(frozen=True)
class Wrapped:
    shells: list[psutil.Process]
    programs: list[psutil.Process]  # the outermost that are Python or handle a signal, and so not `tee`

    @property
    def is_running(self) -> bool:
        return any(map(_is_running, self.programs))


def wrapped_by(forkserver: int, rank: int) -> Wrapped:
    """They are known by their environment, since a shell that has died has left them to the forkserver."""
    found = Wrapped([], [])
    waiting = _children(forkserver)
    while waiting:
        process = waiting.pop()
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RANK") != str(rank):
                continue
            program = Path(process.exe()).name
            if program in _SHELLS:
                found.shells.append(process)
            elif program.startswith("python") or any(handles(process.pid, n) for n in (signal.SIGUSR2, signal.SIGTERM)):
                found.programs.append(process)
                continue
            waiting += process.children()
    return found


def handles(pid: int, number: int) -> bool:
    try:
        caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[0]
    except OSError:
        return False
    return bool(int(caught, 16) >> (number - 1) & 1)


def _children(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children()
    except psutil.Error:
        return []


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
