"""What happens to a job on a real cluster."""

import signal
import sys

import pytest

from support.jobs import TWO_NODES, finish_exactly, submit_slow
from support.lab import NODES, wait_until


def test_job_on_two_nodes_gives_what_a_local_run_gives(cluster, undisturbed):
    output = cluster.train(TWO_NODES, "+slurm=mycluster", "slurm.timeout=90m", "--wait")
    assert "(2 machines x 1 GPU, time limit 1h 30m)" in output and "Completed." in output
    assert cluster.outcome() == undisturbed(2)
    assert cluster.trace(0)[0]["node"] != cluster.trace(1)[0]["node"]
    job = cluster.status()["job_id"]
    assert cluster.status(job)["dir"] == str(cluster.run)
    wait_until(lambda: cluster.lab.job(job)["State"] == "COMPLETED", "Slurm to agree")


def test_time_limit_requeues_promptly_and_redoes_nothing(cluster, undisturbed):
    # The default lead of two minutes is longer than this limit.
    job = submit_slow(cluster, TWO_NODES, "slurm.time=1", "+workers=fork")
    status = finish_exactly(cluster, undisturbed)
    assert (status["endings"], status["steps_redone"], status["job_id"]) == (["time limit", "completed"], 0, job)
    assert cluster.steps() == list(range(1, 401))
    first, second = ([line["time"] for line in cluster.trace() if line["attempt"] == attempt] for attempt in (1, 2))
    assert second[0] - first[-1] < 100  # Slurm's own wait is 121 s


@pytest.mark.parametrize("partition", ["scavenge", "sudden"])
def test_preemption_with_and_without_grace_redoes_nothing(cluster, undisturbed, partition):
    job = submit_slow(cluster, TWO_NODES, f"slurm.partition={partition}", "+workers=fork")
    cluster.lab.preempt(cluster.wait_for_step()["node"])
    status = finish_exactly(cluster, undisturbed)
    assert (status["endings"], cluster.lab.job(job)["RestartCnt"]) == (["preempted", "completed"], "1")
    assert cluster.steps() == list(range(1, 401))


def test_preemption_that_sends_the_users_signal_redoes_nothing(site, undisturbed):
    cluster = site(extra="SlurmctldParameters=preempt_send_user_signal")
    submit_slow(cluster, "slurm.partition=scavenge", "+workers=fork")
    cluster.lab.preempt(cluster.wait_for_step()["node"])
    assert finish_exactly(cluster, undisturbed, ranks=1)["endings"] == ["preempted", "completed"]
    assert cluster.steps() == list(range(1, 401))


def test_admins_requeue_and_a_signal_to_one_rank_each_requeue_once(cluster, undisturbed):
    job = submit_slow(cluster, "num_gpus=2", "slurm.ddp_comm_mode=file", "launch.checkpoint_every=1h")
    cluster.wait_for_step()
    cluster.lab.run("scontrol", "requeue", job)
    cluster.wait_for_step(3, attempt=2)
    rank = cluster.supervisors()[1]
    rank.send_signal(signal.SIGUSR2)
    rank.send_signal(signal.SIGUSR2)
    status = finish_exactly(cluster, undisturbed, attempt=3)
    assert (status["endings"], cluster.lab.job(job)["RestartCnt"]) == (["requeued", "told to stop", "completed"], "2")
    assert cluster.steps() == list(range(1, 401))
    assert (cluster.run / "events/checkpoints.jsonl").read_text().count('"step-') == 3


def test_step_that_outlasts_the_notice_falls_back_on_the_periodic_checkpoint(cluster, undisturbed):
    cluster.submit("slurm.partition=scavenge", "launch.checkpoint_every=5", CUES="hold@13")
    cluster.wait_for_cue("hold-13-0")
    cluster.lab.preempt(cluster.trace()[0]["node"])
    status = cluster.wait()
    assert (status["endings"], status["steps_redone"]) == (["preempted", "completed"], 2)
    assert cluster.outcome() == undisturbed()


def test_signals_while_the_job_starts_do_not_lose_it(cluster, undisturbed):
    # The first comes before Python runs, and the second during the user's imports.
    cluster.write("python", f'#!/bin/sh\nkill -USR2 $$; kill -TERM $$; exec {sys.executable} "$@"\n').chmod(0o755)
    job = cluster.submit("slurm.python=./python", CUES="hold@import")
    cluster.wait_for_cue("hold-import-0")
    cluster.lab.run("scancel", "--signal=USR2", job)
    assert cluster.wait()["endings"] == ["told to stop", "completed"]
    assert cluster.outcome() == undisturbed()


def test_limit_that_an_admin_shortens_is_followed(cluster, undisturbed):
    job = submit_slow(cluster, "slurm.timeout=2")
    cluster.wait_for_step()
    cluster.lab.run("scontrol", "update", f"JobId={job}", "EndTime=now")
    cluster.lab.run("scontrol", "update", f"JobId={job}", "TimeLimit=1", check=False)
    assert finish_exactly(cluster, undisturbed, ranks=1)["endings"] == ["time limit", "completed"]
    assert cluster.steps() == list(range(1, 401))


def test_rank_that_cannot_be_killed_does_not_lose_the_job_at_its_limit(cluster):
    cluster.write(
        "site/sitecustomize.py",
        """
        import os, sys
        if "forkserver" in " ".join(sys.orig_argv) and "SLURM_RESTART_COUNT" not in os.environ:
            os.kill = lambda *_: None  # as for a rank that is stuck in the kernel
        """,
    )
    options = ["slurm.time=1", "launch.checkpoint_every=2"]
    job = cluster.submit(*options, CUES="hold@5", PYTHONPATH=str(cluster.path / "site"))
    wait_until(lambda: cluster.lab.job(job)["State"] in ("PENDING", "TIMEOUT") and cluster.steps(), "its end", 150)
    assert cluster.lab.job(job)["RestartCnt"] == "1"
    cluster.lab.run(
        "scontrol", "update", f"JobId={job}", "StartTime=now+3"
    )  # it was too slow to leave for a short wait
    assert (cluster.wait()["state"], cluster.status()["endings"]) == ("completed", ["time limit", "completed"])


@pytest.mark.parametrize("how", ["scancel", "command"])
def test_cancelled_job_saves_and_stays_cancelled(cluster, undisturbed, how):
    job = submit_slow(cluster, "+workers=fork")
    cluster.wait_for_step()
    assert f"running as job {job}" in cluster.train("+epochs=40", "+workers=fork", status=2)
    cluster.lab.run("scancel", job) if how == "scancel" else cluster("cancel", job)
    wait_until(lambda: not cluster.lab.jobs(), "the job to end")
    assert (cluster.status()["state"], cluster.lab.job(job)["State"]) == ("cancelled", "CANCELLED")
    assert f"step-{cluster.steps()[-1]}" in cluster.checkpoints()

    cluster.slow(False)
    cluster("resume", cluster.run, "~slurm")
    assert cluster.outcome() == undisturbed(1, 40)


def test_save_may_take_as_long_as_slurm_waits(cluster):
    job = cluster.submit(TWO_NODES, "+epochs=40", CUES="compute@5")
    cluster.wait_for_cue("compute-5-0")
    cluster.lab.run("scancel", job)
    wait_until(lambda: not cluster.lab.jobs(), "the job to end")
    assert cluster.steps()[-1] >= 5 and f"step-{cluster.steps()[-1]}" in cluster.checkpoints()


@pytest.mark.parametrize("partition", ["main", "scavenge"])
def test_cancellation_that_races_a_requeue_wins(cluster, partition):
    cluster.shim("scontrol", '[ "$1" = requeue ] && trap "" TERM && scancel "${@: -1}"; exec $REAL "$@"')
    job = submit_slow(cluster, f"slurm.partition={partition}")
    node = cluster.wait_for_step()["node"]
    cluster.lab.preempt(node) if partition == "scavenge" else cluster.lab.run("scancel", "--signal=USR2", job)
    wait_until(lambda: not cluster.lab.jobs(), "the job to end")
    assert (cluster.lab.job(job)["State"], cluster.lab.job(job)["RestartCnt"]) == ("CANCELLED", "0")
    assert (cluster.status()["state"], cluster.status()["attempts"]) == ("cancelled", 1)


def test_crash_and_hang_restart_inside_the_allocation(cluster, undisturbed):
    options = ["launch.checkpoint_every=2", "launch.hang_timeout=15s"]
    job = cluster.submit(TWO_NODES, *options, CUES="kill@5:1 raise@12:0 hang@20:1")
    assert cluster.wait()["endings"] == ["signal", "exception", "hang", "completed"]
    assert cluster.outcome() == undisturbed(2)
    assert cluster.lab.job(job)["RestartCnt"] == "0"
    assert f"rank 1 on {cluster.trace(1)[0]['node']}: signal: killed by SIGKILL" in cluster("status", job)


def test_lasting_fault_is_failed_in_slurm_too(cluster):
    output = cluster.train("+slurm=mycluster", "launch.max_restarts=1", "--wait", CUES="raise@2*", status=1)
    assert "Failed: rank 0 on node" in output
    job = cluster.status()["job_id"]
    wait_until(lambda: cluster.lab.job(job)["State"] == "FAILED", "Slurm to agree")


@pytest.mark.parametrize("rank", [0, 1])
def test_run_continues_elsewhere_when_a_node_dies(site, undisturbed, rank):
    cluster = site(requeue_wait=10)  # nobody is left to shorten it when rank 0's node goes
    submit_slow(cluster, TWO_NODES, "launch.checkpoint_every=5")
    cluster.wait_for_step(12)
    dead = cluster.trace(rank)[0]["node"]
    cluster.lab.crash(dead)
    cluster.wait_for_step(1, attempt=2)
    cluster.slow(False)
    assert cluster.wait()["endings"] == ["node lost", "completed"]
    assert cluster.outcome() == undisturbed(2, 40)
    assert dead in cluster("status", cluster.run)


def test_node_that_slurm_has_not_yet_missed_is_noticed_and_excluded(site):
    cluster = site()
    job = submit_slow(cluster, TWO_NODES)
    cluster.wait_for_step()
    dead = cluster.trace(1)[0]["node"]
    cluster.lab.crash(dead, noticed=False)
    wait_until(lambda: cluster.lab.excluded(job) == dead, "the exclusion")
    assert (cluster.lab.job(job)["RestartCnt"], cluster.status()["endings"]) == ("1", ["node lost"])


def test_bad_gpu_is_excluded_beside_the_users_own_exclusions(cluster, undisturbed):
    job = cluster.submit("slurm.exclude_node=node2", BAD_NODES="node1")
    assert cluster.wait()["endings"] == ["bad GPU", "completed"]
    assert (cluster.lab.excluded(job), cluster.trace()[0]["node"]) == ("node[1-2]", "node3")
    assert cluster.outcome() == undisturbed()


@pytest.mark.parametrize(
    "fault", ["os.environ['GLOO_SOCKET_IFNAME'] = 'ib0'", "dist.all_reduce = lambda _: time.sleep(999)"]
)
def test_node_whose_link_is_dead_is_excluded_at_the_start(cluster, undisturbed, fault):
    imports = "import os, socket, time, torch.distributed as dist\nfrom workload import main\n"
    cluster.write("job.py", f"{imports}if socket.gethostname() == 'node2': {fault}")
    job = cluster.submit("entry=job:main", TWO_NODES, "launch.start_timeout=20s")
    assert (cluster.wait()["endings"], cluster.lab.excluded(job)) == (["bad GPU", "completed"], "node2")
    assert cluster.outcome() == undisturbed(2)


def test_submitting_says_when_each_gpu_gets_one_core(cluster):
    held = ["+slurm=mycluster", "+slurm.hold=true"]
    assert "one CPU core" in cluster(*held) and "one CPU core" not in cluster(*held, "slurm.cpus_per_task=2")


def test_exclusions_never_make_a_job_unschedulable_and_bad_nodes_do_not_loop(cluster):
    cluster.submit("slurm.exclude_node=[node2,node3]", "launch.max_requeues=1", BAD_NODES=" ".join(NODES))
    status = cluster.wait()
    assert (status["state"], status["endings"]) == ("failed", ["bad GPU", "bad GPU"])


def test_job_that_asked_for_gpus_does_not_quietly_train_on_cpus(cluster):
    cluster.submit("launch.device=auto", "launch.max_requeues=0", "launch.env.CUDA_VISIBLE_DEVICES=''")
    assert "launch.device=cpu" in cluster.wait()["error"]


@pytest.mark.parametrize(
    "options", [["slurm.partition=cancelling"], ["slurm.partition=scavenge", "+slurm.requeue=false"]]
)
def test_one_successor_where_preemption_cancels_or_requeue_is_refused(cluster, undisturbed, options):
    job = submit_slow(cluster, *options)
    cluster.lab.preempt(cluster.wait_for_step()["node"])
    status = finish_exactly(cluster, undisturbed, ranks=1)
    assert status["endings"] == ["preempted", "completed"]
    ours = cluster.lab.run("squeue", "-h", "-t", "all", "-o", "%i %o").splitlines()
    assert sorted(line.split()[0] for line in ours if str(cluster.run) in line) == sorted([job, status["job_id"]])
    assert cluster.steps() == list(range(1, 401))


def test_killed_supervisor_does_not_lose_the_run(cluster, undisturbed):
    submit_slow(cluster, "num_gpus=2", "launch.checkpoint_every=5")
    cluster.wait_for_step(12)
    cluster.supervisors()[0].kill()
    assert finish_exactly(cluster, undisturbed)["endings"] == ["vanished", "completed"]


def test_attempts_that_never_make_progress_stop_with_the_reason(cluster):
    cluster.submit("slurm.time=1", "launch.max_requeues=0", CUES="hold@restore*")
    status = cluster.wait()
    assert status["state"] == "failed" and "no new checkpoint" in status["error"]


def test_taken_port_shared_node_and_stale_files_hinder_no_job(cluster, undisturbed):
    for job in range(1, 400):
        cluster.write(f"outputs/run/.rendezvous/{job}.0/0.json", '["127.0.0.1", 9, "stale"]')
    options = ["num_gpus=2", "slurm.nodelist=node1", "slurm.master_port=29500"]
    cluster.submit(*options, CUES="hold@2")
    cluster.wait_for_cue("hold-2-0")
    first, cluster.run = cluster.run, cluster.path / "outputs/second"
    cluster.submit(*options)
    cluster.wait()
    (first / "go").touch()
    cluster.wait(first)
    assert cluster.outcome() == cluster.outcome(first) == undisturbed(2)


def test_tasks_that_never_arrive_are_named(cluster):
    cluster.write("python", f'#!/bin/sh\n[ $SLURM_PROCID = 1 ] || exec {sys.executable} "$@"\n').chmod(0o755)
    cluster.submit(TWO_NODES, "slurm.python=./python", "launch.start_timeout=2s", "launch.max_requeues=0")
    assert "rank 1 on node2: node lost: rank 1 never arrived" in cluster.wait()["error"]


TIMED_OUT = 'echo "error: Socket timed out on send/recv operation" >&2; exit 1'


@pytest.mark.parametrize("took_effect", [True, False])
def test_slurm_commands_that_time_out_once_lose_and_double_nothing(cluster, undisturbed, took_effect):
    for command in ("sbatch", "squeue", "scontrol"):
        effect = '$REAL "$@" >/dev/null;' if took_effect else ""
        cluster.shim(
            command, f'trap "" TERM; if mkdir "$ONCE" 2>/dev/null; then {effect} {TIMED_OUT}; fi; exec $REAL "$@"'
        )
    job = submit_slow(cluster)
    assert cluster.lab.jobs() == [job]
    cluster.wait_for_step()
    (cluster.path / ".once-squeue").rmdir()
    cluster.lab.run("scancel", "--signal=USR2", job)
    status = finish_exactly(cluster, undisturbed, ranks=1)
    assert (status["attempts"], status["job_id"], cluster.lab.job(job)["RestartCnt"]) == (2, job, "1")


def test_job_that_was_submitted_twice_trains_once(cluster, undisturbed):
    cluster.shim("sbatch", '$REAL "$@" >/dev/null; exec $REAL "$@"')
    submit_slow(cluster)
    cluster.wait_for_step()
    wait_until(lambda: len(cluster.lab.jobs()) == 1, "the twin to give way")
    assert finish_exactly(cluster, undisturbed, attempt=1, ranks=1)["attempts"] == 1


def test_controller_load_does_not_grow_with_the_ranks(cluster):
    for command in ("squeue", "scontrol", "sinfo", "sacct"):
        cluster.shim(command, '[ -z "$SLURM_JOB_ID$HYDRA_LAUNCH_TEST" ] || echo >>"$ONCE"; exec $REAL "$@"')
    cluster.write("job.py", "")
    calls = []
    for name, size in {"small": [], "large": ["num_gpus=8", TWO_NODES]}.items():
        cluster("+slurm=mycluster", f"output_dir=outputs/{name}", *size, "--", "job.py", HYDRA_LAUNCH_TEST="1")
        wait_until(lambda: not cluster.lab.jobs(), "the job")
        assert cluster.status(f"outputs/{name}")["state"] == "completed"
        calls.append(sum(len(file.read_text()) for file in cluster.path.glob(".once-*")) - sum(calls))
    assert calls[0] == calls[1] > 0
