"""Stops a run in a chosen step, as Slurm does: with TERM to every one of its processes."""

import contextlib

import psutil

from support.lab import wait_until
from support.project import descendants

STOPPED = 143

# For the start of a test's program.
PRELUDE = """
    import os, pathlib, random, signal, subprocess, sys, time, torch, hydra_launch
    from torch import nn

    def pause(now=True):
        # Waits, once, for the test to send its signals.
        if now and "STOP" in os.environ and not os.path.exists("go"):
            pathlib.Path("ready").touch()
            while not os.path.exists("go"):
                time.sleep(0.02)
"""


def stop(project, *words, everyone=True, status=STOPPED, **options):
    """Returns the command's output."""
    launcher = project.start("output_dir=outputs/run", *words, STOP="1", **options)
    wait_until(lambda: (project.path / "ready").exists() or launcher.poll() is not None, "the code")
    for process in [launcher, *(descendants(launcher) if everyone else ())]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    progress = project.run / "progress.json"
    wait_until(
        lambda: launcher.poll() is not None or (progress.exists() and "told" in progress.read_text()), "the notice"
    )
    project.write("go", "")
    return project.finish(launcher, status)


def stop_and_compare(project, *words):
    """Returns the status of a run that was stopped and resumed, which must be as if it had not been."""
    project("output_dir=outputs/calm", *words)
    stop(project, *words, "launch.checkpoint_every=1h")
    stopped_at = project.status()["step"]
    project("resume", project.run)
    calm, rough = project.status("outputs/calm"), project.status()
    assert (rough["result"], rough["exact"], rough["steps_redone"]) == (calm["result"], True, 0)
    return rough | {"stopped_at": stopped_at}
