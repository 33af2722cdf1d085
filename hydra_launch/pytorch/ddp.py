"""What exact resume needs to know about DistributedDataParallel and torch.compile."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hydra_launch.pytorch import private


def bare(module: nn.Module) -> nn.Module:
    """The model inside its wrappers, whose keys do not depend on how it is trained."""
    while isinstance(module, DistributedDataParallel | nn.DataParallel) or private.is_compiled(module):
        module = next(module.children())
    return module


def _wrappers(module: nn.Module) -> Iterator[DistributedDataParallel]:
    return (part for part in module.modules() if isinstance(part, DistributedDataParallel))


def replicated_parameters(module: nn.Module) -> set[int]:
    """The ids of the parameters that DDP keeps equal on all ranks. A communication hook may let them drift."""
    plain = (ddp for ddp in _wrappers(module) if not private.is_customised(ddp))
    everywhere = (ddp for ddp in plain if ddp.process_group.size() == torch.distributed.get_world_size())
    return {id(parameter) for ddp in everywhere for parameter in ddp.parameters()}


def settle_buckets(module: nn.Module) -> None:
    """DDP regroups its gradients after its first step, so a resumed step would sum them in another order.

    Regrouping before any step makes all attempts alike. With two ranks the order cannot matter. DDP does not regroup
    with `find_unused_parameters`, and with `static_graph` this would silently end its synchronisation.
    """
    for ddp in _wrappers(module):
        sparse = any(getattr(part, "sparse", False) is True for part in ddp.modules())
        unusual = ddp.find_unused_parameters or ddp.static_graph or private.is_customised(ddp)
        if ddp.process_group.size() > 2 and not (sparse or unusual):
            private.rebuild_buckets(ddp)
