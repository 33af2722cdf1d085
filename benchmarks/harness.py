"""What the benchmarks share: the tests' cluster and project, and one way to print a comparison."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from support.lab import Lab, wait_until
from support.project import Project

__all__ = ["Lab", "Project", "compare", "median", "scratch_project", "timed", "wait_until"]


@contextlib.contextmanager
def scratch_project(lab=None):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Project(Path(folder, "project"), lab)) as project:
        yield project
        if lab:
            lab.clear()


def timed(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def median(measure, times=3):
    return statistics.median(measure() for _ in range(times))


def compare(what, ours, peer, theirs):
    print(f"{what}: {ours:.3g} s; {peer}: {theirs:.3g} s; {theirs / ours:.1f}x", flush=True)
