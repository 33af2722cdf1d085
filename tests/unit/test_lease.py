"""An attempt that is frozen before any one of its system calls, and superseded meanwhile, changes nothing."""

import contextlib
import itertools
import os
import sys

import pytest

from hydra_launch.runs import checkpoints
from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History
from hydra_launch.runs.lease import Lease, Superseded, revoke
from hydra_launch.training.metrics import Metrics
from support.runs import end, launched, next_lease, start


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(Metrics, "_keep_flushing", lambda *_: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def write_everything(lease, steps):
    metrics, name = Metrics(), f"attempt {lease.attempt}"
    metrics.open(lease)
    for step in steps:
        metrics.log(step, {"by": lease.attempt})
        metrics.sync_up_to(metrics.mark())
        checkpoint = lease.run.checkpoints / f"step-{step}"
        (checkpoints.begin_draft(checkpoint, lease) / "weights").write_text(name)
        checkpoints.commit(checkpoint, lease)
        checkpoints.prune(checkpoint, 1, lease)
    lease.append(lease.run.saves, name.encode())
    lease.write_json(lease.run.progress, {"number": 0, "by": name})
    os.close(metrics._file)


def contents(run):
    return {str(path): path.is_file() and path.read_bytes() for path in run.path.rglob("*")}


@contextlib.contextmanager
def frozen_before_call(number, meanwhile):
    calls = itertools.count()

    def watch(frame, event, function):
        is_system_call = event == "c_call" and function.__module__ in ("posix", "io", "_io")
        if is_system_call and function is not os.fspath and next(calls) == number:
            meanwhile()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_wherever_an_attempt_freezes_it_changes_nothing_once_superseded(tmp_path):
    for call in itertools.count():
        run, completed = RunFolder(tmp_path / str(call)), {}
        history = launched(run)
        old = start(history)

        def complete_elsewhere(run=run, completed=completed):
            lease = next_lease(run)
            write_everything(lease, [2, 9])
            revoke(run, lease.attempt)
            end(History.of(run), Cause.COMPLETED, Move.FINISH)
            completed |= contents(run)

        with frozen_before_call(call, complete_elsewhere), contextlib.suppress(Superseded, FileNotFoundError):
            lease = Lease(run, old.number)
            lease.take(history)
            write_everything(lease, [1, 2])
            old.ending, old.move = Ending(Cause.KILLED), Move.FAIL
            history.record_ending(old)
        if not completed:
            break
        # A draft of an event is the one thing that may vanish, since its writer removes it.
        assert contents(run) == {path: data for path, data in completed.items() if "/events/." not in path}, call
        assert [path.name for path in run.checkpoints.iterdir()] == ["step-9"]
    assert call > 80


def test_taking_a_lease_ends_the_one_before(tmp_path):
    run = RunFolder(tmp_path)
    old = next_lease(run)
    next_lease(run)
    with pytest.raises(Superseded):
        old.write_json(run.progress, {})


def test_revoking_an_old_lease_leaves_a_newer_one_alone(tmp_path):
    run = RunFolder(tmp_path)
    old, new = next_lease(run), next_lease(run)
    draft = checkpoints.begin_draft(run.checkpoints / "step-1", new)
    revoke(run, old.attempt)
    new.confirm()
    assert draft.exists()
    with pytest.raises(Superseded):
        old.confirm()


def test_files_are_copied_only_after_an_attempt_that_may_still_have_them_open(tmp_path):
    run = RunFolder(tmp_path)
    next_lease(run).append(run.metrics, b"rows")
    history, inode = History.of(run), run.metrics.stat().st_ino
    history.attempts[-1].cleared = True
    end(history)
    next_lease(run)
    assert run.metrics.stat().st_ino == inode
    next_lease(run)
    assert run.metrics.stat().st_ino != inode and run.metrics.read_text() == "rows"


def test_what_an_interrupted_save_of_the_first_release_left_is_pruned(tmp_path):
    run = RunFolder(tmp_path)
    for name in (".step-3.draft", ".old-0af3", ".mine"):
        (run.checkpoints / name).mkdir(parents=True)
    write_everything(next_lease(run), [4])
    revoke(run, 1)
    assert sorted(os.listdir(run.checkpoints)) == [".mine", "step-4"]


def test_attempt_that_a_later_release_recorded_can_be_read(tmp_path):
    ours = start(launched(RunFolder(tmp_path)))
    assert Attempt.from_json(ours.to_json() | {"something_new": 1}) == ours
