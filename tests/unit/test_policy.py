"""The table of docs/recovery.md."""

import dataclasses
import itertools

import pytest
from omegaconf import OmegaConf

from hydra_launch.config import keys
from hydra_launch.config.settings import read_settings
from hydra_launch.job.allocation import lead_for
from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.supervisor.policy import next_move
from support.runs import attempt

SETTINGS = read_settings(OmegaConf.create(keys.TOP))


STEPS = itertools.count(9)


def ended(cause, progress=False, message="", uses_run=True):
    return Attempt(
        1,
        None,
        [],
        1,
        0,
        0,
        uses_run,
        first_step=5,
        saved_step=next(STEPS) if progress else None,
        ending=Ending(cause, message),
    )


@pytest.mark.parametrize(
    ("attempts", "move"),
    [
        ([ended(Cause.COMPLETED)], Move.FINISH),
        ([ended(Cause.CANCELLED)], Move.STOP),
        ([ended(Cause.MISTAKE)], Move.FAIL),
        ([ended(Cause.PREEMPTED)] * 500, Move.REQUEUE),
        ([ended(Cause.TIME_LIMIT, progress=True) for _ in range(500)], Move.REQUEUE),
        ([ended(Cause.TIME_LIMIT)] * 3, Move.REQUEUE),
        ([ended(Cause.TIME_LIMIT), ended(Cause.PREEMPTED)] * 3 + [ended(Cause.TIME_LIMIT)], Move.FAIL),
        ([ended(Cause.TIME_LIMIT, uses_run=False)] * 20, Move.REQUEUE),
        ([ended(Cause.TIME_LIMIT, uses_run=False)] * 21, Move.FAIL),
        ([ended(Cause.KILLED, progress=True) for _ in range(500)], Move.RESTART),
        ([ended(Cause.KILLED, progress=True)] * 7, Move.FAIL),  # the same step, saved again and again
        ([ended(Cause.SIGNALLED)] * 4, Move.FAIL),
        ([ended(Cause.HANG)] * 5, Move.RESTART),
        ([ended(Cause.HANG)] * 6, Move.FAIL),
        ([ended(Cause.HANG)] * 5 + [ended(Cause.PREEMPTED, progress=True), ended(Cause.HANG)], Move.RESTART),
        ([ended(Cause.EXCEPTION, message="same")] * 3, Move.FAIL),
        ([ended(Cause.EXCEPTION, message=text) for text in "abc"], Move.RESTART),
        ([ended(Cause.NODE_LOST), ended(Cause.BAD_GPU), ended(Cause.VANISHED)], Move.REQUEUE),
        ([ended(Cause.BAD_GPU)] * 4, Move.FAIL),
    ],
)
def test_next_move_in_a_job(attempts, move):
    found, reason = next_move(attempts, SETTINGS, can_requeue=True)
    assert (found, bool(reason)) == (move, move is Move.FAIL)


def test_without_slurm_nothing_is_requeued():
    moves = [next_move([ended(cause)], SETTINGS, can_requeue=False)[0] for cause in (Cause.SIGNALLED, Cause.BAD_GPU)]
    assert moves == [Move.STOP, Move.FAIL]


def test_with_no_restarts_allowed_progress_earns_none():
    settings = dataclasses.replace(SETTINGS, max_restarts=0)
    assert next_move([ended(Cause.EXCEPTION, progress=True)], settings, can_requeue=True)[0] is Move.FAIL


def test_lead_grows_with_the_measured_stop_and_never_takes_most_of_the_allocation():
    assert [lead_for(120, stop, allocation) for stop, allocation in [(1, 3600), (400, 3600), (400, 60)]] == [
        120,
        408,
        30,
    ]


def blind(cause, **fields):
    return attempt(**{"arrived": True, "ending": Ending(cause)} | fields)


@pytest.mark.parametrize(
    ("is_script", "attempts", "move"),
    [
        (False, [blind(Cause.EXCEPTION)], Move.FAIL),
        (False, [blind(Cause.OUT_OF_MEMORY)], Move.FAIL),
        (False, [blind(Cause.KILLED)], Move.RESTART),
        (False, [blind(Cause.EXCEPTION, arrived=False)], Move.RESTART),
        (False, [blind(Cause.EXCEPTION, uses_run=True)], Move.RESTART),
        (True, [blind(Cause.KILLED)], Move.FAIL),
        (True, [blind(Cause.PREEMPTED), blind(Cause.EXCEPTION)], Move.RESTART),
        (True, [blind(Cause.PREEMPTED), blind(Cause.EXCEPTION, began=0)], Move.FAIL),
    ],
)
def test_code_that_may_start_over_is_run_again_only_where_that_is_cheap_or_not_its_fault(is_script, attempts, move):
    settings = dataclasses.replace(SETTINGS, is_script=is_script)
    assert next_move(attempts, settings, can_requeue=True, earlier=attempts[:-1])[0] is move
