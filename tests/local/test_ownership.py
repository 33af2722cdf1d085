"""One attempt at a time writes to a run, whatever the others are in the middle of."""

import json
import os
import random
import signal
import sys
import time

import psutil
import pytest

from support.frozen import FrozenLaunch
from support.lab import wait_until
from support.project import descendants

# Rank 0 freezes itself just before the n-th of these calls that follows the writing of a manifest.
FREEZES_IN_A_COMMIT = """
    import os, signal, threading, workload

    calls, real = [], {name: getattr(os, name) for name in ("fsync", "rename", "utime", "listdir")}
    def wrap(name):
        def call(*arguments, **options):
            if threading.current_thread().name == "checkpoint" and workload.RANK == 0 and os.environ["FREEZE_AT"]:
                if calls or (name == "fsync" and os.readlink(f"/proc/self/fd/{arguments[0]}").endswith("manifest.json")):
                    calls.append(name)
                if len(calls) == int(os.environ["FREEZE_AT"]):
                    os.kill(os.getpid(), signal.SIGSTOP)
            return real[name](*arguments, **options)
        return call
    for name in real:
        setattr(os, name, wrap(name))
    main = workload.main
"""


def test_attempts_that_wake_after_the_run_has_completed_change_nothing(project, undisturbed):
    project.write("freezing.py", FREEZES_IN_A_COMMIT)
    options = ["entry=freezing:main", "num_gpus=2", "+epochs=40", "launch.checkpoint_every=2"]
    chance, frozen = random.Random(1), []
    project.slow()
    # Before the commit's rename, before pruning lists the folder, and before it removes; then at any moment.
    for attempt, call in enumerate([4, 6, 9, "", ""], 1):
        launcher = project.start_training(*options, FREEZE_AT=str(call))
        project.wait_for_step(2, attempt)
        if call:
            wait_until(lambda: any(p.status() == psutil.STATUS_STOPPED for p in descendants(launcher)), "the commit")  # noqa: B023
        else:
            time.sleep(chance.uniform(0, 1.5))
        frozen.append(FrozenLaunch(project, launcher))
    project.slow(False)
    project.train(*options, FREEZE_AT="")

    completed = project.contents()
    for launch in frozen:
        launch.wake_ranks()
        launch.wake()
        assert project.contents() == completed
    assert project.outcome() == undisturbed(2, 40)
    assert project.status()["endings"] == ["vanished"] * 5 + ["completed"]
    assert project.checkpoints() == ["best-20", "step-398", "step-400"]


def test_script_that_writes_nothing_through_us_is_ended_too_once_superseded(project):
    project.write(
        "job.py",
        "import os, time\nopen('started', 'w')\ntime.sleep(1000 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))",
    )
    launcher = project.start("output_dir=outputs/run", "--", "job.py")
    wait_until((project.path / "started").exists, "the script")
    frozen = FrozenLaunch(project, launcher)
    project("resume", project.run)
    frozen.wake_ranks()
    frozen.wake()
    assert project.status()["endings"] == ["vanished", "completed"]


LEADER_STUMBLES = """
    import errno, os, sys
    if sys.orig_argv[1].endswith("hydra-launch") and "STUMBLE" in os.environ:
        from hydra_launch.runs.history import History
        from hydra_launch.supervisor.allocation import Allocation
        owner, name = {"events": (History, "refresh"), "clock": (Allocation, "notice_by_the_clock")}[os.environ["STUMBLE"]]
        real = getattr(owner, name)
        def stumbling(*arguments):
            if os.path.exists("stumble"):
                os.remove("stumble")
                raise OSError(errno.ESTALE, "Stale file handle")
            return real(*arguments)
        setattr(owner, name, stumbling)
"""


@pytest.mark.parametrize(("where", "endings"), [("events", []), ("clock", ["supervisor's error"])])
def test_error_in_the_leader_never_leaves_two_attempts_running(project, undisturbed, where, endings):
    project.write("site/sitecustomize.py", LEADER_STUMBLES)
    project.slow()
    launcher = project.start_training("num_gpus=2", "+epochs=40", PYTHONPATH=str(project.path / "site"), STUMBLE=where)
    project.wait_for_step()
    stumble = project.write("stumble", "")
    wait_until(lambda: not stumble.exists(), "the error")
    project.wait_for_step(len(project.steps()) + 5, attempt=1 + len(endings))
    project.slow(False)
    project.finish(launcher)
    attempts = [line["attempt"] for line in project.trace()]
    assert attempts == sorted(attempts)
    assert (project.status()["endings"], project.outcome()) == ([*endings, "completed"], undisturbed(2, 40))


PLAIN = """
    import os, time, hydra_launch

    run, seen = hydra_launch.current(), []
    run.track(seen=seen)
    for step in run.steps(range(5)):
        seen.append(os.getpid())
        run.log(pid=os.getpid())
        while step == 2 and os.path.exists("hold"):
            open("holding", "w").close()
            time.sleep(0.05)
    print("trained by", set(seen))
"""


def test_second_plain_python_is_refused_while_the_first_runs(project):
    project.write("script.py", PLAIN)
    hold = project.write("hold", "")
    first = project.start("script.py", program=[sys.executable])
    wait_until((project.path / "holding").exists, "the first")
    refusal = project.python("script.py", status=2)
    assert f"already, as process {first.pid}" in refusal and "Traceback" not in refusal
    hold.unlink()
    assert f"trained by {{{first.pid}}}" in project.finish(first)
    assert f"trained by {{{first.pid}}}" in project.python("script.py")


def test_plain_python_that_was_killed_frees_its_folder_at_once(project):
    project.write("script.py", PLAIN)
    hold = project.write("hold", "")
    first = project.start("script.py", program=[sys.executable])
    wait_until((project.path / "holding").exists, "the first")
    first.kill()
    first.wait()
    hold.unlink()
    second = project.start("script.py", program=[sys.executable])
    project.finish(second)
    rows = (project.path / "outputs/script/metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["pid"] for row in rows] == [second.pid] * 5


def age(project):
    """As if all that the run has written were ten minutes old."""
    for file in [*project.run.glob("events/0*.json"), *project.run.glob("progress.json")]:
        fields = json.loads(file.read_text())
        for owner in (fields, fields.get("attempt", {})):
            owner |= {key: owner[key] - 600 for key in owner.keys() & {"time", "seen"}}
        file.write_text(json.dumps(fields))
    os.utime(project.run / ".attempt-1", (time.time() - 600,) * 2)


def test_run_whose_launcher_is_suspended_on_another_host_is_alive_while_its_ranks_are(project):
    project.write("job.py", "import time\nopen('started', 'w')\ntime.sleep(1000)")
    launcher = project.start("output_dir=outputs/run", "--", "job.py")
    wait_until((project.path / "started").exists, "the script")
    launcher.send_signal(signal.SIGSTOP)
    project.edit_launch(host="another-host")
    age(project)
    wait_until(lambda: project.status()["state"] == "running", "a heartbeat")
    assert "is running already" in project("resume", project.run, status=2)

    launcher.kill()
    wait_until(lambda: not project.processes(), "its ranks to go")
    age(project)
    assert project.status()["state"] == "stopped"
