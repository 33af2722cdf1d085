"""Sweeps, on a real cluster and on this machine."""

import subprocess

import pytest
import yaml

from support.lab import wait_until
from support.sweeps import POINT, starts, states, sweep

# A script that needs no torch. It fails while the project has a file `fail-X`, and waits while it has `hold-X`.


def drain(cluster):
    wait_until(lambda: not cluster.lab.jobs(), "the queue to empty")


def test_sweep_is_one_array_with_one_snapshot_and_returns_at_once(cluster):
    cluster.write("hold-2", "")
    assert "Submitted 3 points as job" in sweep(cluster, "+x=range(1,4)", "+slurm=mycluster")
    found = cluster.statuses("outputs/sweep")
    array = found[0]["job_id"].partition("_")[0]
    assert [status["job_id"] for status in found] == [f"{array}_{index}" for index in range(3)]
    assert len(list(cluster.path.glob("outputs/**/point.py"))) == 1
    wait_until(lambda: states(cluster) == {"x=1": "completed", "x=2": "running", "x=3": "completed"}, "two points")
    assert "Cancelled 1 run" in cluster("cancel", array)
    drain(cluster)
    assert states(cluster)["x=2"] == "cancelled"


def test_arrays_are_split_by_resources_and_by_max_array_size(site):
    cluster = site(extra="MaxArraySize=2")
    sweep(cluster, "+x=1,2,3", "num_gpus=1,2", "+slurm=mycluster", "slurm.partition=main,scavenge", "--wait")
    found = cluster.statuses("outputs/sweep")
    assert [status["state"] for status in found] == ["completed"] * 12
    assert len({status["job_id"].partition("_")[0] for status in found}) == 8
    assert [line.split()[:2] for line in starts(cluster)["num_gpus=2,slurm.partition=main,x=3"]] == [["3", "2"]] * 2


def test_past_a_submit_limit_the_rest_is_recorded_and_resume_starts_what_needs_it(site):
    cluster = site(accounting=True, extra="AccountingStorageEnforce=limits,qos")
    cluster.lab.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=5")
    wait_until(
        lambda: (
            "MaxSubmitJobsPU=5" in cluster.lab.run("scontrol", "show", "assoc_mgr", "flags=qos")
            or subprocess.run(
                ["sbatch", "--test-only", "--array=0-5", "--wrap=true"], env=cluster.lab.env, capture_output=True
            ).returncode
        ),
        "the limit",
    )
    cluster.shim("sbatch", 'exec $REAL --hold "$@"')  # so that no point makes room before the last is offered
    cluster.write("fail-4", "")
    cluster.write("hold-5", "")
    assert "kept 1 run out" in sweep(cluster, "+x=range(1,7)", "+slurm=mycluster")
    cluster.lab.run("scontrol", "release", ",".join(cluster.lab.jobs()))
    (cluster.path / ".bin/sbatch").unlink()
    expected = ["completed"] * 3 + ["failed", "running", "stopped"]
    wait_until(lambda: list(states(cluster).values()) == expected, "the first five")
    assert "ValueError: no good: 4" in cluster("status", "outputs/sweep")

    (cluster.path / "fail-4").unlink()
    assert "Submitted 2 points" in cluster("resume", "outputs/sweep")
    (cluster.path / "hold-5").unlink()
    drain(cluster)
    assert set(states(cluster).values()) == {"completed"}
    assert {name: len(lines) for name, lines in starts(cluster).items()} == {
        f"x={x}": 1 + (x == 4) for x in range(1, 7)
    }


def test_only_the_element_that_is_stopped_is_requeued_also_the_last(cluster):
    for x in (1, 2):
        cluster.write(f"hold-{x}", "")
    sweep(cluster, "+x=1,2", "+slurm=mycluster", "slurm.timeout=1")
    wait_until(lambda: len(starts(cluster)) == 2, "both points")
    first, last = (status["job_id"] for status in cluster.statuses("outputs/sweep"))
    cluster.lab.run("scontrol", "update", f"JobId={last}", "TimeLimit=1")
    wait_until(lambda: len(starts(cluster)["x=2"]) == 2, "the last point to come back")
    assert cluster.statuses(last)[0]["endings"][0] == "time limit"
    assert (len(starts(cluster)["x=1"]), cluster.lab.job(first)["RestartCnt"]) == (1, "0")


@pytest.mark.parametrize("folder", [["output_dir=outputs/sweep"], []])
def test_same_command_finishes_the_work_of_a_submitter_that_was_killed(cluster, folder):
    cluster.shim(
        "sbatch", '$REAL "$@" || exit; [[ "$*" = *test-only* ]] || ! mkdir "$ONCE" 2>/dev/null || kill -9 $PPID'
    )
    cluster.write("point.py", POINT)
    words = ["-m", *folder, "+x=1,2", "+slurm=mycluster", "slurm.comment=a,b", "--", "point.py", "${x}"]
    cluster(*words, status=-9)
    cluster(*words)
    drain(cluster)
    assert [status["state"] for status in cluster.statuses()] == ["completed"] * 4
    assert [len(file.read_text().splitlines()) for file in cluster.path.glob("outputs/**/starts")] == [1] * 4


def test_status_makes_a_fixed_number_of_slurm_calls_and_needs_no_sacct(cluster):
    sweep(cluster, "+x=range(1000)", "+slurm=mycluster", "+slurm.hold=true")
    cluster.lab.run("scancel", cluster.lab.jobs()[0])
    for command in ("squeue", "sacct", "scontrol", "sinfo"):
        cluster.shim(command, 'echo >>"$ONCE"; exec $REAL "$@"')
    assert sorted(states(cluster).values()) == ["pending"] * 999 + ["stopped"]  # Slurm forgets such an element at once
    assert sum(len(file.read_text()) for file in cluster.path.glob(".once-*")) <= 2


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optim.lr=1,2", "optim.weight_decya=0,1"], "Did you mean 'optim.weight_decay'?"),
        (["project=classify,superres", "label_smoothing=0.1"], "there is no key 'label_smoothing'"),
        (["project=classify,clasify"], "Did you mean 'classify'?"),
        (["num_gpus=1,0"], "num_gpus=0 must be a whole number"),
        (["slurm.partition=main,mian"], "Check slurm.partition"),
        (["seed=range(1000000000000)"], "the limit is 10,000"),
    ],
)
def test_mistake_in_any_point_stops_the_sweep_before_anything_exists(cluster, overrides, words):
    assert words in cluster("-m", "+slurm=mycluster", *overrides, status=2)
    assert not (cluster.path / "outputs").exists() and not cluster.lab.jobs()


OBJECTIVE = """
    import os, hydra_launch, workload

    def main(cfg):
        run = hydra_launch.current()
        for _ in run.steps(range(3)):
            if cfg.x == 4 and run.step == 1 and "SLURM_JOB_ID" in os.environ:
                workload.stop()
        if cfg.x == 1:
            raise ImportError("crashed")
        return {"loss": float("nan") if cfg.x == 2 else abs(cfg.x - 4.2), "note": cfg.note}
"""


@pytest.mark.parametrize("where", ["project", "cluster"])
def test_optuna_gets_its_values_and_a_crashed_or_nan_point_fails_alone(request, where):
    project = request.getfixturevalue(where)
    project.write("objective.py", OBJECTIVE)
    optuna = [
        "hydra/sweeper=optuna",
        "hydra/sweeper/sampler=random",
        "hydra.sweeper.sampler.seed=6",
        "hydra.sweeper.n_jobs=4",
        "hydra.sweeper.n_trials=8",
    ]
    ours = [
        "entry=objective:main",
        "output_dir=outputs/sweep",
        "launch.objective=loss",
        "launch.device=cpu",
        "+note='a, b'",
    ]
    project("-m", *optuna, *ours, "+x=choice(1,2,3,4)", *(["+slurm=mycluster"] if project.lab else []))
    best = yaml.safe_load((project.path / "outputs/sweep/optimization_results.yaml").read_text())
    assert best["best_params"] == {"+x": 4}
    ranked = project.statuses("outputs/sweep")
    assert [status["dir"][-3:] for status in ranked[:2]] == ["x=4", "x=3"]
    assert sorted(status["state"] for status in ranked[2:]) == ["completed", "failed"]
    assert (ranked[0]["attempts"], ranked[0]["result"]["note"]) == (2 if project.lab else 1, "a, b")
    assert project.statuses("outputs/sweep", "--sort=max:loss")[0]["dir"].endswith("x=3")


def test_cancel_ends_an_optuna_search(cluster):
    cluster.write("point.py", POINT)
    held = ["+slurm=mycluster", "+slurm.hold=true", "output_dir=outputs/sweep"]
    search = cluster.start("-m", "hydra/sweeper=optuna", *held, "+x=interval(0,1)", "--", "point.py", "${x}")
    wait_until(lambda: list(cluster.path.glob("outputs/sweep/slurm/1/jobs.json")), "the first trials")
    cluster("cancel", "outputs/sweep")
    cluster.finish(search, 143)
    assert set(states(cluster).values()) == {"cancelled"}
