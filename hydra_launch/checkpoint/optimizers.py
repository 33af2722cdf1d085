"""Puts an optimizer's state back as it was: into the tensors that exist, with their types, strides and devices."""

from typing import Any

import torch
from torch.optim import Optimizer

from hydra_launch.checkpoint.encoding import Node, Read, decode


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def restore(optimizer: Optimizer, node: Node, read: Read) -> None:
    """A captured CUDA graph goes on updating the tensors that it saw, so none is replaced that can be filled."""
    parameters = parameters_of(optimizer)
    existing = [value for state in (*optimizer.state.values(), *optimizer.param_groups) for value in state.values()]
    unfilled = {id(value) for value in existing if isinstance(value, torch.Tensor)}

    def fill(name: str, like: Any) -> torch.Tensor:
        if id(like) in unfilled:
            lent = read(name, like, False)
            if (lent.shape, lent.dtype) == (like.shape, like.dtype):
                unfilled.remove(id(like))
                like.detach().copy_(lent)
                return like
        return read(name, like, True)

    # State that does not exist yet is sharded as its parameter is.
    states = {index: optimizer.state.get(parameter) or parameter for index, parameter in enumerate(parameters)}
    saved = decode(node, fill, {"state": states, "param_groups": optimizer.param_groups})
    optimizer.load_state_dict(saved)
    if type(optimizer).state_dict is Optimizer.state_dict:  # or what was saved is not what it works with
        _undo_conversions(optimizer, saved, kept={id(value) for value in existing})
    _follow_strides(optimizer)


def _undo_conversions(optimizer: Optimizer, saved: dict[str, Any], kept: set[int]) -> None:
    """`load_state_dict` copies the groups' tensors, and casts all state to its parameter's type."""
    pairs = list(zip(optimizer.param_groups, saved["param_groups"], strict=True))
    for index, parameter in enumerate(parameters_of(optimizer)):
        if index in saved["state"]:
            pairs.append((optimizer.state[parameter], saved["state"][index]))
    for live, theirs in pairs:
        for key, tensor in theirs.items():
            if isinstance(tensor, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                live[key] = tensor if id(tensor) in kept else tensor.to(live[key].device)


def _follow_strides(optimizer: Optimizer) -> None:
    """A fused kernel walks a parameter and its state in step, also where the checkpoint had other strides or none."""
    for parameter in (p for group in optimizer.param_groups if group.get("fused") for p in group["params"]):
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            is_alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_alike and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
