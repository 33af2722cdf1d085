"""No copy may be more readable than its source, or than the folders that keep others from it."""

import os
import stat
from pathlib import Path

EVERYONE = 0o777


def allowed_by(found: os.stat_result, group: int) -> int:
    """The permissions that a copy in `group` may have. Another group than the source's gets what everybody does."""
    mode = stat.S_IMODE(found.st_mode) & EVERYONE | 0o600
    return mode if found.st_gid == group else mode & 0o707 | (mode & mode << 3 & 0o070)


def allowed_by_folders(source: Path, target: Path) -> int:
    """By those above the source that are not above the target too, which must exist."""
    allowed, group = EVERYONE, target.stat().st_gid
    for folder in set(source.resolve().parents) - {target, *target.parents}:
        mode = allowed_by(folder.stat(), group)
        allowed &= 0o700 | (0o070 if mode & stat.S_IXGRP else 0) | (0o007 if mode & stat.S_IXOTH else 0)
    return allowed


def restrict(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & EVERYONE & ~allowed:
        path.chmod(mode & (allowed | ~EVERYONE))
