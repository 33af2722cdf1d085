"""`ZeroRedundancyOptimizer` has no `state_dict` until it is gathered. Each rank saves its own part instead."""

import sys
from typing import Any

from torch.optim import Optimizer


def _is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def local_part(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state, with the settings that a scheduler has given the whole."""
    if not _is_zero(optimizer):
        return optimizer
    _copy_settings(optimizer, optimizer.optim)
    return optimizer.optim


def adopt_settings(optimizer: Any) -> None:
    """Call it once the local part is restored."""
    if _is_zero(optimizer):
        _copy_settings(optimizer.optim, optimizer)


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
        ours.update({key: value for key, value in theirs.items() if key not in ("params", "param_names")})
