"""The global random number generators of Python, NumPy and torch, and private ones of each kind."""

import contextlib
import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

Captured = dict[str, Any]  # the state of the global generators, and of some private ones


def derive(*key: object) -> int:
    """A 32-bit seed that depends on every part of the key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest(), "little")


def seed(base: int, rank: int) -> None:
    # Not base + rank, or the points of a sweep over seeds would share streams.
    value = derive(base, rank) if rank else base
    seed_cpu(value % 2**32)
    torch.manual_seed(value)


def seed_cpu(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)


def get_state(device: torch.device) -> dict[str, Any]:
    state = {"python": state_of(random), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_state(state: dict[str, Any], device: torch.device) -> None:
    restore(random, state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def capture(device: torch.device, generators: Sequence[Any]) -> Captured:
    return {"global": get_state(device), "private": list(map(state_of, generators))}


def rewind(captured: Captured, device: torch.device, generators: Sequence[Any]) -> None:
    set_state(captured["global"], device)
    for generator, state in zip(generators, captured["private"], strict=False):
        restore(generator, state)


@contextlib.contextmanager
def cpu_state_kept() -> Iterator[None]:
    python, numpy, ours = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(ours)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator | np.random.RandomState):
        return generator.get_state()
    version, words, gauss = generator.getstate()
    return version, np.array(words, dtype=np.int64), gauss


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
