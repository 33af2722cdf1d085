"""Any nested state as a typed JSON tree, with its tensors set aside by name. Nothing is pickled."""

import base64
import collections
import dataclasses
import enum
import functools
import math
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn
from torch.distributed.tensor import DTensor

from hydra_launch.checkpoint.staging import DTYPES
from hydra_launch.config.freeze import without_secrets
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import private

Node = Any

# Fetches a tensor by name, sharded like the second argument. With False it may lend the file's own memory.
Read = Callable[[str, Any, bool], torch.Tensor]

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": pathlib.Path,
    "device": torch.device,
    "dtype": lambda name: getattr(torch, name),
}
_NAMES: dict[type, str] = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str) -> Node:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return self._items(value, path)
        if kind in _NAMES:
            return {_NAMES[kind]: self._pairs(value, path) if isinstance(value, dict) else self._items(value, path)}
        return self._rare(value, path)

    def _rare(self, value: Any, path: str) -> Node:
        kind = type(value)
        if kind in (float, complex):
            return {kind.__name__: repr(value)}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is collections.deque:
            return {"deque": self._items(value, path), "maxlen": value.maxlen}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": self._pairs(value, path), "factory": value.default_factory.__name__}
        if isinstance(value, pathlib.Path | torch.device | torch.dtype):
            tag = "path" if isinstance(value, pathlib.Path) else kind.__name__
            return {tag: str(value).removeprefix("torch." if tag == "dtype" else "")}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUMm":
            data = torch.from_numpy(np.array(value).reshape(-1).view(np.uint8)) if value.nbytes else torch.empty(0)
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": self._tensor(data, path), "type": value.dtype.str, "shape": shape}
        if isinstance(value, DictConfig | ListConfig):
            return {"omegaconf": self.encode(without_secrets(value), path)}
        if _find_class(name := f"{kind.__module__}:{kind.__qualname__}") is kind:
            if isinstance(value, enum.Enum):
                return {"class": name, "fields": self.encode(value.value, path)}
            return {"class": name, "fields": self.encode(dict(_fields(value)), path)}
        raise UsageError(
            f"{path} is a {kind.__qualname__}, which a checkpoint cannot hold.\n"
            "Use tensors, numbers, text and containers of them, or give it state_dict and load_state_dict."
        )

    def _items(self, items: Any, path: str) -> list[Node]:
        return [self.encode(item, f"{path}/{index}") for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[Node]:
        return [
            [key if type(key) is str else self.encode(key, path), self.encode(value, f"{path}/{key}")]
            for key, value in mapping.items()
        ]

    def _tensor(self, tensor: torch.Tensor, path: str) -> Node:
        if tensor.layout is torch.sparse_coo:
            parts = [*private.indices_and_values(tensor), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self._items(parts, path)}
        if tensor.dtype is torch.complex128:  # which safetensors lacks
            return {"complex128": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise UsageError(f"{path} is a kind of tensor that a checkpoint cannot hold. Is it initialised, and dense?")
        if tensor.dtype not in DTYPES:
            raise UsageError(f"{path} is a tensor of {tensor.dtype}, which a checkpoint cannot hold.")
        identity = _identity(tensor)  # tied weights are stored once
        if (name := self._names.get(identity)) is None:
            name = path if path.isprintable() else ascii(path)
            while name in self.tensors:
                name += "'"
            self._names[identity], self.tensors[name] = name, tensor
        if tensor.is_contiguous() or isinstance(tensor, DTensor):
            return {"tensor": name}
        return {"tensor": name, "order": sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)}

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(_identity(tensor))


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _laid_out(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A file holds every tensor row by row, and kernels such as a fused optimizer's count on the strides it had."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def decode(node: Node, read: Callable[[str, Any], torch.Tensor], like: Any = None) -> Any:
    """`read` fetches a tensor by name. It is also given what stands at the same place in `like`."""

    def part(child: Node, key: Any = None) -> Any:
        if isinstance(like, Mapping):
            return decode(child, read, like.get(key))
        if isinstance(like, list | tuple):
            return decode(child, read, like[key] if isinstance(key, int) and 0 <= key < len(like) else None)
        return decode(child, read, like)

    def pairs(children: list[Node]) -> dict[Any, Any]:
        keys = (decode(key, read) for key, _ in children)
        return {key: part(value, key) for key, (_, value) in zip(keys, children, strict=True)}

    if isinstance(node, list):
        return [part(child, index) for index, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    tag, content = next(iter(node.items()))
    if tag == "tensor":
        tensor = read(content, like)
        keeps_its_own = tensor is like or isinstance(tensor, DTensor)
        return _laid_out(tensor, node["order"]) if "order" in node and not keeps_its_own else tensor
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](pairs(content))
    if tag in _TEXTS:
        return _TEXTS[tag](content)
    if tag == "defaultdict":
        return collections.defaultdict(_FACTORIES[node["factory"]], pairs(content))
    if tag == "class":
        return _instance(content, decode(node["fields"], read))
    value = decode(content, read, like)
    match tag:
        case "range":
            return range(*value)
        case "deque":
            return collections.deque(value, node["maxlen"])
        case "numpy":
            array = np.ndarray(node["shape"] or (), node["type"], bytearray(value.numpy().tobytes()))
            return array[()] if node["shape"] is None else array
        case "omegaconf":
            return OmegaConf.create(value)
        case "sparse":
            return torch.sparse_coo_tensor(*value[:3], is_coalesced=value[3], check_invariants=False)
        case "complex128":
            return torch.view_as_complex(value)
    return _SEQUENCES[tag](value)


def _find_class(name: str) -> Any:
    """An enum, named tuple or dataclass that the program has already imported. Nothing is imported for a file."""
    module, _, qualname = name.partition(":")
    kind: Any = functools.reduce(
        lambda owner, part: getattr(owner, part, None), qualname.split("."), sys.modules.get(module)
    )
    plain = isinstance(kind, type) and (
        issubclass(kind, enum.Enum) or dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    )
    return kind if plain else None


def _fields(value: Any) -> list[tuple[str, Any]]:
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else value._fields
    return [(name, getattr(value, name)) for name in names]


def _instance(name: str, fields: Any) -> Any:
    if (kind := _find_class(name)) is None:
        raise UsageError(f"the checkpoint holds a {name}, and this program has no such class.")
    if issubclass(kind, enum.Enum):
        return kind(fields)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    instance = object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance
