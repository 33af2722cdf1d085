"""Puts an attempt's ending on record, with the move that follows it."""

import contextlib
import dataclasses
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


def concluded(history: History, attempt: Attempt, ending: Ending, settings: Settings, can_requeue: bool) -> Attempt:
    """The attempt with its ending, and the move that follows."""
    ended = dataclasses.replace(attempt, ending=ending)
    if attempt.number <= history.earlier:  # the user has launched the run again since
        ended.move = Move.STOP
    else:
        since_launch = [*history.attempts[history.earlier : attempt.number - 1], ended]
        ended.move, ended.reason = next_move(since_launch, settings, can_requeue, history.alike_before(attempt))
    return ended


def put_on_record(history: History, attempt: Attempt) -> bool:
    """Returns False, and changes nothing, if another has recorded an ending for the attempt first."""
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
    sentences += filter(None, [attempt.unsaved_stop])
    if attempt.number > history.earlier:
        sentences.append(_ANNOUNCEMENTS[attempt.move].format(reason=attempt.reason))
    if attempt.ran_blind and attempt.move in (Move.RESTART, Move.REQUEUE):
        sentences.append(STARTS_OVER)
    return " ".join(sentences)
