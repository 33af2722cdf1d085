"""Nodes and controllers that fall silent, and come back."""

import contextlib
import time

import psutil
import pytest

from support.jobs import TWO_NODES, finish_exactly, submit_slow
from support.lab import wait_until
from support.project import Project
from support.users import ordinary_users_project


def processes_on(cluster, node):
    pids = cluster.lab.pids(node)
    return [process for process in cluster.processes() if process.pid in pids]


@pytest.mark.parametrize(("fault", "rank"), [("freeze", 0), ("freeze", 1), ("cut_off", 0)])
def test_silent_node_is_the_one_excluded_and_changes_nothing_when_it_returns(site, undisturbed, fault, rank):
    cluster = site(requeue_wait=10)
    lab, job = cluster.lab, submit_slow(cluster, TWO_NODES, "launch.checkpoint_every=2")
    cluster.wait_for_step(12)
    silent = cluster.trace(rank)[0]["node"]
    getattr(lab, fault)(silent)
    assert wait_until(lambda: lab.excluded(job), "the exclusion, long before Slurm's five minutes") == silent
    assert f"on {silent}: node lost" in cluster("status", cluster.run)

    lab.mark_down(silent)
    assert finish_exactly(cluster, undisturbed)["endings"] == ["node lost", "completed"]
    completed = cluster.contents()
    lab.bring_back(silent)
    wait_until(lambda: not cluster.processes(), "the old attempt to end")
    assert cluster.contents() == completed
    assert (lab.jobs(), lab.job(job)["RestartCnt"]) == ([], "1")


def test_node_that_wakes_while_the_run_goes_on_elsewhere_leaves_it_alone(site, undisturbed):
    cluster = site(requeue_wait=10)
    lab, job = cluster.lab, submit_slow(cluster, "launch.checkpoint_every=2")
    silent = cluster.wait_for_step(12)["node"]
    lab.freeze(silent)
    lab.mark_down(silent)
    cluster.wait_for_step(3, attempt=2)
    # Its slurmd stays frozen, so nothing ends the old attempt but the attempt itself.
    old = processes_on(cluster, silent)
    for process in old:
        with contextlib.suppress(psutil.NoSuchProcess):  # one that woke before it may have ended it already
            process.resume()
    wait_until(lambda: not [p for p in processes_on(cluster, silent) if p.name().startswith("python")], "its end")
    lab.bring_back(silent)
    wait_until(lambda: not processes_on(cluster, silent), "its batch script to end")
    assert finish_exactly(cluster, undisturbed, ranks=1)["endings"] == ["node lost", "completed"]
    assert lab.job(job)["RestartCnt"] == "1"


def test_job_that_slurm_suspends_for_longer_than_the_beats_allow_loses_no_node(cluster, undisturbed):
    job = submit_slow(cluster, TWO_NODES)
    cluster.wait_for_step()
    cluster.lab.run("scontrol", "suspend", job)
    time.sleep(40)
    cluster.lab.run("scontrol", "resume", job)
    assert finish_exactly(cluster, undisturbed, attempt=1)["endings"] == ["completed"]


def test_with_the_controller_down_the_stop_comes_before_the_limit_and_the_requeue_once_it_is_back(site, undisturbed):
    cluster = site(requeue_wait=10)
    job = submit_slow(cluster, "slurm.time=1", "launch.checkpoint_every=1h")
    cluster.wait_for_step(1)
    limit = time.mktime(time.strptime(cluster.lab.run("squeue", "-h", "-j", job, "-o", "%e"), "%Y-%m-%dT%H:%M:%S"))
    with cluster.lab.controller_away():
        wait_until(lambda: list(cluster.run.glob("checkpoints/step-*")), "the save", timeout=limit - time.time())
        # Long enough for a first try at the requeue to have failed.
        wait_until(lambda: time.time() > limit + 45, "the limit to pass", 120)
    status = finish_exactly(cluster, undisturbed, ranks=1)
    assert (status["endings"], cluster.steps()) == (["time limit", "completed"], list(range(1, 401)))


def test_colleague_who_may_not_see_the_job_neither_takes_the_run_for_stopped_nor_doubles_it(site):
    lab = site(extra="PrivateData=jobs").lab
    with ordinary_users_project(lab) as colleague:
        owner = Project(colleague.path, lab)
        owner.write("job.py", "import time\nopen('started', 'w')\ntime.sleep(1000)")
        owner("output_dir=outputs/run", "+slurm=mycluster", "+slurm.hold=true", "--", "job.py")
        job = owner.status()["job_id"]
        assert colleague.status()["state"] == "pending" and "does not show you" in colleague.status()["error"]
        assert f"pending as job {job}" in colleague("resume", owner.run, status=2)

        lab.run("scontrol", "release", job)
        wait_until((owner.path / "started").exists, "the script")
        assert colleague.status()["state"] == "running"
        assert f"running as job {job}" in colleague("resume", owner.run, status=2)

        (owner.run / "events").chmod(0o777)
        colleague("cancel", owner.run)
        wait_until(lambda: not lab.jobs(), "the job to read that")
        assert colleague.status()["state"] == "cancelled"
