"""How a try at finding a place in the data fails."""

import time
from typing import Any

PATIENCE = 600  # seconds that a replay may take, where the data's own state offers a way that is merely not exact


class Astray(Exception):
    """The data is not what it was."""

    batch: Any = None  # what came in place of the pass's first


class TooFar(Astray):
    """The replay would outlast its patience."""


class Pace:
    def __init__(self, distance: int, patience: float) -> None:
        self._distance, self._patience, self._began = distance, patience, time.monotonic()

    def check(self, covered: int) -> None:
        """The first seconds say little, since workers start in them."""
        spent = time.monotonic() - self._began
        if spent > self._patience / 20 and spent * self._distance > self._patience * covered:
            raise TooFar
