"""A run's checkpoints as folders: listing, committing and retention. Needs no torch."""

import re
import shutil
import uuid
from pathlib import Path

from hydra_launch.errors import UsageError
from hydra_launch.runs.files import list_folder, names_in, sync
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.lease import Lease

MANIFEST = "manifest.json"
_LEFTOVER = re.compile(r"\.old-\w+|\..+\.draft")  # of a save that release 0.1.0 did not finish


def saved(folder: Path, kind: str = "step") -> list[Path]:
    """The committed checkpoints of one kind (`step` or `best`), newest first."""
    found = [folder / name for name in names_in(folder) if re.fullmatch(rf"{kind}-\d+", name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def draft_of(checkpoint: Path, lease: Lease) -> Path:
    return lease.gate_in(checkpoint.parent) / checkpoint.name


def begin_draft(checkpoint: Path, lease: Lease) -> Path:
    """An empty folder in the attempt's gate, to be filled and committed."""
    draft = lease.open_gate(checkpoint.parent) / checkpoint.name
    shutil.rmtree(draft, ignore_errors=True)
    with lease.held():
        draft.mkdir()
    return draft


def commit(checkpoint: Path, lease: Lease) -> None:
    """Makes the draft the checkpoint, in one rename. All that write to the draft must be done, and have synced."""
    gate = lease.gate_in(checkpoint.parent)
    with lease.held():
        sync(gate / checkpoint.name)
        if checkpoint.exists():
            _move_into(gate, checkpoint)
        (gate / checkpoint.name).rename(checkpoint)
        sync(checkpoint.parent)


def prune(newest: Path, keep: int, lease: Lease) -> None:
    """Keeps this checkpoint and those of its kind just before it, `keep` in all. No save may be under way.

    Any with a later step was passed over when the run resumed, and goes too, as does what interrupted saves left.
    """
    folder, gate = newest.parent, lease.gate_in(newest.parent)
    others = saved(folder, newest.name.partition("-")[0])
    kept = [checkpoint for checkpoint in others if step_of(checkpoint) <= step_of(newest)][:keep]
    leftovers = [folder / name for name in list_folder(folder) if _LEFTOVER.fullmatch(name)]
    with lease.held():
        for path in [*(set(others) - set(kept)), *leftovers]:
            _move_into(gate, path)
    for name in list_folder(gate):
        shutil.rmtree(gate / name, ignore_errors=True)


def _move_into(gate: Path, checkpoint: Path) -> None:
    # Renamed first, so that a half-deleted checkpoint is never mistaken for a damaged one.
    checkpoint.rename(gate / f"old-{uuid.uuid4().hex}")


def locate_weights(source: Path) -> list[Path]:
    """What a run, `RUN/best`, `RUN/latest`, a checkpoint or a file stands for, the preferred first."""
    if source.is_file() or (source / MANIFEST).exists():
        return [source]
    word = source.name if source.name in ("best", "latest") and not source.exists() else None
    run = RunFolder(source.parent if word else source)
    if not run.checkpoints.exists() and not run.exists():
        raise UsageError(f"{source} is not a run, a checkpoint or a file of weights.")
    if found := saved(run.checkpoints, "best" if word == "best" else "step"):
        return found
    raise UsageError(
        f"{run.path} has no best checkpoint: see run.keep_best." if word == "best" else f"{run.path} has no checkpoint."
    )
