"""Start PyTorch training from one Hydra command, and have it finish whatever happens to the job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hydra_launch.cli.decorator import main
    from hydra_launch.training.run import Run, current

__all__ = ["Run", "current", "main"]

_HOMES = {"Run": "training.run", "current": "training.run", "main": "cli.decorator"}


def __getattr__(name: str) -> Any:
    # Loaded on demand, because submitting must not import torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
