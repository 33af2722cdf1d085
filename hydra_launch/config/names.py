"""Folder names made from overrides: short, safe, and distinct for distinct overrides."""

import hashlib
import re
from collections.abc import Iterable

from hydra_launch.config.secrets import masked_words

_LONGEST = 80


def folder_name(overrides: Iterable[str]) -> str:
    parts = sorted(override.lstrip("+") for override in overrides)
    if not parts:
        return "default"
    name = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]+|\.{2,}", "_", part) for part in masked_words(parts))
    if name == ",".join(parts) and len(name) <= _LONGEST and name[0].isalnum():
        return name
    digest = hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:10]
    return f"{name[: _LONGEST - 11].lstrip('.-')}-{digest}".lstrip("-")
