"""The objects given to `run.track`: taking their state, and putting it back into the same objects."""

import collections
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from hydra_launch.checkpoint import optimizers
from hydra_launch.checkpoint.digests import digest
from hydra_launch.checkpoint.encoding import Encoder, Node, Read, decode
from hydra_launch.errors import UsageError
from hydra_launch.libraries import accelerate, peft, private_torchmetrics, zero
from hydra_launch.pytorch import ddp, devices, rng
from hydra_launch.pytorch.private import COMPILED_PREFIX


def is_stateful(value: Any) -> bool:
    return isinstance(value, rng.GENERATORS) or (
        hasattr(type(value), "state_dict") and hasattr(value, "load_state_dict")
    )


def stateful_parts(value: Any) -> Iterator[Any]:
    """The value itself, or the models, optimizers and the like in a tracked dict or list."""
    if is_stateful(value):
        yield accelerate.unwrapped(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from stateful_parts(item)


def check(name: str, value: Any) -> None:
    if not (is_stateful(value) or isinstance(value, dict | list | torch.Tensor | np.ndarray | set | collections.deque)):
        raise UsageError(
            f"run.track({name}=...) cannot restore a {type(value).__name__} in place.\n"
            f"Track a dict that holds it, and read it from there: state = {{'{name}': ...}}; run.track(state=state)"
        )
    encoder = StateEncoder()
    encoder.encode(value, name)
    for path in encoder.empty if os.environ.get("RANK", "0") == "0" else ():
        print(f"warning: {path} has an empty state_dict, so tracking it saves nothing.", file=sys.stderr)


def weights_of(module: nn.Module) -> dict[str, Any]:
    """A module's state under the keys that it has when bare. Parameters stay parameters."""
    module = ddp.bare(module)
    state = (
        module.state_dict(keep_vars=True) if type(module).state_dict is nn.Module.state_dict else module.state_dict()
    )
    return {key.replace(COMPILED_PREFIX, ""): value for key, value in state.items()}


def load_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    module = ddp.bare(module)
    state = module.state_dict()  # for the versions of its layers, which it carries as an attribute
    keys = {key.replace(COMPILED_PREFIX, ""): key for key in state}
    state.clear()
    state.update({keys.get(key, key): value for key, value in weights.items()})
    module.load_state_dict(state)


class StateEncoder(Encoder):
    """Also encodes objects that have a state of their own, and notes what it has met."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, dict[str, torch.Tensor]] = {}  # the tensors first met under each tracked name
        self.optimizers: dict[str, list[Optimizer]] = collections.defaultdict(list)  # likewise
        self.buffers: set[int] = set()  # ids; these may differ between ranks in any model
        self.empty: list[str] = []  # the paths of objects whose state is
        self._weights: set[int] = set()  # ids, of all the models' tensors
        self._trained: set[int] = set()
        self._name = ""
        self._inside: str | None = None

    def encode_each(self, state: Mapping[str, Any]) -> dict[str, Node]:
        trees = {}
        for self._name, value in state.items():
            known = len(self.tensors)
            trees[self._name] = self.encode(value, self._name)
            self.by_name[self._name] = dict(itertools.islice(self.tensors.items(), known, None))
        return trees

    def resting(self) -> dict[str, torch.Tensor]:
        """The models' tensors that no optimizer trains, and that may therefore never change."""

        def is_trained(tensor: torch.Tensor) -> bool:
            return tensor.requires_grad and (id(tensor) in self._trained or not self._trained)

        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if not is_trained(tensor) and id(tensor) in self._weights
        }

    def _rare(self, value: Any, path: str) -> Node:
        if not is_stateful(value) or self._inside:
            return super()._rare(value, path)
        self._inside, value = path, accelerate.unwrapped(value)
        try:
            return self._module(value, path) if isinstance(value, nn.Module) else self._object(value, path)
        finally:
            self._inside = None

    def _module(self, module: nn.Module, path: str) -> Node:
        weights = weights_of(module)
        self._weights.update(map(id, weights.values()))
        self.buffers.update(id(tensor) for tensor in weights.values() if not isinstance(tensor, nn.Parameter))
        node = {"module": self.encode(weights, path)}
        if totals := private_torchmetrics.totals_in(module):
            node["metrics"] = self.encode(totals, f"{path}/@metrics")
        elif not weights:
            self.empty.append(path)
        if adapter := peft.adapter_in(module, weights):
            node["adapter"] = adapter
        return node

    def _object(self, value: Any, path: str) -> Node:
        if isinstance(value, rng.GENERATORS):
            return {"object": self.encode(rng.state_of(value), path)}
        if isinstance(value, Optimizer):
            self._trained.update(map(id, optimizers.parameters_of(value)))
            value = zero.local_part(value)
            self.optimizers[self._name].append(value)
        state = value.state_dict()
        is_switched_off = isinstance(value, torch.amp.GradScaler)  # or it would have a state
        if isinstance(state, Mapping) and not state and not is_switched_off:
            self.empty.append(path)
        return {"object": self.encode(state, path)}


class Restorer:
    def __init__(self, read: Read, spared: Collection[int] = ()) -> None:
        """`spared` holds the ids of objects that are to stay as they are."""
        self._read, self._spared = read, spared
        self._filled: dict[int, str] = {}  # by address, the name of what was put there
        self._refilled: dict[int, Any] = {}

    def restore(self, name: str, live: Any, node: Node) -> None:
        try:
            if self._put(live, node) is not live:
                raise ValueError(f"it was not a {type(live).__name__} of this shape")
        except (RuntimeError, ValueError, KeyError) as error:
            if devices.is_device_error(error):  # which may pass, and says nothing of the checkpoint
                raise
            raise UsageError(f"the checkpoint's '{name}' does not fit: {' '.join(str(error).split())}") from error

    def value(self, node: Node, like: Any = None) -> Any:
        return decode(node, lambda name, template: self._read(name, template, True), like)

    def _put(self, live: Any, node: Node) -> Any:
        """Fills `live` where that is possible, so that other references to it stay true. Returns what to keep."""
        tag, content = next(iter(node.items())) if isinstance(node, dict) else (None, node)
        if tag in ("module", "object"):
            if not is_stateful(live):
                raise ValueError("it held an object with a state_dict, where there is none now")
            if id(live) not in self._spared:
                self._load(accelerate.unwrapped(live), node)
        elif tag == "tensor" and isinstance(live, torch.Tensor):
            saved = self.value(node, live)
            # At the start, one tensor may stand in two places that have since parted, as in best = model.state_dict().
            if (saved.shape, saved.dtype) != (live.shape, live.dtype) or not self._claim(live, content):
                return saved
            live.detach().copy_(saved)
        elif (
            tag in ("dict", "OrderedDict", "Counter", "defaultdict")
            and isinstance(live, dict)
            and type(live).__name__ == tag
        ):
            keys = (self.value(key) for key, _ in content)
            items = {key: self._put(live.get(key), child) for key, (_, child) in zip(keys, content, strict=True)}
            live.clear()
            (collections.OrderedDict.update if tag == "OrderedDict" else dict.update)(live, items)
        elif isinstance(node, list) and type(live) is list:
            live[:] = [self._put(live[index] if index < len(live) else None, child) for index, child in enumerate(node)]
        elif tag == "tuple" and type(live) is tuple and len(live) == len(content):
            return tuple(map(self._put, live, content))
        else:
            saved = self.value(node, live)
            return live if type(saved) is type(live) and self._refill(live, saved) else saved
        return live

    def _refill(self, live: Any, saved: Any) -> bool:
        """The other kinds of value that change in place."""
        if id(live) in self._refilled:  # it stood in two places, which may have parted
            return False
        self._refilled[id(live)] = live
        if (
            isinstance(live, np.ndarray)
            and live.flags.writeable
            and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        ):
            live[...] = saved
        elif isinstance(live, set):
            live.clear()
            live.update(saved)
        elif isinstance(live, collections.deque) and live.maxlen == saved.maxlen:
            live.clear()
            live.extend(saved)
        elif dataclasses.is_dataclass(live) and not live.__dataclass_params__.frozen:  # type: ignore[union-attr]
            for field in dataclasses.fields(live):
                setattr(live, field.name, getattr(saved, field.name))
        else:
            return False
        return True

    def _load(self, live: Any, node: Node) -> None:
        content = next(iter(node.values()))
        if isinstance(live, rng.GENERATORS):
            rng.restore(live, self.value(content))
        elif isinstance(live, nn.Module):
            load_weights(live, decode(content, self._lend, weights_of(live)))
            if "metrics" in node:
                private_torchmetrics.load_totals(live, self.value(node["metrics"]))
        elif isinstance(live, Optimizer):
            optimizers.restore(zero.local_part(live), content, self._read)
            zero.adopt_settings(live)
        else:
            state = live.state_dict()
            saved = self.value(content, state)
            # A loader may keep a position for its next pass, so to give it the same one twice would spoil that pass.
            if not (isinstance(live, Iterable) and state_digest(state) == state_digest(saved)):
                live.load_state_dict(saved)

    def _lend(self, name: str, like: Any) -> torch.Tensor:
        """`load_state_dict` copies parameters and buffers itself, but may keep a module's extra state."""
        if isinstance(like, torch.Tensor):
            self._claim(like, name)
        return self._read(name, like, "_extra_state" in name)

    def _claim(self, tensor: torch.Tensor, name: str) -> bool:
        return self._filled.setdefault(tensor.data_ptr() or id(tensor), name) == name


def state_digest(value: Any) -> str:
    """Of all that a checkpoint would hold of it."""
    encoder = StateEncoder()
    tree = encoder.encode(value, "")
    return xxhash.xxh3_64_hexdigest(json.dumps([tree, *map(digest, encoder.tensors.values())]).encode())
