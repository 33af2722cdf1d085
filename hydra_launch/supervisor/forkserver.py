"""A process that imports torch once, touches no GPU, and forks ranks in milliseconds.

It also owns every process that a rank leaves behind, and kills them all when its supervisor goes, however that goes.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from hydra_launch.config.layout import PACKAGE
from hydra_launch.supervisor.connections import background
from hydra_launch.training.stopping import STOP_SIGNALS
from hydra_launch.training.supervisor_channel import Message

_FRAME = 4096
_MARK = "HYDRA_LAUNCH_FORKSERVER"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Forkserver:
    """The supervisor's end. `on_message` hears `forked`, `exited`, `cleared`, and `gone` if the server dies."""

    def __init__(self, environment: Mapping[str, str], preload: Sequence[str]) -> None:
        self.environment, self.preload = dict(environment), tuple(preload)
        self.on_message: Callable[[Message], None] = lambda message: None
        self._mark = secrets.token_hex(8)
        self._socket, theirs = socket.socketpair()
        # The folder that the command was typed in stays off the path: ranks import from the snapshot.
        path = [entry for entry in sys.path[1:] if entry] + [str(PACKAGE.parent)]
        if Path(sys.path[0]).resolve() == PACKAGE.parent:
            path.insert(0, path.pop())
        call = f"from {__name__} import main; main({theirs.fileno()}, {self.preload!r})"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"import sys; sys.path[:] = {path!r}; {call}"],
                env={**os.environ, **environment, _MARK: self._mark},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the supervisor alone
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._forked = False
        background(self._listen)

    @property
    def is_alive(self) -> bool:
        return self._socket.fileno() >= 0

    def fork(self, task: Message, descriptors: Sequence[int]) -> None:
        self._forked = True
        self._send(task, descriptors)

    def clear(self) -> None:
        """Kills everything that was forked, and whatever that started."""
        self._send({"kind": "clear"}, [])

    def close(self) -> None:
        self.on_message = lambda message: None
        if not self._forked:
            self._process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=0.2)

    def _send(self, task: Message, descriptors: Sequence[int]) -> None:
        with contextlib.suppress(OSError):  # `gone` follows
            socket.send_fds(self._socket, [json.dumps(task).encode().ljust(_FRAME)], descriptors)

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._socket, self._socket.makefile("rb") as lines:
            for line in lines:
                self.on_message(json.loads(line))
        if self._process.wait() and self._forked:
            # It was killed, so its orphans are known only by the variable that they inherited.
            for process in psutil.process_iter(["environ"]):
                if (process.info["environ"] or {}).get(_MARK) == self._mark:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        self.on_message({"kind": "gone"})


def main(descriptor: int, preload: Sequence[str]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    gc.disable()  # it would only slow the imports, and later touch pages that the ranks share
    for module in preload:
        with contextlib.suppress(Exception):  # the rank meets the same error, and reports it properly
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=descriptor) as supervisor:
        task, descriptors = _serve(supervisor)
    # Only a child gets here. It goes on as an ordinary program, with atexit and all.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    importlib.import_module(task["module"]).main(task, *descriptors)


def _serve(supervisor: socket.socket) -> tuple[Message, list[int]]:
    wakeup, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)

    def tell(kind: str, **fields: object) -> None:
        with contextlib.suppress(OSError):
            supervisor.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    while True:
        ready, _, _ = select.select([supervisor.fileno(), wakeup], [], [])
        if wakeup in ready:
            os.read(wakeup, 4096)
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    tell("exited", pid=ended[0], code=os.waitstatus_to_exitcode(ended[1]))
            continue
        task, descriptors = _receive(supervisor)
        if task is None:
            _kill_descendants()
            os._exit(0)
        if task["kind"] == "clear":
            _kill_descendants()
            tell("cleared")
        elif pid := os.fork():
            tell("forked", pid=pid, rank=task.get("rank"))
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(wakeup)
            os.close(alarm)
            return task, descriptors


def _receive(supervisor: socket.socket) -> tuple[Message | None, list[int]]:
    try:
        frame, descriptors, _, _ = socket.recv_fds(supervisor, _FRAME, 8)
        frame += supervisor.recv(_FRAME - len(frame), socket.MSG_WAITALL) if len(frame) < _FRAME else b""
        return json.loads(frame), descriptors
    except (OSError, ValueError):
        return None, []


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
