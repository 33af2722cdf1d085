"""Where a run stands, from its folder and Slurm's word."""

import dataclasses
import os
import threading
import time

import pytest

from hydra_launch.results.status import State, statuses
from hydra_launch.runs import liveness
from hydra_launch.runs.attempt import Cause, Move
from hydra_launch.runs.files import write_json
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import Launch
from hydra_launch.runs.lease import Lease
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm.jobs import Job
from support.runs import end, launched, start
from support.slurm import CannedSlurm


def beating(history, seconds_ago):
    """An attempt that began long ago, and whose lease was last confirmed then."""
    lease = Lease(history.run, start(history, job_id="7", seen=0).number)
    lease.take(history)
    os.utime(lease._gate, (time.time() - seconds_ago,) * 2)
    return lease


def state_of(history):
    return statuses([history.run])[0].state


@pytest.mark.parametrize(
    ("slurm_shows", "heartbeat_age", "is_hidden", "state"),
    [
        ("RUNNING", 600, False, State.RUNNING),
        ("PENDING", None, False, State.PENDING),
        ("TIMEOUT", 1, False, State.STOPPED),
        ("CANCELLED", 1, False, State.CANCELLED),
        ("FAILED", None, False, State.FAILED),
        (None, 1, False, State.RUNNING),
        (None, 600, False, State.STOPPED),
        (None, None, False, State.STOPPED),
        (None, 1, True, State.RUNNING),
        (None, None, True, State.PENDING),
    ],
)
def test_job_is_alive_by_slurms_word_and_else_by_its_heartbeat(
    tmp_path, monkeypatch, slurm_shows, heartbeat_age, is_hidden, state
):
    slurm, submission = CannedSlurm(monkeypatch), Submission(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    slurm.private = "jobs,usage" if is_hidden else "none"
    slurm.jobs = [Job("7", slurm_shows, script=str(submission.script))] if slurm_shows else []
    write_json(submission.jobs_file, ["7"])
    history = launched(RunFolder(tmp_path), Launch("a colleague", "login", 1, 0, str(tmp_path)))
    if heartbeat_age:
        beating(history, heartbeat_age)
    assert state_of(history) is state


def test_job_that_slurm_holds_after_a_failed_launch_says_how_to_go_on(tmp_path, monkeypatch):
    submission = Submission(tmp_path)
    CannedSlurm(monkeypatch).jobs = [
        Job("7", "PENDING", reason="launch failed requeued held", script=str(submission.script))
    ]
    history = launched(RunFolder(tmp_path), Launch.by_this_process(str(tmp_path)))
    assert "scontrol release 7" in statuses([history.run])[0].error


@pytest.mark.parametrize(
    ("launcher", "heartbeat_age", "state"),
    [
        ({}, 600, State.RUNNING),
        ({"born": 0}, 1, State.STOPPED),
        ({"host": "another"}, 1, State.RUNNING),
        ({"host": "another"}, 600, State.STOPPED),
    ],
)
def test_local_run_is_alive_by_the_kernels_word_and_else_by_its_heartbeat(
    tmp_path, monkeypatch, launcher, heartbeat_age, state
):
    with monkeypatch.context() as long_ago:
        long_ago.setattr(time, "time", lambda: 0)
        history = launched(RunFolder(tmp_path), dataclasses.replace(Launch.by_this_process(), **launcher))
    beating(history, heartbeat_age)
    assert state_of(history) is state


@pytest.mark.parametrize(
    ("cause", "move", "state"),
    [
        (Cause.COMPLETED, Move.FINISH, State.COMPLETED),
        (Cause.EXCEPTION, Move.FAIL, State.FAILED),
        (Cause.CANCELLED, Move.STOP, State.CANCELLED),
        (Cause.SIGNALLED, Move.STOP, State.STOPPED),
    ],
)
def test_outcome_on_record_needs_nobodys_word(tmp_path, cause, move, state):
    history = launched(RunFolder(tmp_path), Launch("me", "login", 1, 0, str(tmp_path)))
    start(history)
    end(history, cause, move)
    assert state_of(history) is state


def test_one_who_would_take_over_waits_for_the_next_heartbeat(tmp_path):
    history = launched(RunFolder(tmp_path))
    lease = beating(history, liveness.SILENCE - 0.5)
    assert not liveness.turns_out_alive(None, history)
    os.utime(lease._gate, (time.time() - 1,) * 2)
    threading.Timer(0.3, lease.confirm).start()
    assert liveness.turns_out_alive(None, history)


@pytest.mark.parametrize(
    ("attempts", "redone"),
    [
        ([{"uses_run": True, "first_step": 0, "step": 9}, {"uses_run": True, "first_step": 5}], 4),
        ([{"arrived": True}], 0),
        ([{"arrived": False}, {"arrived": True}], 0),
        ([{"arrived": True}, {"arrived": True}], None),
    ],
)
def test_steps_redone_are_unknown_for_code_that_shows_none(tmp_path, attempts, redone):
    history = launched(RunFolder(tmp_path))
    for fields in attempts:
        start(history, **fields)
    assert history.steps_redone == redone
