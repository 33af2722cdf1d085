"""A process that imports torch once, touches no GPU, and forks ranks in milliseconds.

It also owns every process that a rank leaves behind, and kills them all when its supervisor goes, however that goes.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import resource
import select
import shutil
import signal
import socket
import sys
from collections.abc import Sequence

import psutil

from hydra_launch import protocol
from hydra_launch.protocol import FRAME, STOP_SIGNALS, Fork, Kill, ServerNews
from hydra_launch.rank import run_heartbeat, start, store

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(descriptor: int, preload: Sequence[str], launcher_path: str) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with contextlib.suppress(ValueError, OSError):  # gloo needs a socket for each peer, and the store for each rank
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # it would only slow the imports, and later touch pages that the ranks share
    for module in preload:
        with contextlib.suppress(Exception):  # the rank meets the same error, and reports it properly
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=descriptor) as supervisor:
        task, descriptors = _serve(supervisor)
    if task is None:
        _kill_descendants()
        shutil.rmtree(launcher_path, ignore_errors=True)
        os._exit(0)
    # A child goes on as an ordinary program, with atexit and all.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    match task:
        case protocol.ForkRank():
            start.main(task, *descriptors)
        case protocol.ForkStore():
            store.main(task, *descriptors)
        case protocol.ForkRunHeartbeat():
            run_heartbeat.main(task)


def _serve(supervisor: socket.socket) -> tuple[Fork | None, list[int]]:
    """Returns in each child with its task, and in the server itself with none, once the supervisor has gone."""
    wakeup, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)

    def tell(news: ServerNews) -> None:
        with contextlib.suppress(OSError):
            supervisor.sendall(protocol.encode(news))

    while True:
        ready, _, _ = select.select([supervisor.fileno(), wakeup], [], [])
        if wakeup in ready:
            os.read(wakeup, 4096)
            for reaped in _reap():
                tell(reaped)
            continue
        task, descriptors = _receive(supervisor)
        if task is None:
            return None, []
        if isinstance(task, Kill):
            _kill_descendants()
            tell(protocol.AllKilled())
            continue
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(wakeup)
            os.close(alarm)
            return task, descriptors
        if isinstance(task, protocol.ForkRank):
            tell(protocol.Forked(task.rank, pid))
        for descriptor in descriptors:
            os.close(descriptor)


def _receive(supervisor: socket.socket) -> tuple[Fork | Kill | None, list[int]]:
    try:
        frame, descriptors, _, _ = socket.recv_fds(supervisor, FRAME, 8)
        if len(frame) < FRAME:
            frame += supervisor.recv(FRAME - len(frame), socket.MSG_WAITALL)
        return protocol.decode(frame), descriptors
    except (OSError, ValueError):
        return None, []


def _reap() -> list[protocol.Reaped]:
    reaped = []
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            reaped.append(protocol.Reaped(pid, os.waitstatus_to_exitcode(status)))
    return reaped


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)
        _reap()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
