"""Files that are safe on NFS and Lustre: one writer each, and never seen half written."""

import errno
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Content = TypeVar("Content")


def write_text(path: Path, text: str, *, mode: int = 0o666, exclusive: bool = False) -> None:
    """With `exclusive`, raises FileExistsError unless this call is the one that created the file."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "w", encoding="utf-8") as file:
            file.write(text)
        (os.link if exclusive else os.replace)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, mode: int = 0o666, exclusive: bool = False) -> None:
    write_text(path, json.dumps(value) + "\n", mode=mode, exclusive=exclusive)


def read_json(path: Path | str) -> Any:
    """None if there is no such file, or if a machine lost power before its content reached the disk."""

    def read() -> Any:
        with open(path, "rb") as file:
            return json.loads(file.read())

    try:
        return _again_if_stale(read)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def list_folder(folder: Path) -> list[str]:
    """Empty if there is no such folder."""
    try:
        return _again_if_stale(lambda: os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def names_in(folder: Path) -> list[str]:
    """The finished files in a folder, sorted."""
    return sorted(name for name in list_folder(folder) if not name.startswith("."))


def _again_if_stale(read: Callable[[], Content]) -> Content:
    """On NFS, a read fails if another machine has just replaced the file."""
    for _ in range(3):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def tail(path: Path, since: int = 0, limit: int = 16_000) -> str:
    """The end of a log, however long the log is. Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(since, path.stat().st_size - limit))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
