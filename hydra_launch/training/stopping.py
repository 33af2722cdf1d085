"""Keeps a rank alive through a signal, so that there is time to save."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from hydra_launch import protocol
from hydra_launch.protocol import STOP_SIGNALS
from hydra_launch.training.supervisor_channel import channel

_received: list[int] = []
_users_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}


class Stopped(SystemExit):
    """Unwinds the user's code once the state is saved. `except Exception` does not catch it."""


def stop() -> Stopped:
    call_users_handlers()
    channel().send(protocol.Stopped())
    return Stopped(128 + (_received[0] if _received else signal.SIGTERM))


def begin_training(step: int, rank: int) -> None:
    """From here on a signal only asks to stop. The supervisor, if there is one, decides whether to."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            before = signal.signal(number, _note)
            if callable(before) and before not in (_note, signal.default_int_handler):
                _users_handlers[number] = before
    channel().page.step = step
    if rank == 0:
        channel().send(protocol.TrainingBegan(step, time.time()))


def call_users_handlers() -> None:
    """Only once the state is saved, since a handler may well exit, or have the loop left."""
    numbers = _received or ([signal.SIGTERM] if channel().page.must_stop else [])
    for number in numbers:
        if handler := _users_handlers.pop(number, None):
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                handler(number, sys._getframe())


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
