"""A rank's tie to its supervisor: a pipe for reports, and a page of shared memory. Needs no torch."""

import contextlib
import os
import threading
from functools import cache

from hydra_launch.protocol import CHANNEL_VARIABLE, Page, RankReport, encode


class SupervisorChannel:
    """Under plain `python` or torchrun there is no supervisor, and reports go nowhere."""

    def __init__(self, pipe: int | None = None, page: int = -1) -> None:
        self.page = Page(page)
        self._pipe = pipe
        self._lock = threading.RLock()

    @property
    def supervised(self) -> bool:
        return self._pipe is not None

    def send(self, report: RankReport) -> None:
        data = encode(report)
        with self._lock:
            while data and self._pipe is not None:
                data = data[os.write(self._pipe, data) :]


@cache
def channel() -> SupervisorChannel:
    """This process's own. A child of a rank inherits the variable but not the descriptors, and gets none."""
    if CHANNEL_VARIABLE in os.environ:
        pipe, page, inode = map(int, os.environ[CHANNEL_VARIABLE].split(","))
        with contextlib.suppress(OSError):
            if os.fstat(page).st_ino == inode:
                return SupervisorChannel(pipe, page)
    return SupervisorChannel()
