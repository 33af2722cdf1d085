"""A rank's tie to its supervisor. Both ends use this module, so it needs no torch."""

import json
import mmap
import os
import threading
from functools import cache
from typing import Any

Message = dict[str, Any]

VARIABLE = "HYDRA_LAUNCH_LINK"
RUN_DIR = "HYDRA_LAUNCH_RUN_DIR"
DRILL = "HYDRA_LAUNCH_DRILL"


class Page:
    """Memory shared by a rank and its supervisor. It costs a step nothing, and outlives a rank that is killed."""

    SIZE = 16

    def __init__(self, descriptor: int = -1) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("q")

    @property
    def step(self) -> int | None:
        """The steps completed, or None while the rank has not begun to train."""
        return self._cells[0] - 1 if self._cells[0] else None

    @step.setter
    def step(self, step: int) -> None:
        self._cells[0] = step + 1

    @property
    def must_stop(self) -> bool:
        return bool(self._cells[1])

    def ask_to_stop(self) -> None:
        self._cells[1] = 1


class SupervisorChannel:
    """Under plain `python` or torchrun there is no supervisor, and messages go nowhere."""

    def __init__(self, pipe: int | None = None, page: int = -1) -> None:
        self.page = Page(page)
        self._pipe = pipe
        self._lock = threading.RLock()

    @property
    def supervised(self) -> bool:
        return self._pipe is not None

    def send(self, kind: str, **fields: Any) -> None:
        data = (json.dumps({"kind": kind, **fields}, default=jsonable) + "\n").encode()
        with self._lock:
            while data and self._pipe is not None:
                data = data[os.write(self._pipe, data) :]


@cache
def channel() -> SupervisorChannel:
    """This process's link. A child of a rank inherits the variable but not the descriptors, and gets none."""
    if VARIABLE in os.environ:
        pipe, page, inode = map(int, os.environ[VARIABLE].split(","))
        try:
            if os.fstat(page).st_ino == inode:
                return SupervisorChannel(pipe, page)
        except OSError:
            pass
    return SupervisorChannel()


def jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
