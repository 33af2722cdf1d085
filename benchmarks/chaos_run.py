"""Seeded faults of every kind, locally and on the test cluster: python benchmarks/chaos_run.py [local|slurm] [FAULTS] [SEED]"""

import contextlib
import functools
import shutil
import sys
from collections import Counter

from harness import Lab, scratch_project

from support.chaos import EPOCHS, Chaos  # isort: skip

FAULTS_A_RUN = 15


@functools.cache
def undisturbed(ranks):
    with scratch_project() as project:
        project.train(f"num_gpus={ranks}", f"+epochs={EPOCHS}")
        return project.outcome()


def campaign(where, faults, seed):
    struck, runs = Counter(), 0
    with Lab(41 + seed % 8, requeue_wait=10) if where == "slurm" else contextlib.nullcontext() as lab:
        while struck.total() < faults:
            ranks = 2 + (seed + runs) % 3
            with scratch_project(lab) as project:
                try:
                    struck += Chaos(project, ranks, seed + runs).run(min(FAULTS_A_RUN, faults - struck.total()))
                    assert project.outcome() == undisturbed(ranks), "the result is not exact"
                except BaseException:
                    print(
                        "kept in",
                        shutil.copytree(
                            project.run, f"outputs/chaos-{where}-{seed + runs}", symlinks=True, dirs_exist_ok=True
                        ),
                    )
                    raise
                print(
                    f"{where}, seed {seed + runs}, {ranks} ranks: exact after {project.status()['attempts']} attempts",
                    flush=True,
                )
            runs += 1
    print(f"{where}: {struck.total()} faults in {runs} runs, all exact, nothing left: {dict(struck)}")


if __name__ == "__main__":
    defaults = {"local": 120, "slurm": 80}
    for where in sys.argv[1:2] or defaults:
        campaign(where, int(sys.argv[2]) if sys.argv[2:] else defaults[where], int(sys.argv[3]) if sys.argv[3:] else 0)
