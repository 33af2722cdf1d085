"""Every use of torch's private parts. Each has a test in test_private_torch.py, which fails if an upgrade breaks it."""

import contextlib
import os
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
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_customised(ddp: DistributedDataParallel) -> bool:
    """Whether it has a communication hook, or parameters that it leaves alone."""
    return bool(ddp._comm_hooks or ddp.parameters_to_ignore)


def learned_order(ddp: DistributedDataParallel) -> list[nn.Parameter] | None:
    """The order in which DDP has found its gradients to be ready. None before its first exchange."""
    if not _regroup(ddp):
        return None
    return [parameter for bucket in ddp.reducer._get_zeros_like_grad_buckets() for parameter in bucket.parameters()]


def teach_order(ddp: DistributedDataParallel, order: list[nn.Parameter]) -> None:
    """Has DDP learn an order from gradients of zero, unless it has learnt one. The user's hooks hear nothing of it."""
    if _regroup(ddp):
        return
    tables = [table for p in order for table in (p._backward_hooks, p._post_accumulate_grad_hooks) if table]
    hooks = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    ddp.reducer.prepare_for_backward([])
    for parameter in order:
        torch.autograd.backward(parameter, torch.zeros_like(parameter))
    for table, before in zip(tables, hooks, strict=True):
        table.update(before)
    _regroup(ddp)
    ddp.zero_grad()


def _regroup(ddp: DistributedDataParallel) -> bool:
    """Does now what DDP's next forward pass would. Returns whether it has regrouped its gradients, now or before."""
    with contextlib.suppress(RuntimeError):  # a backward pass is still owed
        ddp._has_rebuilt_buckets = ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets()
    return ddp._has_rebuilt_buckets


def version_of(tensor: torch.Tensor) -> int:
    """Rises with each change in place."""
    return tensor._version


def set_default_timeout(timeout: timedelta) -> None:
    """For the process groups that are made from now on, a device mesh's among them."""
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def lone_gloo_group(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> Any:
    """One that torch does not know of, and so does not destroy with the others. It connects only ranks that talk."""
    before = os.environ.get(_LAZY_GLOO)
    os.environ[_LAZY_GLOO] = "1"
    try:
        return dist.ProcessGroupGloo(store, rank, world_size, timeout)
    finally:
        if before is None:
            os.environ.pop(_LAZY_GLOO, None)
        else:
            os.environ[_LAZY_GLOO] = before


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
