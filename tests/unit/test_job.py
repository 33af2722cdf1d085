"""A job's dealings with Slurm."""

import signal
import time

import pytest

from hydra_launch.job import deputy, requeue
from hydra_launch.job.allocation import SlurmAllocation
from hydra_launch.job.own_job import OwnJob
from hydra_launch.runs.attempt import Cause, Move
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History, Launch
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm.jobs import Job
from support.runs import end, launched, settings, start
from support.slurm import CannedSlurm

SETTINGS = settings(num_machines=2, slurm={"timeout": 1})
REQUEUE = ["scontrol requeue Incomplete 7", "scontrol update JobId=7 StartTime=now+3"]


class RunningJob:
    """Job 7, in its first attempt, with half of its hour left."""

    def __init__(self, folder, monkeypatch):
        self.slurm, self.submission = CannedSlurm(monkeypatch), Submission(folder)
        self.slurm.jobs = [
            Job("7", "RUNNING", time.time() - 1800, time.time() + 1800, script=str(self.submission.script))
        ]
        self.history = launched(RunFolder(folder), Launch.by_this_process(str(folder)))
        self.allocation = self.allocate("7")
        self.attempt = start(self.history, job_id="7", nodes=["a", "b"], uses_run=True)
        self.allocation.take_charge_of(self.attempt)

    def allocate(self, job_id, restarts=0):
        return SlurmAllocation(History.of(self.history.run), SETTINGS, self.submission, OwnJob(job_id, restarts), "ab")

    def stand_in(self):
        deputy.stand_in(0, "a", OwnJob("7", 0), self.submission, SETTINGS, History.of(self.history.run))
        self.history.refresh()


@pytest.fixture
def job(tmp_path, monkeypatch):
    return RunningJob(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("number", "record", "cause"),
    [
        (signal.SIGTERM, {}, Cause.SIGNALLED),
        (signal.SIGUSR2, {}, Cause.SIGNALLED),
        (signal.SIGUSR2, {"end": 120}, Cause.TIME_LIMIT),
        (signal.SIGUSR2, {"preempted": True}, Cause.PREEMPTED),
        (signal.SIGTERM, {"state": "COMPLETING", "reason": "TimeLimit"}, Cause.TIME_LIMIT),
        (signal.SIGTERM, {"state": "COMPLETING", "restarts": 1}, Cause.REQUEUED),
        (signal.SIGTERM, {"state": "COMPLETING", "restarts": 1, "preempted": True}, Cause.PREEMPTED),
        (signal.SIGTERM, {"state": "NODE_FAIL"}, Cause.NODE_LOST),
        (signal.SIGTERM, {"state": "COMPLETING"}, Cause.CANCELLED),
    ],
)
def test_the_jobs_record_tells_why_a_signal_came_and_asking_changes_nothing(job, number, record, cause):
    job.slurm.update(**record | ({"end": time.time() + record["end"]} if "end" in record else {}))
    assert job.allocation.notice_for_signal(number).ending.cause is cause
    job.allocation.job_record(patience=5)
    job.allocation.notice_by_the_clock(job.attempt)
    assert job.slurm.changes == []


def test_limit_that_is_known_is_kept_while_the_controller_is_silent(job):
    job.slurm.update(end=time.time() + 10)
    allocation = job.allocate("7")
    job.slurm.silent_for = float("inf")
    notice = allocation.notice_by_the_clock(job.attempt)
    assert notice.ending.cause is Cause.TIME_LIMIT and time.time() < notice.deadline


def test_limit_that_was_extended_is_followed(job):
    job.slurm.update(end=time.time() + 10)
    allocation = job.allocate("7")
    job.slurm.update(end=time.time() + 1000)
    assert allocation.notice_by_the_clock(job.attempt) is None


def test_requeue_waits_for_the_controller_and_excludes_the_lost_node(job, monkeypatch):
    monkeypatch.setattr(requeue, "_ASK_AGAIN_AFTER", 0)
    end(job.history, Cause.NODE_LOST, node="b")
    job.slurm.silent_for = 20
    job.allocation.leave(Move.REQUEUE)
    assert job.slurm.changes == [*REQUEUE, "scontrol update JobId=7 ExcNodeList=b"]


def test_where_requeue_is_refused_there_is_one_successor(job):
    job.slurm.refuses_requeue = True
    end(job.history, Cause.TIME_LIMIT)
    job.allocation.leave(Move.REQUEUE)
    job.allocation.leave(Move.REQUEUE)
    assert job.slurm.changes == [f"sbatch --parsable --dependency=afterany:7 {job.submission.script}"]


def test_job_that_slurm_is_ending_for_good_comes_back_before_it_saves(job):
    job.slurm.update(state="COMPLETING", reason="TimeLimit")
    job.allocation.notice_for_signal(signal.SIGTERM)
    job.allocation.secure_return()
    assert job.slurm.changes[0] == "scontrol requeue 7"


def test_cancelled_job_is_not_brought_back(job):
    job.slurm.update(state="COMPLETING")
    job.allocation.leave(Move.REQUEUE)
    assert job.slurm.changes == []


@pytest.mark.parametrize("move", [Move.REQUEUE, Move.STOP])
@pytest.mark.parametrize("has_started", [True, False])
def test_leader_that_wakes_leaves_the_jobs_next_allocation_alone(job, move, has_started):
    end(job.history)
    job.slurm.update(restarts=1)
    if has_started:
        start(job.history, job_id="7")
    job.allocation.leave(move)
    assert job.slurm.changes == []


def test_of_two_allocations_of_one_job_the_later_holds_the_run(job):
    early = job.allocate("7")
    job.slurm.update(restarts=1)
    assert early.is_held_by_another() and not job.allocate("7", restarts=1).is_held_by_another()


@pytest.mark.parametrize(("state", "is_held"), [("RUNNING", True), ("NODE_FAIL", False)])
def test_twin_gives_way_only_to_a_job_that_runs(job, state, is_held):
    job.slurm.update(state=state)
    assert job.allocate("8").is_held_by_another() is is_held


def test_deputy_blames_the_leaders_node_and_requeues(job):
    job.stand_in()
    assert (job.history.attempts[-1].ending.node, job.history.attempts[-1].move) == ("a", Move.REQUEUE)
    assert job.slurm.changes == [*REQUEUE, "scontrol update JobId=7 ExcNodeList=a"]


def test_deputy_that_cannot_reach_the_controller_does_nothing(job):
    job.slurm.silent_for = 20
    job.stand_in()
    assert job.history.open_attempt and job.slurm.changes == []
