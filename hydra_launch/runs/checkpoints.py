"""A run's checkpoints as folders: listing, committing and retention. Needs no torch."""

import os
import re
import shutil
import uuid
from pathlib import Path

from hydra_launch.errors import UsageError
from hydra_launch.runs.files import names_in
from hydra_launch.runs.folder import RunFolder

MANIFEST = "manifest.json"


def saved(folder: Path, kind: str = "step") -> list[Path]:
    """The committed checkpoints of one kind (`step` or `best`), newest first."""
    found = [folder / name for name in names_in(folder) if re.fullmatch(rf"{kind}-\d+", name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def draft_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.draft")


def commit(checkpoint: Path) -> None:
    """Makes a draft whose files are on disk the checkpoint, in one rename."""
    sync(draft_of(checkpoint))
    if checkpoint.exists():
        _hide(checkpoint)
    draft_of(checkpoint).rename(checkpoint)
    sync(checkpoint.parent)


def prune(newest: Path, keep: int) -> None:
    """Keeps this checkpoint and those of its kind just before it, `keep` in all. No save may be under way.

    Any with a later step was passed over when the run resumed, and goes too, as does what interrupted saves left.
    """
    others = saved(newest.parent, newest.name.partition("-")[0])
    kept = [checkpoint for checkpoint in others if step_of(checkpoint) <= step_of(newest)][:keep]
    for checkpoint in set(others) - set(kept):
        _hide(checkpoint)
    for leftover in newest.parent.glob(".*-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _hide(checkpoint: Path) -> None:
    # Renamed first, so that a half-deleted checkpoint is never mistaken for a damaged one.
    checkpoint.rename(checkpoint.with_name(f".old-{uuid.uuid4().hex}"))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
