"""Puts an attempt's ending on record, with the move that follows it."""

import contextlib
import time

from hydra_launch.config.settings import Settings
from hydra_launch.runs import lease
from hydra_launch.runs.attempt import STARTS_OVER, Attempt, Ending, Move
from hydra_launch.runs.history import History
from hydra_launch.supervisor.policy import next_move

_ANNOUNCEMENTS = {
    Move.FINISH: "Done.",
    Move.STOP: "Stopped.",
    Move.RESTART: "Restarting in place.",
    Move.REQUEUE: "Requeueing.",
    Move.FAIL: "Giving up: {reason}.",
}


def conclude(history: History, attempt: Attempt, ending: Ending, settings: Settings, can_requeue: bool) -> bool:
    """Sets the attempt's ending and move. Returns False, and changes nothing on disk, if it is concluded already."""
    attempt.ending = ending
    if attempt.number <= history.earlier:  # the user has launched the run again since
        attempt.move = Move.STOP
    else:
        attempts = [*history.attempts[history.earlier : attempt.number - 1], attempt]
        attempt.move, attempt.reason = next_move(attempts, settings, can_requeue)
    if not history.record_ending(attempt):
        return False
    with contextlib.suppress(OSError):  # the next attempt revokes it too
        lease.revoke(history.run, attempt.number)
    with contextlib.suppress(OSError):
        log = history.run.launcher_log
        log.parent.mkdir(exist_ok=True)
        with log.open("a", encoding="utf-8") as file:
            file.write(f"[{time.strftime('%F %T')}] {_announcement(attempt, history)}\n")
    return True


def _announcement(attempt: Attempt, history: History) -> str:
    assert attempt.move
    at = "" if attempt.step is None else f" at step {attempt.step}"
    sentences = [f"Attempt {attempt.number} ended{at}: {attempt.ending}."]
    if attempt.number > history.earlier:
        sentences.append(_ANNOUNCEMENTS[attempt.move].format(reason=attempt.reason))
    if attempt.ran_blind and attempt.move in (Move.RESTART, Move.REQUEUE):
        sentences.append(STARTS_OVER)
    return " ".join(sentences)
