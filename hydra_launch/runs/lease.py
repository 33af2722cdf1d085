"""An attempt's right to write to its run, which can be taken away even from a process that is frozen.

To check first and write then is not enough, since a process may freeze between the two. So each attempt has a gate:
a hidden folder with its number. Whatever enters or leaves the run is renamed through that gate, and to revoke a lease
is to delete it. From then on the file system itself refuses the old attempt's renames.

A file that grows in place is open in the old attempt, beyond any gate. The next attempt puts a copy in its place.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from hydra_launch.runs.files import list_folder, names_in, sync
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History


class Superseded(Exception):
    """The attempt is no longer the run's."""


def _raise_superseded() -> NoReturn:
    raise Superseded("the attempt's hold on the run's folder is gone")


def end_this_process() -> NoReturn:
    """For a rank that has lost its lease. No handler of the user's may run, since it could write as well."""
    with contextlib.suppress(OSError, ValueError):
        print("This attempt no longer holds the run, and ends here.", file=sys.stderr, flush=True)
    os._exit(1)


class Lease:
    def __init__(self, run: RunFolder, attempt: int, on_loss: Callable[[], NoReturn] = _raise_superseded) -> None:
        self.run, self.attempt, self._on_loss = run, attempt, on_loss
        self._gate = _gate_in(run.path, attempt)

    def take(self, history: History) -> None:
        """Call it once, when the attempt's start is on record. Afterwards no earlier attempt can write."""
        self._gate.mkdir(exist_ok=True)
        # Only now, or a process that froze just before could open a gate that has been revoked already.
        history.refresh()
        if not history.is_under_way(self.attempt):
            revoke(self.run, self.attempt)
            self._on_loss()
        revoke(self.run, self.attempt - 1)
        if self.attempt > 1 and not history.attempts[-2].cleared:
            curves = [self.run.tensorboard / name for name in names_in(self.run.tensorboard)]
            ours = [path for path in curves if path.suffix == ".hydra_launch"]
            for path in (self.run.metrics, self.run.saves, *ours[-1:]):
                self._replace_by_copy(path)

    def confirm(self) -> None:
        """Returns only if the lease still holds. This is the run's heartbeat too."""
        try:
            os.utime(self._gate)  # a write, which no client of a file server answers from its cache
        except FileNotFoundError:
            self._on_loss()

    def open_gate(self, folder: Path) -> Path:
        """Creates the attempt's gate in a folder of checkpoints, which may lie on another file system."""
        gate = self.gate_in(folder)
        with self.held():
            gate.mkdir(parents=True, exist_ok=True)
        if not self._gate.exists():  # revoked since, so nobody else would remove this one
            shutil.rmtree(gate, ignore_errors=True)
        self.confirm()
        return gate

    def gate_in(self, folder: Path) -> Path:
        assert folder in self.run.checkpoint_folders, "a gate anywhere else would never be revoked"
        return _gate_in(folder, self.attempt)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Around renames through a gate: one that fails because the lease is gone counts as that, not as a fault."""
        self.confirm()
        try:
            yield
        except OSError:
            self.confirm()
            raise

    def write_json(self, path: Path, value: Any) -> None:
        with self._replacing(path) as draft:
            draft.write_text(json.dumps(value) + "\n", encoding="utf-8")

    def open(self, path: Path, flags: int = 0) -> int:
        """A descriptor for a file that grows in place. If the lease is lost later, it writes into the void."""
        if not path.exists():
            with self._replacing(path) as draft:
                draft.touch()
        descriptor = os.open(path, os.O_WRONLY | flags)
        try:
            self.confirm()  # after the opening, so this is not yet a later attempt's copy
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def append(self, path: Path, data: bytes | bytearray) -> int:
        """Returns how much was written, which is less than all on a full disk."""
        descriptor = self.open(path, os.O_APPEND)
        try:
            return os.write(descriptor, data)
        finally:
            os.close(descriptor)

    def _replace_by_copy(self, path: Path) -> None:
        if path.exists():
            with self._replacing(path) as draft:
                shutil.copyfile(path, draft)
                sync(draft)

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        draft = self._gate / uuid.uuid4().hex
        with self.held():
            yield draft
            draft.replace(path)


def revoke(run: RunFolder, attempt: int) -> None:
    """Ends the lease of this attempt, and of any before it."""
    # The run's own gate goes first: once that is gone, no gate that opens elsewhere will be used.
    for folder in (run.path, *run.checkpoint_folders):
        for name in list_folder(folder):
            if (match := re.match(r"\.attempt-(\d+)", name)) and int(match[1]) <= attempt:
                _delete_gate(folder / name)


def last_confirmed(run: RunFolder, attempt: int) -> float:
    """When the lease was last confirmed, or 0 if there is none."""
    try:
        return _gate_in(run.path, attempt).stat().st_mtime
    except FileNotFoundError:
        return 0


def _gate_in(folder: Path, attempt: int) -> Path:
    return folder / f".attempt-{attempt}"


def _delete_gate(gate: Path) -> None:
    """To rename it is not enough: a client of a file server goes on finding a folder under the name it has cached."""
    closed = gate.with_suffix(f".closed-{uuid.uuid4().hex}")
    with contextlib.suppress(FileNotFoundError):  # another process is deleting it too
        gate.rename(closed)
        for name in names_in(closed):  # so that no half-deleted draft can be committed
            with contextlib.suppress(FileNotFoundError):
                (closed / name).rename(closed / f".{name}")
    for _ in range(3):  # its owner may still be adding to it
        shutil.rmtree(closed, ignore_errors=True)
