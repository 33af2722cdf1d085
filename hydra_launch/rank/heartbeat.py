"""Tells the supervisor that this rank is alive, for as long as it is.

A step timer cannot tell an evaluation from a hang. This asks instead whether the main thread still runs Python, or
else whether the rank's other threads or child processes compute.
"""

import _thread
import contextlib
import signal
import threading
import time
from types import FrameType

import psutil

from hydra_launch.protocol import Alive
from hydra_launch.pytorch import private
from hydra_launch.training.supervisor_channel import channel

_SIGNAL = signal.SIGURG  # only simulated, so no system call is ever interrupted
_BUSY = 0.05  # of a core


def start_heartbeat(hang_timeout: float) -> None:
    has_answered = False

    def answer(number: int, frame: FrameType | None) -> None:
        nonlocal has_answered
        has_answered = not private.awaits_loader_worker(frame)  # it polls then, for a worker that may be stuck

    def ask() -> None:
        nonlocal has_answered
        interval = min(hang_timeout / 6, 10)
        used_before: float | None = None
        while True:
            has_answered = False
            _thread.interrupt_main(_SIGNAL)
            time.sleep(interval)
            used = None if has_answered else _helpers_cpu_seconds()
            helpers_work = used is not None and used_before is not None and abs(used - used_before) > _BUSY * interval
            if used is None or helpers_work:
                channel().send(Alive())
            used_before = used

    signal.signal(_SIGNAL, answer)
    threading.Thread(target=ask, daemon=True).start()


def _helpers_cpu_seconds() -> float:
    rank = psutil.Process()
    # Not the main thread, which spins while it waits for a GPU, nor NCCL's own.
    ours = {thread.native_id for thread in threading.enumerate()} - {
        threading.main_thread().native_id,
        threading.get_native_id(),
    }
    used = sum(thread.user_time + thread.system_time for thread in rank.threads() if thread.id in ours)
    for child in rank.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            used += sum(child.cpu_times()[:4])
    return used + sum(rank.cpu_times()[2:4])
