"""A short hash of any batch, by which a resume knows that it has found its place."""

import itertools
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from hydra_launch.checkpoint.digests import bytes_of

# So that a batch of any size takes about a millisecond.
_MOST_PARTS = 1000
_MOST_ELEMENTS = 2**14  # of each tensor
_DEEPEST = 8


def fingerprint(batch: Any) -> str:
    found = xxhash.xxh3_64()
    for part in itertools.islice(_parts(batch, _DEEPEST), _MOST_PARTS):
        found.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return found.hexdigest()


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """What cannot be seen into counts by its type alone, since its address differs from one attempt to the next."""
    yield type(value).__name__
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta):
            yield f"{value.shape}{value.dtype}"
            yield bytes_of(_sample_of(value.reshape(-1))).cpu().numpy().data
    elif isinstance(value, int | float | complex | PurePath | Enum | np.generic):
        yield repr(value)
    elif isinstance(value, str | bytes):
        yield _sample_of(value)
    elif hasattr(type(value), "__array_interface__"):  # an array or an image
        sample = _sample_of(np.asarray(value).reshape(-1))
        yield from _parts(sample.tolist(), depth - 1) if sample.dtype.hasobject else [sample.tobytes()]
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, itertools.islice(value, _MOST_PARTS)))
    elif depth > 0:
        for item in _items_of(value):
            yield from _parts(item, depth - 1)


def _items_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value[:: len(value) // 32 + 1]
    fields = value if isinstance(value, Mapping) else {} if callable(value) else getattr(value, "__dict__", {})
    return [fields[key] for key in sorted(fields, key=str)]


def _sample_of(flat: Any) -> Any:
    return flat[:: len(flat) // _MOST_ELEMENTS | 1]
