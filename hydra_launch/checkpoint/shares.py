"""Which rank writes which tensor."""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import xxhash
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hydra_launch.checkpoint.encoding import Node
from hydra_launch.checkpoint.tracked import StateEncoder
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import devices, private
from hydra_launch.pytorch.peers import Peers

_WORTH_COMPARING = 2**20  # bytes

Digest = Callable[[torch.Tensor], str]


@dataclass
class Share:
    """One rank's part of a checkpoint."""

    trees: dict[str, Node]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    resting: set[str] = field(default_factory=set)  # the models' tensors that no optimizer trains
    frozen: dict[str, str] = field(default_factory=dict)  # the digests of those that are in the frozen file
    owners: dict[str, int] = field(default_factory=dict)  # of the tensors that are equal on all ranks
    apart: list[str] = field(default_factory=list)  # tracked names that mean other things on other ranks
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)  # each DTensor's whole shape, and our offset
    on_gpu: list[str] = field(default_factory=list)


def share_of(state: Mapping[str, Any], replicated: set[int], peers: Peers, digest: Digest) -> Share:
    """`replicated` holds the ids of parameters known to be equal on all ranks. Other large state is compared."""
    encoder = StateEncoder()
    trees = encoder.encode_each(state)
    share = Share(trees, resting=set(encoder.resting()))
    if peers.world_size > 1:
        _deal_out(share, encoder, replicated, peers, digest)
    for key, tensor in encoder.tensors.items():
        if devices.is_on_gpu(tensor.to_local() if isinstance(tensor, DTensor) else tensor):
            share.on_gpu.append(key)
        if isinstance(tensor, DTensor):
            _add_shard(share, key, tensor)
        elif share.owners.get(key, peers.rank) == peers.rank:
            share.tensors[key] = tensor
    return share


def _deal_out(share: Share, encoder: StateEncoder, replicated: set[int], peers: Peers, digest: Digest) -> None:
    """Finds what is equal on all ranks, and gives each such tensor to one of them."""
    candidates, signatures, meanings = {}, {}, {}
    for name, tensors in encoder.by_name.items():
        candidates[name] = {
            key: tensor
            for key, tensor in tensors.items()
            if (tensor.is_floating_point() or id(tensor) in replicated)
            and id(tensor) not in encoder.buffers
            and not isinstance(tensor, DTensor)
        }
        meanings[name] = _hash(_meaning(name, encoder))
        trusted = _is_trusted(encoder.optimizers[name], candidates[name], replicated)
        signatures[name] = _signature(candidates[name], None if trusted else digest)

    everyones = peers.gather([meanings, signatures])
    share.apart = [name for name in meanings if any(theirs.get(name) != meanings[name] for theirs, _ in everyones)]
    sizes = {
        key: tensor.nbytes
        for name, ours in signatures.items()
        if ours and name not in share.apart and all(theirs.get(name) == ours for _, theirs in everyones)
        for key, tensor in candidates[name].items()
    }
    # What rests is dealt by itself, so that it stays with one rank whatever else comes and goes.
    for rests in (True, False):
        share.owners |= _deal({key: size for key, size in sizes.items() if (key in share.resting) == rests}, peers)


def _meaning(name: str, encoder: StateEncoder) -> object:
    """Which parameters its optimizers train, and on which ranks its shards lie. Equal keys do not show that."""
    trained = [
        encoder.name_of(parameter)
        for optimizer in encoder.optimizers[name]
        for group in optimizer.param_groups
        for parameter in group["params"]
    ]
    return trained, [_mesh_of(tensor) for tensor in encoder.by_name[name].values() if isinstance(tensor, DTensor)]


def _is_trusted(optimizers: list[Optimizer], tensors: dict[str, torch.Tensor], replicated: set[int]) -> bool:
    """torch's own optimizers compute the same state from the same gradients."""
    known = {
        id(tensor)
        for optimizer in optimizers
        if type(optimizer).__module__.startswith("torch.optim.")
        for parameter, state in optimizer.state.items()
        if id(parameter) in replicated
        for tensor in state.values()
    }
    return all(id(tensor) in replicated or id(tensor) in known for tensor in tensors.values())


def _signature(tensors: dict[str, torch.Tensor], digest: Digest | None) -> str | None:
    """Equal on all ranks if the tensors are. None where it is cheaper for each rank to write its own."""
    if digest is None:
        return _hash([(key, *tensor.shape, tensor.dtype) for key, tensor in tensors.items()])
    if sum(tensor.nbytes for tensor in tensors.values()) < _WORTH_COMPARING:
        return None
    return _hash([(key, digest(tensor)) for key, tensor in tensors.items()])


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())


def _deal(sizes: dict[str, int], peers: Peers) -> dict[str, int]:
    """The largest first, each to the rank that has least."""
    loads, owners = [(0, rank) for rank in range(peers.world_size)], {}
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        load, owners[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], owners[key]))
    return owners


@cache
def _first_rank_of(mesh: DeviceMesh) -> int:
    return int(mesh.mesh.min())


def _mesh_of(tensor: DTensor) -> int:
    """Two pipeline stages have tensors of the same names, on meshes that share no rank."""
    return _first_rank_of(tensor.device_mesh)


def _add_shard(share: Share, key: str, tensor: DTensor) -> None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise UsageError(f"{key} is a partial DTensor, which a checkpoint cannot hold. Redistribute it first.")
    place = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    first_copy = not any(index for placement, index in place if placement.is_replicate())
    offset = private.shard_offset(tensor) if first_copy else None
    share.shards[key] = {"shape": list(tensor.shape), "offset": offset, "mesh": _mesh_of(tensor)}
    if first_copy:
        share.tensors[key] = tensor.to_local().detach()
