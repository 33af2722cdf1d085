"""Tells the supervisor that this rank is alive, for as long as it is.

A step timer cannot tell an evaluation from a hang. This asks instead whether the main thread still runs Python, or
else whether the rank's other threads or child processes compute.
"""

import _thread
import contextlib
import signal
import threading
import time
import traceback
from types import FrameType

import psutil

from hydra_launch.supervisor.connections import background
from hydra_launch.training.supervisor_channel import channel

_SIGNAL = signal.SIGURG  # only simulated, so no system call is ever interrupted
_BUSY = 0.05  # of a core


def start_heartbeat(hang_timeout: float) -> None:
    answered = [False]

    def answer(number: int, frame: FrameType | None) -> None:
        # A DataLoader polls while it waits for a worker that may be stuck.
        answered[0] = all(caller.f_code.co_name != "_try_get_data" for caller, _ in traceback.walk_stack(frame))

    def ask() -> None:
        interval, used = min(hang_timeout / 6, 10), None
        while True:
            answered[0] = False
            _thread.interrupt_main(_SIGNAL)
            time.sleep(interval)
            before, used = used, None if answered[0] else _helpers_cpu_seconds()
            if used is None or (before is not None and abs(used - before) > _BUSY * interval):
                channel().send("alive")

    signal.signal(_SIGNAL, answer)
    background(ask)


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
