"""The user's mistakes, which get a message and no traceback, and are never retried."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Says what is wrong, where, and what to type next."""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    match = nearest(word, known)
    return f" Did you mean '{match}'?" if match else ""
