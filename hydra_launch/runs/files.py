"""Files that are safe on NFS and Lustre: one writer each, and never seen half written."""

import errno
import json
import os
import uuid
from pathlib import Path
from typing import Any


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


def read_json(path: Path | str, tries: int = 3) -> Any:
    """None if there is no such file, or if a machine lost power before its content reached the disk."""
    try:
        with open(path, "rb") as file:
            return json.loads(file.read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        if error.errno != errno.ESTALE or not tries:  # on NFS: another machine has just replaced the file
            raise
        return read_json(path, tries - 1)


def names_in(folder: Path) -> list[str]:
    """The finished files in a folder, sorted."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def tail(path: Path, since: int = 0, limit: int = 16_000) -> str:
    """The end of a log, however long the log is."""
    try:
        with path.open("rb") as file:
            file.seek(max(since, path.stat().st_size - limit))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
