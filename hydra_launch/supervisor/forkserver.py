"""The supervisor's end of the forkserver, whose own process runs `rank/forkserver.py`."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil
from omegaconf import DictConfig

from hydra_launch.config.layout import PACKAGE
from hydra_launch.config.settings import Settings, read_environment
from hydra_launch.protocol import FRAME, STOP_SIGNALS, Fork, Kill, ServerGone, ServerNews, decode, encode
from hydra_launch.supervisor.connections import background

_MARK = "HYDRA_LAUNCH_FORKSERVER"

# The first optimizer imports torch._dynamo, which costs as much as torch itself.
_PRELOAD = ("torch", "torch._dynamo", "hydra_launch.rank.entry")


class Forkserver:
    def __init__(self, environment: Mapping[str, str], preload: Sequence[str]) -> None:
        self.environment, self.preload = dict(environment), tuple(preload)
        self.on_news: Callable[[ServerNews], None] = lambda news: None
        self.is_alive = True
        self._mark = secrets.token_hex(8)
        self._has_forked = False
        # A script must import the release that supervises it, although another may be installed or in its snapshot.
        self.launcher_path = tempfile.mkdtemp(prefix="hydra-launch-")
        Path(self.launcher_path, PACKAGE.name).symlink_to(PACKAGE)
        Path(self.launcher_path, "sitecustomize.py").symlink_to(PACKAGE / "rank" / "sitecustomize.py")
        self._socket, theirs = socket.socketpair()
        # The folder that the command was typed in stays off the path: ranks import from the snapshot.
        path = [entry for entry in sys.path[1:] if entry] + [str(PACKAGE.parent)]
        if Path(sys.path[0]).resolve() == PACKAGE.parent:
            path.insert(0, path.pop())
        arguments = (theirs.fileno(), self.preload, self.launcher_path)
        program = (
            f"import sys; sys.path[:] = {path!r}; from hydra_launch.rank.forkserver import main; main{arguments!r}"
        )
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                env={**os.environ, **environment, _MARK: self._mark},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the supervisor alone
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        background(self._listen)

    @property
    def pid(self) -> int:
        return self._process.pid

    def fork(self, task: Fork, descriptors: Sequence[int]) -> None:
        self._has_forked = True
        self._send(task, descriptors)

    def kill_all(self) -> None:
        """Kills everything that was forked, and whatever that started."""
        self._send(Kill(), [])

    def close(self) -> None:
        """The server kills everything below it, and exits."""
        self.on_news, self.is_alive = lambda news: None, False
        if not self._has_forked:
            self._process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=0.2)
        shutil.rmtree(self.launcher_path, ignore_errors=True)

    def _send(self, task: Fork | Kill, descriptors: Sequence[int]) -> None:
        with contextlib.suppress(OSError):  # `ServerGone` follows
            socket.send_fds(self._socket, [encode(task).ljust(FRAME)], descriptors)

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._socket, self._socket.makefile("rb") as lines:
            for line in lines:
                self.on_news(decode(line))
        self.is_alive = False
        if self._process.wait() and self._has_forked:
            # It was killed, so its orphans are known only by the variable that they inherited.
            for process in psutil.process_iter(["environ"]):
                if (process.info["environ"] or {}).get(_MARK) == self._mark:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        self.on_news(ServerGone())


class Forkservers:
    """Keeps one forkserver warm, for the restarts of a run or for one point of a sweep after another."""

    def __init__(self) -> None:
        self._server: Forkserver | None = None

    def suited_to(self, config: DictConfig, settings: Settings, cores: int) -> Forkserver:
        """`cores` is each rank's share."""
        # Read when torch loads, so it is too late to set these in a rank.
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores)))}
        environment |= read_environment(config)
        preload = () if settings.is_script else _PRELOAD
        server = self._server
        if not (server and server.is_alive and (server.environment, server.preload) == (environment, preload)):
            self.close()
            server = self._server = Forkserver(environment, preload)
        return server

    def close(self) -> None:
        if self._server:
            self._server.close()
