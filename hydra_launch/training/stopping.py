"""Keeps a rank and its DataLoader workers alive through a signal, so that there is time to save."""

import atexit
import multiprocessing
import signal
import threading
import time
from functools import cache
from multiprocessing.process import BaseProcess
from types import FrameType

from hydra_launch import protocol
from hydra_launch.protocol import STOP_SIGNALS
from hydra_launch.training.supervisor_channel import channel

_received: list[int] = []


class Stopped(SystemExit):
    """Unwinds the user's code once the state is saved. `except Exception` does not catch it."""


def stop() -> Stopped:
    channel().send(protocol.Stopped())
    return Stopped(128 + (_received[0] if _received else signal.SIGTERM))


def begin_training(step: int, rank: int) -> None:
    """From here on a signal only asks to stop. The supervisor, if there is one, decides whether to."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, _note)
    channel().page.step = step
    if rank == 0:
        channel().send(protocol.TrainingBegan(step, time.time()))


def was_told() -> bool:
    """Whether a notice to stop may have reached this rank."""
    return channel().page.must_stop or bool(_received)


def code_hears_signals() -> bool:
    """Whether the user's code has put handlers of its own in place of ours, and so may cut its training short."""
    return any(signal.getsignal(number) is not _note for number in (signal.SIGTERM, signal.SIGUSR2))


def _note(number: int, frame: FrameType | None) -> None:
    if channel().supervised:
        channel().send(protocol.Signalled(number))
    elif number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    else:
        channel().page.ask_to_stop()
    _received.append(number)


@cache
def shield_children() -> None:
    """Slurm signals every process of a job, and a DataLoader worker that dies of it takes its rank along.

    Blocked signals are inherited under every start method, from a child's first instruction on. Since TERM then
    cannot end a child, `terminate` has to kill.
    """
    start = BaseProcess.start

    def start_shielded(process: BaseProcess) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _exit_quietly()

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]
    BaseProcess.terminate = BaseProcess.kill  # type: ignore[method-assign]


@cache
def _exit_quietly() -> None:
    """Ends the daemonic children at exit ahead of multiprocessing, whose TERM they would not hear."""

    def end_children() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch reports its workers' deaths as errors
        for child in multiprocessing.active_children():
            if child.daemon:
                child.kill()

    atexit.register(end_children)
