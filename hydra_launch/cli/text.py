"""Small rules for what the commands print."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def harmless(text: str) -> str:
    """Users' text stays text: no control character reaches the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    print(harmless(text), flush=True)


def shown(path: Path) -> str:
    """A path as it would be typed here."""
    return shlex.quote(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def pairs(values: Mapping[str, Any], most: int = 6) -> str:
    return "  ".join(f"{name}={number(value)}" for name, value in list(values.items())[:most])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
