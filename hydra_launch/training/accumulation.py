"""Notices when the user's loop is in the middle of accumulating gradients, where no save may fall."""

from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

_FIRST_WINDOW = 1024  # steps that an optimizer may take over its first update


@dataclass
class _Rhythm:
    idle: int = 0  # steps since its last update
    window: int = 0  # the most that it has been seen to wait


class Accumulation:
    def __init__(self) -> None:
        self._rhythms: dict[Optimizer, _Rhythm] = {}

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self._rhythms:
            rhythm = self._rhythms[optimizer] = _Rhythm()
            optimizer.register_step_post_hook(lambda *_: _note_update(rhythm))

    def begin_step(self) -> None:
        for rhythm in self._rhythms.values():
            rhythm.idle += 1

    def is_under_way(self) -> bool:
        updated = {
            id(p) for optimizer, rhythm in self._rhythms.items() if not rhythm.idle for p in _parameters(optimizer)
        }
        # FSDP keeps the gradients that it has not yet exchanged out of sight.
        return any(
            (parameter.grad is not None and id(parameter) not in updated)
            or (isinstance(parameter, DTensor) and not updated)
            for optimizer, rhythm in self._rhythms.items()
            # One that has fallen silent for long has been retired, and its gradients will never be used.
            if 0 < rhythm.idle <= (max(64, 8 * rhythm.window) if rhythm.window else _FIRST_WINDOW)
            for parameter in _parameters(optimizer)
        )


def _note_update(rhythm: _Rhythm) -> None:
    rhythm.window, rhythm.idle = max(rhythm.window, rhythm.idle), 0


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
