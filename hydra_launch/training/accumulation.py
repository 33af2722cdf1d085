"""Gradients that no optimizer has used yet. A save waits for them to be used, and holds those that still are not."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hydra_launch.checkpoint.optimizers import parameters_of
from hydra_launch.pytorch import private

_FIRST_WINDOW = 1024  # steps that an optimizer may take over its first update
_USED_AT = "hydra_launch_used_at"  # an attribute of a gradient: its version when an optimizer last used it


@dataclass
class _Rhythm:
    idle: int = 0  # steps since its last update
    window: int = 0  # the most that it has been seen to wait

    @property
    def is_retired(self) -> bool:
        return self.idle > (max(64, 8 * self.window) if self.window else _FIRST_WINDOW)


class Accumulation:
    def __init__(self) -> None:
        self._rhythms: dict[Optimizer, _Rhythm] = {}
        self._waited: int | None = None  # steps since a save first had to wait

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self._rhythms:
            rhythm = self._rhythms[optimizer] = _Rhythm()
            optimizer.register_step_post_hook(lambda *_: _note_update(optimizer, rhythm))

    def begin_step(self) -> None:
        for rhythm in self._rhythms.values():
            rhythm.idle += 1
        if self._waited is not None:
            self._waited += 1

    def is_under_way(self) -> bool:
        """Whether a save should wait. It waits for one update of each optimizer at most.

        Where two take turns, each one's backward pass may leave gradients for the other, and no moment is free of them.
        """
        self._waited = waited = self._waited or 0
        none_has_updated = all(rhythm.idle for rhythm in self._rhythms.values())
        # FSDP keeps the gradients that it has not yet exchanged out of sight.
        return any(
            _has_unused_gradient(parameter) or (none_has_updated and isinstance(parameter, DTensor))
            for optimizer, rhythm in self._rhythms.items()
            if rhythm.idle >= max(waited, 1) and not rhythm.is_retired
            for parameter in parameters_of(optimizer)
        )

    def saved(self) -> None:
        self._waited = None


def gradients_of(optimizer: Optimizer) -> dict[str, Any]:
    """For a checkpoint: those that are unused, by the index of their parameter, and whether there are any at all."""
    having = {index: p for index, p in enumerate(parameters_of(optimizer)) if p.grad is not None}
    return {"unused": {index: p.grad for index, p in having.items() if _has_unused_gradient(p)}, "exist": bool(having)}


def restore_gradients(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """What a warm-up has left goes. Tensors stay if the code keeps them, as a captured graph or a flat buffer does."""
    for index, parameter in enumerate(parameters_of(optimizer)):
        gradient = saved["unused"].get(index)
        if parameter.grad is None or not saved["exist"]:
            parameter.grad = gradient if gradient is None else gradient.to(parameter.device)
        elif gradient is None:
            parameter.grad.zero_()
        else:
            parameter.grad.copy_(gradient)


def _has_unused_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None or getattr(gradient, _USED_AT, None) == private.version_of(gradient):
        return False
    return isinstance(gradient, DTensor) or gradient.is_sparse or bool(gradient.any())


def _note_update(optimizer: Optimizer, rhythm: _Rhythm) -> None:
    rhythm.window, rhythm.idle = max(rhythm.window, rhythm.idle), 0
    for parameter in parameters_of(optimizer):
        if (gradient := parameter.grad) is not None:
            setattr(gradient, _USED_AT, private.version_of(gradient))
