"""Every use of torch's private parts. Each has a test in test_private_torch.py, which fails if an upgrade breaks it."""

import traceback
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

COMPILED_PREFIX = "_orig_mod."  # which torch.compile puts into the keys of a state_dict


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_customised(ddp: DistributedDataParallel) -> bool:
    """Whether it has a communication hook, or parameters that it leaves alone."""
    return bool(ddp._comm_hooks or ddp.parameters_to_ignore)


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Does now what DDP would do after its first step, unless it has."""
    if ddp._has_rebuilt_buckets:
        return
    with torch.enable_grad():
        ddp.reducer.prepare_for_backward([])
        torch.stack([p.sum().real.float() for p in ddp.parameters() if p.requires_grad]).sum().backward()
    ddp.reducer._rebuild_buckets()
    ddp.zero_grad()


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def lone_gloo_group(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> Any:
    """One that torch does not know of, and so does not destroy with the others."""
    return dist.ProcessGroupGloo(store, rank, world_size, timeout)


def has_started_workers(loader: DataLoader[Any]) -> bool:
    """For one with `persistent_workers`."""
    return loader._iterator is not None


def awaits_loader_worker(frame: FrameType | None) -> bool:
    return any(caller.f_code.co_name == "_try_get_data" for caller, _ in traceback.walk_stack(frame))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one call, and without waiting for a GPU."""
    torch._foreach_copy_(targets, sources, non_blocking=True)


def indices_and_values(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As they are. The public way coalesces them first, which changes the order of later sums."""
    return sparse._indices(), sparse._values()


def shard_offset(tensor: DTensor) -> list[int]:
    """Where this rank's shard begins in the whole tensor."""
    return list(tensor.__create_chunk_list__()[0].offsets)
