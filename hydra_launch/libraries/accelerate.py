"""Accelerate wraps optimizers and schedulers, and its loaders count their own passes."""

import sys
from typing import Any


def unwrapped(value: Any) -> Any:
    if (module := sys.modules.get("accelerate.optimizer")) and isinstance(value, module.AcceleratedOptimizer):
        return value.optimizer
    if (module := sys.modules.get("accelerate.scheduler")) and isinstance(value, module.AcceleratedScheduler):
        return value.scheduler
    return value


def kinds_of_loader() -> tuple[type, ...]:
    module = sys.modules.get("accelerate.data_loader")
    return (module.DataLoaderAdapter,) if module else ()


def is_loader(value: Any) -> bool:
    return isinstance(value, kinds_of_loader())


class PassCount:
    """Stands in for a loader's own `state_dict`, which fails unless it was prepared to be stateful."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, int]:
        return {"iteration": self._loader.iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._loader.iteration = state["iteration"]
