"""Which rank writes which tensor."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hydra_launch.checkpoint.encoding import Node
from hydra_launch.checkpoint.tracked import StateEncoder
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import private
from hydra_launch.pytorch.peers import Peers

_WORTH_COMPARING = 2**20  # bytes


@dataclass
class Share:
    """One rank's part of a checkpoint."""

    trees: dict[str, Node]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    owners: dict[str, int] = field(default_factory=dict)  # of the tensors that are equal on all ranks
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)  # each DTensor's whole shape, and our offset
    on_gpu: list[str] = field(default_factory=list)


def share_of(state: Mapping[str, Any], replicated: set[int], peers: Peers) -> Share:
    """`replicated` holds the ids of parameters known to be equal on all ranks. Other large state is compared."""
    encoder, trees, candidates, signatures = StateEncoder(), {}, {}, {}
    for name, value in state.items():
        known = len(encoder.tensors)
        trees[name] = encoder.encode(value, name)
        if peers.world_size > 1:
            tensors = {
                key: tensor
                for key, tensor in list(encoder.tensors.items())[known:]
                if tensor.is_floating_point() and id(tensor) not in encoder.buffers and not isinstance(tensor, DTensor)
            }
            candidates[name], signatures[name] = tensors, _signature(value, tensors, replicated)

    share, everyones = Share(trees), peers.gather(signatures)
    common = [
        name for name, ours in signatures.items() if ours and all(theirs.get(name) == ours for theirs in everyones)
    ]
    share.owners = _deal(
        {key: tensor.nbytes for name in common for key, tensor in candidates[name].items()}, peers.world_size
    )
    for key, tensor in encoder.tensors.items():
        if tensor.is_cuda:
            share.on_gpu.append(key)
        if isinstance(tensor, DTensor):
            _add_shard(share, key, tensor)
        elif share.owners.get(key, peers.rank) == peers.rank:
            share.tensors[key] = tensor
    return share


def _signature(value: Any, tensors: dict[str, torch.Tensor], replicated: set[int]) -> str | None:
    """Equal on all ranks if the tensors are. None where it is cheaper for each rank to write its own."""
    layout = repr([(key, *tensor.shape, tensor.dtype) for key, tensor in tensors.items()])
    # torch's own optimizers compute the same state from the same gradients.
    if isinstance(value, Optimizer) and type(value).__module__.startswith("torch.optim."):
        trusted = all(id(parameter) in replicated for parameter in value.state)
    else:
        trusted = all(id(tensor) in replicated for tensor in tensors.values())
    if not trusted:
        if sum(tensor.nbytes for tensor in tensors.values()) < _WORTH_COMPARING:
            return None
        sums = [part for tensor in tensors.values() for part in _sums(tensor)]
        for device in dict.fromkeys(part.device for part in sums):
            layout += repr(torch.stack([part for part in sums if part.device == device]).tolist())
    return xxhash.xxh3_64_hexdigest(layout.encode())


def _sums(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Exact sums of the bits, on the tensor's own device. The second tells a permutation from the original."""
    flat = tensor.detach().reshape(-1)
    bits = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    return bits.sum(dtype=bits.dtype).long(), bits[::13].sum(dtype=bits.dtype).long()


def _deal(sizes: dict[str, int], world_size: int) -> dict[str, int]:
    """The largest first, each to the rank that has least."""
    loads, owners = [(0, rank) for rank in range(world_size)], {}
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        load, owners[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], owners[key]))
    return owners


def _add_shard(share: Share, key: str, tensor: DTensor) -> None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise UsageError(f"{key} is a partial DTensor, which a checkpoint cannot hold. Redistribute it first.")
    place = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    first_copy = not any(index for placement, index in place if placement.is_replicate())
    share.shards[key] = {"shape": list(tensor.shape), "offset": private.shard_offset(tensor) if first_copy else None}
    if first_copy:
        share.tensors[key] = tensor.to_local().detach()
