"""The lease under which rank 0 writes: its supervisor's, or under plain `python` and torchrun one of its own."""

import atexit
import contextlib
import dataclasses
import os
import socket
import sys
import threading
import time
from functools import cache
from typing import NoReturn

from hydra_launch.protocol import ATTEMPT_VARIABLE
from hydra_launch.runs import liveness
from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History, Launch
from hydra_launch.runs.lease import Lease, end_this_process, revoke


@cache
def lease_on(run: RunFolder) -> Lease:
    if ATTEMPT_VARIABLE in os.environ:
        return Lease(run, int(os.environ[ATTEMPT_VARIABLE]), on_loss=end_this_process)
    run.events.mkdir(parents=True, exist_ok=True)
    history, has_let_go = History(run), threading.Event()
    attempt = _claim(history, int(os.environ.get("WORLD_SIZE", 1)))

    def on_loss() -> NoReturn:
        if has_let_go.is_set():
            raise SystemExit  # which quietly ends a thread that outlived the training
        end_this_process()

    def let_go(pid: int) -> None:
        if os.getpid() == pid:
            has_let_go.set()
            with contextlib.suppress(OSError):
                revoke(run, attempt.number)
                attempt.seen, attempt.cleared = time.time(), True
                _close(history, attempt)

    lease = Lease(run, attempt.number, on_loss)
    lease.take(history)
    atexit.register(let_go, os.getpid())
    threading.Thread(target=liveness.keep_beating, args=[lease], daemon=True).start()
    return lease


def _claim(history: History, world_size: int) -> Attempt:
    while True:
        history.refresh()
        if other := history.open_attempt:
            launch = history.launch
            word = launch.process_is_running() if launch and not launch.submission else None
            if liveness.turns_out_alive(word, history):
                _refuse(history.run, launch)
            _close(history, other)
            continue
        now = time.time()
        attempt = Attempt(len(history.attempts) + 1, None, [socket.gethostname()], world_size, now, now, uses_run=True)
        is_launched = history.claim("launched", launch=vars(Launch.by_this_process()))
        if is_launched and history.claim("started", attempt=attempt.to_json()):
            return attempt


def _close(history: History, attempt: Attempt) -> None:
    ending = Ending(Cause.VANISHED, "it ended with no supervisor to judge how")
    history.record_ending(dataclasses.replace(attempt, ending=ending, move=Move.STOP))


def _refuse(run: RunFolder, launch: Launch | None) -> NoReturn:
    where = f", as process {launch.pid} on {launch.host}" if launch else ""
    print(
        f"error: this command is running in {run.path} already{where}.\n"
        "       For a second run beside it, give it other arguments or start it with: hydra-launch -- SCRIPT",
        file=sys.stderr,
    )
    sys.exit(2)
