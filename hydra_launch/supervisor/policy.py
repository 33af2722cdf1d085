"""What follows an ending. docs/recovery.md holds the same rule as a table."""

from collections.abc import Sequence

from hydra_launch.config.settings import DEFAULT_RESTARTS, Settings
from hydra_launch.runs.attempt import INTERRUPTIONS, NODE_FAULTS, RANK_FAULTS, Attempt, Cause, Move
from hydra_launch.supervisor.judge import ran_well

_START = 120  # seconds, within which code that shows no steps is taken to have trained nothing
_SAME_FAILURES = 3
_IDLE_REQUEUES = 3
_BLIND_REQUEUES = 20  # for code that does not use Run, whose progress cannot be seen


def next_move(
    attempts: Sequence[Attempt], settings: Settings, can_requeue: bool, earlier: Sequence[Attempt] = ()
) -> tuple[Move, str]:
    """The move after the last of the attempts since the launch, and the reason if it is to give up.

    `earlier` holds those before the last that ran the same code and config, in any launch.
    """
    last = attempts[-1]
    assert last.ending
    cause = last.ending.cause
    fruitless = _since_progress(attempts)

    if cause is Cause.COMPLETED:
        return Move.FINISH, ""
    if cause is Cause.CANCELLED or (cause in INTERRUPTIONS and not can_requeue):
        return Move.STOP, ""
    if cause is Cause.MISTAKE or (cause in NODE_FAULTS and not can_requeue):
        return Move.FAIL, "another try cannot help"

    if cause in INTERRUPTIONS:
        # Being preempted says nothing about the run, so it does not count.
        limit = settings.max_requeues
        if limit is None:
            limit = _IDLE_REQUEUES if last.uses_run else _BLIND_REQUEUES
        if (spent := _count(fruitless, [Cause.TIME_LIMIT, Cause.SIGNALLED])) > limit:
            return (
                Move.FAIL,
                f"{spent} time limits or signals came with no new checkpoint (launch.max_requeues={limit})",
            )
        return Move.REQUEUE, ""

    if cause in NODE_FAULTS:
        limit = _IDLE_REQUEUES if settings.max_requeues is None else settings.max_requeues
        if (spent := _count(fruitless, NODE_FAULTS)) > limit:
            return Move.FAIL, f"nodes failed {spent} times with no new checkpoint (launch.max_requeues={limit})"
        return Move.REQUEUE, ""

    limit = _default_restarts(last, earlier, settings) if settings.max_restarts is None else settings.max_restarts
    if not limit:
        return Move.FAIL, "it is not run again unless launch.max_restarts is above 0"
    if (spent := _count(fruitless, RANK_FAULTS)) > limit:
        return Move.FAIL, f"{spent} failures with no new checkpoint (launch.max_restarts={limit})"
    repeats = [a for a in fruitless if a.ending and (a.ending.message, a.step) == (last.ending.message, last.step)]
    if cause is Cause.EXCEPTION and len(repeats) >= _SAME_FAILURES:
        return Move.FAIL, f"the same failure came {len(repeats)} times with no progress"
    return Move.RESTART, ""


def _default_restarts(last: Attempt, earlier: Sequence[Attempt], settings: Settings) -> int:
    """None where the code might train from step 0 again, only to meet the same bug."""
    assert last.ending
    failed_to_start = last.training_at is None and last.seen - last.began < _START
    if failed_to_start and any(map(ran_well, earlier)):
        return DEFAULT_RESTARTS  # it has started before, so this may pass
    if settings.is_script and last.arrived:
        return 0
    by_its_own_doing = last.ending.cause in (Cause.EXCEPTION, Cause.OUT_OF_MEMORY)
    return 0 if last.ran_blind and by_its_own_doing else DEFAULT_RESTARTS


def pause_before_restart(attempts: Sequence[Attempt]) -> float:
    """None at first. An exception that comes back, say from a file server, is given time to pass."""
    exceptions = _count(_since_progress(attempts), [Cause.EXCEPTION, Cause.SUPERVISOR_ERROR])
    return min(30, 3 * max(0, exceptions - 1) ** 2)


def _since_progress(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    """Progress is a checkpoint beyond all earlier ones. To save the same step once more is none."""
    furthest = start = 0
    for number, attempt in enumerate(attempts, 1):
        if attempt.saved_step and attempt.saved_step > max(furthest, attempt.first_step or 0):
            furthest, start = attempt.saved_step, number
    return attempts[start:]


def _count(attempts: Sequence[Attempt], causes: Sequence[Cause]) -> int:
    return sum(attempt.ending is not None and attempt.ending.cause in causes for attempt in attempts)
