"""Profiles and the sbatch script, on a real cluster."""

import json
import re
import sys

import pytest

from support.lab import wait_until
from support.users import USER, ordinary_users_project

ENVIRONMENT = "import json, os; json.dump(dict(os.environ), open(os.environ['HYDRA_LAUNCH_RUN_DIR'] + '/env-' + os.environ['RANK'], 'w'))"


def run_script(cluster, *overrides, **options):
    """Each rank's environment."""
    cluster.write("job.py", ENVIRONMENT)
    cluster("output_dir=outputs/run", *overrides, "--wait", "--", "job.py", **options)
    return [json.loads(file.read_text()) for file in sorted(cluster.run.glob("env-*"))]


def test_job_is_what_the_dry_run_showed_whatever_the_shell_holds(cluster):
    comment = 'it\'s "so" # $(touch pwned) `x` a\\b, 学'
    cluster.write(
        "configs/slurm/site.yaml",
        f"partition: scavenge\ntime: 12:00:00\ncpus_per_task: 3\ncomment: {json.dumps(comment)}\nsrun_args: --cpu-bind=none",
    )
    inherited = {
        "SBATCH_PARTITION": "urgent",
        "SBATCH_TIMELIMIT": "5",
        "SBATCH_EXPORT": "NONE",
        "SBATCH_NO_REQUEUE": "1",
    }
    inherited |= {
        "SLURM_MEM_PER_NODE": "999999",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "3",
        "SLURM_RESTART_COUNT": "4",
    }
    cluster.write("job.py", "")
    shown = cluster("output_dir=outputs/run", "+slurm=site", "--dry-run", "--", "job.py", **inherited)
    assert not (cluster.path / "outputs").exists()
    (environment,) = run_script(cluster, "+slurm=site", **inherited)

    job = cluster.status()["job_id"]
    sent = (cluster.run / "slurm/1/job.sh").read_text()
    assert shown.rstrip().endswith(sent.rstrip())
    flags = set(re.findall(r"#SBATCH --([\w-]+)", sent)) - {"partition", "time", "cpus-per-task", "comment"}
    assert flags == {"gres", "job-name", "nodes", "ntasks-per-node", "open-mode", "output", "requeue", "signal"}
    assert cluster.lab.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%P|%l|%k") == f"scavenge|12:00:00|{comment}"
    assert (environment["SLURM_CPUS_PER_TASK"], environment["SLURM_CONF"]) == ("3", str(cluster.lab.conf))
    assert not list(cluster.path.rglob("pwned"))


@pytest.mark.parametrize("request_", ["gres", "gpus-per-node", "gpus-per-task", "gpus"])
def test_each_way_of_asking_for_gpus_gives_each_rank_its_own(cluster, request_):
    ranks = run_script(
        cluster,
        "+slurm=mycluster",
        "num_gpus=2",
        "num_machines=2",
        f"slurm.gpu_request={request_}",
        "slurm.gpu_type=a100",
    )
    devices = {
        (rank["SLURMD_NODENAME"], rank["CUDA_VISIBLE_DEVICES"].split(",")[int(rank["LOCAL_RANK"])]) for rank in ranks
    }
    assert len(devices) == len(ranks) == 4
    # NCCL needs each rank to see its neighbours' GPUs too.
    assert [(rank["LOCAL_RANK"], rank["CUDA_VISIBLE_DEVICES"].count(",")) for rank in ranks] == [("0", 1), ("1", 1)] * 2
    assert [(rank["GROUP_RANK"], rank["WORLD_SIZE"]) for rank in ranks] == [("0", "4")] * 2 + [("1", "4")] * 2


def test_setup_lines_and_a_container_command_run_on_every_attempt(cluster):
    cluster.write("container", '#!/bin/sh\nshift; INSIDE=yes exec "$@"').chmod(0o755)
    cluster.write(
        "configs/slurm/site.yaml",
        f"""
        python: ./container image.sif {sys.executable}
        job_dir: slurm logs
        setup:
          - echo "$SLURM_JOB_ID ${{SLURM_RESTART_COUNT:-0}} ${{num_gpus}}" >> setups
          - export COPIED=${{oc.env:TOKEN}}/${{USER_NAME}}
        """,
    )
    cluster.write(
        "job.py",
        f"{ENVIRONMENT}\nimport time\nopen('started', 'w')\ntime.sleep(0 if 'SLURM_RESTART_COUNT' in os.environ else 1000)",
    )
    cluster("output_dir=outputs/run", "+slurm=site", "--", "job.py", TOKEN="hunter2", USER_NAME="me")
    job = cluster.status()["job_id"]
    wait_until((cluster.path / "started").exists, "the script")
    cluster.lab.run("scancel", "--signal=USR2", job)
    assert cluster.wait()["endings"] == ["told to stop", "completed"]
    assert (cluster.path / "setups").read_text() == f"{job} 0 1\n{job} 1 1\n"
    environment = json.loads((cluster.run / "env-0").read_text())
    assert (environment["COPIED"], environment["INSIDE"]) == ("hunter2/me", "yes")
    assert "hunter2" not in next(cluster.path.glob("slurm logs/*/1/job.sh")).read_text()


def test_container_without_slurms_commands_comes_back_whatever_setup_does_to_the_shell(cluster):
    cluster.write(
        "configs/slurm/site.yaml",
        f"""
        python: env PATH=/nowhere {sys.executable}
        comment: ${{oc.env:SBATCH_COMMENT}}
        setup: ['set -eu', 'job=mine files=mine', 'echo "${{note}}" > note', 'echo ${{job}} ${{files}}']
        """,
    )
    note = '"; touch pwned; $(touch pwned)'
    options = ["+slurm=site", f"+note='{note}'", "+job=a", "+files=b"]
    cluster.train(*options, "--wait", CUES="stop@4", SBATCH_COMMENT="mine")
    assert (cluster.status()["endings"], cluster.steps()) == (["told to stop", "completed"], list(range(1, 31)))
    assert (cluster.path / "note").read_text() == note + "\n" and not (cluster.path / "pwned").exists()


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        (
            "setup: ['true', 'module load cuda && true', 'touch went-on']",
            "the setup line failed: module load cuda && true: ",
        ),
        ("setup: |\n  module load cuda\n  touch went-on", "module: command not found"),
        ("python: /no/python", "/no/python: not found"),
    ],
)
def test_job_that_cannot_start_says_why(cluster, profile, words):
    cluster.write("configs/slurm/site.yaml", profile)
    run_script(cluster, "+slurm=site", status=1)
    status = cluster.status()
    assert status["state"] == "failed" and words in status["error"] and words in cluster("logs", cluster.run)
    assert cluster.lab.job(status["job_id"])["State"] == "FAILED"
    assert not (cluster.path / "went-on").exists()


@pytest.mark.parametrize(
    ("override", "slurms_words", "key"),
    [
        ("slurm.partition=nope", "invalid partition specified: nope", "slurm.partition"),
        ("num_gpus=9", "Requested node configuration is not available", "num_gpus"),
        ("+slurm.quotatype=spot", "unrecognized option '--quotatype=spot'", "slurm.quotatype"),
        ("output_dir='100%j'", "Slurm cannot write its log", "slurm.job_dir"),
    ],
)
def test_refusal_has_slurms_words_and_the_key_and_leaves_no_folder(cluster, override, slurms_words, key):
    before = set(cluster.path.iterdir())
    output = cluster("+slurm=mycluster", override, status=2)
    assert slurms_words in output and key in output and "Traceback" not in output
    assert set(cluster.path.iterdir()) == before and not cluster.lab.jobs()


def test_submitting_never_imports_torch(cluster):
    output = cluster("+slurm=mycluster", "+slurm.hold=true", PYTHONPROFILEIMPORTTIME="1")
    assert "| hydra_launch" in output.replace("|  ", "| ") and not re.search(r"\| +(torch|numpy)\b", output)


def test_profile_is_written_from_what_slurm_says_and_checked(cluster):
    output = cluster("profile", "lab")
    assert (
        "scavenge: 8 x a100, up to 3-00:00:00, preemptible with 20 s of notice" in output and "Slurm accepts" in output
    )
    (environment,) = run_script(cluster, "+slurm=lab")
    assert (environment["SLURM_JOB_PARTITION"], environment["SLURM_CPUS_PER_TASK"]) == ("main", "8")

    file = cluster.write("configs/slurm/risky.yaml", "partition: sudden\ntimeout: 100")
    output = cluster("profile", "risky")
    assert "no notice before preemption" in output and "would wait for ever" in output
    assert file.read_text() == "partition: sudden\ntimeout: 100"
    cluster.write("configs/slurm/wrong.yaml", "partition: nope")
    assert "invalid partition" in cluster("profile", "wrong", status=2)


def test_user_who_is_not_root_submits_and_is_requeued(lab):
    with ordinary_users_project(lab) as cluster:
        cluster.write(
            "job.py",
            "import os, time\nprint('uid', os.getuid())\ntime.sleep(0 if 'SLURM_RESTART_COUNT' in os.environ else 1000)",
        )
        cluster("output_dir=outputs/run", "+slurm=mycluster", "--", "job.py")
        wait_until(lambda: f"uid {USER.pw_uid}" in cluster("logs", cluster.run), "the script")
        lab.run("scancel", "--signal=USR2", cluster.status()["job_id"])
        assert cluster.wait()["endings"] == ["told to stop", "completed"]
