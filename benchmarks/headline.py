"""Allocated time lost to one seeded schedule of faults, on the test cluster: python benchmarks/headline.py [CONTENDER...]"""

import json
import math
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from harness import Lab, median, scratch_project, timed, wait_until

STEPS, PACE, STATE_BYTES = 3000, 0.1, 400_000_000
FAULTS = ["time limit", "time limit", "preemption", "preemption", "crash", "crash", "lost node"]
OURS = ["entry=ours:main", "launch.device=cpu"]
ON_SLURM = ["num_machines=2", "+slurm=mycluster", "slurm.partition=scavenge", "slurm.timeout=1"]


def schedule(seed=0):
    """Each fault strikes when the run first reaches its step."""
    chance, stretch = random.Random(seed), STEPS * 0.9 / len(FAULTS)
    return [
        (round((index + chance.uniform(0.5, 1)) * stretch), fault)
        for index, fault in enumerate(chance.sample(FAULTS, len(FAULTS)))
    ]


def torch_save_seconds():
    state = [torch.ones(STATE_BYTES // 400) for _ in range(100)]

    def save():
        with tempfile.TemporaryFile() as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    return median(lambda: timed(save))


def best_interval(save_seconds, unwarned):
    """Young's optimum in steps, for a peer that is told how many faults will catch it unsaved."""
    return round(math.sqrt(2 * save_seconds * STEPS * PACE / unwarned) / PACE)


def prepare(project):
    shutil.copytree(Path(__file__).with_name("contenders"), project.path, dirs_exist_ok=True)
    project.env["STEPS"] = str(STEPS)


def trace(project):
    file = project.path / "trace"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def strike(project, fault, job):
    lab = project.lab
    node = lab.run("scontrol", "show", "hostnames", lab.job(job)["NodeList"]).split()[-1]
    if fault == "time limit":  # the warning then comes from Slurm itself
        lab.run("scontrol", "update", f"JobId={job}", "EndTime=now+150")
    elif fault == "preemption":
        lab.preempt(node)
    elif fault == "crash":
        project.write("crash", "")
    else:
        lab.crash(node)
        lab.revive()


def contend(submit):
    with Lab(39, accounting=True, requeue_wait=10) as lab, scratch_project(lab) as project:
        prepare(project)
        began, faults, rescues, done, struck_at = time.time(), schedule(), 0, project.path / "done", None
        submit(project)
        while not done.exists():
            time.sleep(0.25)
            assert time.time() - began < 6 * STEPS * PACE, "it hangs"
            jobs, steps = lab.run("squeue", "-h", "-p", "scavenge", "-o", "%i %T").split(), trace(project)
            if not jobs and not done.exists():
                rescues += 1
                submit(project)
            # A fault waits until the last one has had its effect: a pause in the trace, or a step back.
            if struck_at is not None and any(
                b["step"] <= a["step"] or b["time"] - a["time"] > 3 for a, b in pairwise(steps[struck_at:])
            ):
                struck_at = None
            if (
                struck_at is None
                and faults
                and steps
                and steps[-1]["step"] >= faults[0][0]
                and jobs[1:] == ["RUNNING"]
                and time.time() - steps[-1]["time"] < 1
            ):
                struck_at = len(steps) - 1
                strike(project, faults.pop(0)[1], jobs[0])
        wall = time.time() - began
        assert not faults, f"it finished before {faults}"

        def accounts():
            rows = [
                line.split("|")
                for line in lab.run("sacct", "-nPX", "-D", "-r", "scavenge", "-o", "State,ElapsedRaw").splitlines()
            ]
            assert ["REQUEUED", "0"] not in rows, "an allocation is missing from the accounts"
            return (
                None
                if any(state in ("RUNNING", "PENDING") for state, _ in rows)
                else [int(seconds) for _, seconds in rows]
            )

        allocations, steps = wait_until(accounts, "the accounts"), trace(project)
        step_time = statistics.median(b["time"] - a["time"] for a, b in pairwise(steps))
        if (project.run / "run.json").exists():
            print("  its own report:", project("report", project.run, "--json").strip())
        return {
            "lost": sum(allocations) - STEPS * step_time,
            "redone": len(steps) - STEPS,
            "wall": wall,
            "rescues": rescues,
            "allocations": len(allocations),
            "weights": done.read_text(),
        }


def main(names):
    with scratch_project() as project:
        prepare(project)
        project(*OURS, "num_gpus=2", PACE="0")
        expected = (project.path / "done").read_text()
    save = torch_save_seconds()
    usual, lightning = (
        best_interval(save, len(FAULTS)),
        best_interval(save, FAULTS.count("crash") + FAULTS.count("lost node")),
    )
    print(
        f"{schedule()}\ntorch.save takes {save:.2f} s, so the peers save every {usual} and {lightning} steps",
        flush=True,
    )
    contenders = {
        "hydra_launch": lambda project: project(*OURS, *ON_SLURM, "output_dir=outputs/run"),
        "usual": lambda project: project.python("peers.py", "usual", usual),
        "lightning": lambda project: project.python("peers.py", "lightning", lightning),
    }
    lost = {}
    for name in names or contenders:
        found = contend(contenders[name])
        lost[name] = found["lost"]
        print(
            "{name}: {lost:.0f} s lost, {redone} steps redone, {wall:.0f} s of wall time, {rescues} rescues, {allocations} allocations, exact: {exact}".format(
                name=name, exact=found["weights"] == expected, **found
            ),
            flush=True,
        )
    if not names:
        print(
            f"{min(lost['usual'], lost['lightning']) / lost['hydra_launch']:.1f}x less time lost than the better peer"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
