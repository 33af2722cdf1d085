"""A short cut of benchmarks/chaos_run.py, and coordination at scale."""

from support import crowd
from support.chaos import EPOCHS, Chaos


def test_local_chaos_ends_exact(project, undisturbed):
    assert Chaos(project, ranks=3, seed=1).run(faults=6).total() == 6
    assert project.outcome() == undisturbed(3, EPOCHS)


def test_1024_supervisors_start_restart_and_stop_with_1024_open_files(tmp_path):
    history, _ = crowd.drive(tmp_path, 1024)
    assert [(a.ending.cause.value, a.move.value) for a in history.attempts] == [
        ("exception", "restart"),
        ("told to stop", "stop"),
    ]
    assert len(history.attempts[0].nodes) == 128
