"""Where `@hydra_launch.main` learns that it is inside a rank, and whom to hand its function to."""

from collections.abc import Callable
from typing import Any

call: Callable[[Callable[..., Any]], Any] | None = None
