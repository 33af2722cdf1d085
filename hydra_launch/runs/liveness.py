"""The one rule for whether a run is alive: the word of whoever can see its process or job, and else its heartbeat."""

import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from hydra_launch.runs import lease
from hydra_launch.runs.history import History

HEARTBEAT_EVERY = 5  # seconds
SILENCE = 60  # seconds without one, after which a run that nobody can see counts as gone


def is_alive(word: bool | None, heartbeat: Callable[[], float], silence: float = SILENCE) -> bool:
    """`word` is Slurm's or the kernel's, and None where they do not show the job or the process."""
    return time.time() - heartbeat() < silence if word is None else word


def last_heartbeat(history: History) -> float:
    """The latest sign of life of the attempt that is under way, or 0 if none is."""
    attempt = history.open_attempt
    return max(attempt.seen, lease.last_confirmed(history.run, attempt.number)) if attempt else 0


def turns_out_alive(word: bool | None, history: History) -> bool:
    """For one who would take the run over. A recent heartbeat may have been the last, so this waits for the next."""
    first = last_heartbeat(history)
    while is_alive(word, lambda: first):
        if word or last_heartbeat(history) > first:
            return True
        time.sleep(1)
        history.refresh()
    return False


def keep_beating(held: lease.Lease) -> NoReturn:
    while True:
        time.sleep(HEARTBEAT_EVERY)
        with contextlib.suppress(OSError):  # a file server's hiccup
            held.confirm()
