"""The variables of the user's code, as a save or a drill finds them."""

import gc
import inspect
import itertools
import operator
import sys
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch import nn

from hydra_launch.training.data.side_passes import SidePass

_SEQUENCE_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(())), type(iter(range(0)))


def users_variables() -> Iterator[tuple[str, Any]]:
    """Of each frame above ours, with their attributes, where a data set or a trainer keeps its own."""
    frame: FrameType | None = sys._getframe()
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(("hydra_launch.rank", "runpy")):
        if not module.startswith("hydra_launch."):
            for name, value in (frame.f_globals | _locals_of(frame)).items():
                yield from _with_attributes(name, value)
        frame = frame.f_back


def _locals_of(frame: FrameType) -> dict[str, Any]:
    shown = frame.f_locals
    found = dict(shown)
    # Before Python 3.13 this is a copy that the frame keeps, with whatever tensors it held at this step.
    is_copy = type(shown) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None
    if is_copy and sys.getrefcount(shown) <= 3:  # the frame's, ours and the call's: the code has not kept `locals()`
        shown.clear()
    return found


def _with_attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)  # `isinstance` would wake lazy objects
    if not issubclass(kind, type | type(sys)) and not str(kind.__module__).startswith("hydra_launch."):
        yield name, value
        if not issubclass(kind, nn.Module | torch.Tensor) and not hasattr(kind, "state_dict") and kind.__dictoffset__:
            yield from ((f"{name}.{key}", item) for key, item in list(getattr(value, "__dict__", {}).items()))


def stray_iterators(source: Any) -> list[str]:
    """The names of iterators that stand halfway, and that a resume would begin afresh. `source` is the loop's.

    It also tells each pass that `itertools.cycle` draws on that it does.
    """
    halfway = {name: value for name, value in users_variables() if _is_halfway(value)}
    for cycle in (value for value in (*halfway.values(), *_within(source)) if type(value) is itertools.cycle):
        for kept in (found for found in _within(cycle) if type(found) is SidePass):
            kept.is_cycled = True
    feeding = {id(found) for found in _within(source)} if halfway else set()
    return [
        name
        for name, value in halfway.items()
        if id(value) not in feeding
        and (type(value) is itertools.cycle or not any(type(found) is SidePass for found in _within(value)))
    ]


def _is_halfway(value: Any) -> bool:
    kind = type(value)
    if kind is GeneratorType:
        is_suspended = inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED
        return is_suspended and not value.gi_frame.f_globals["__name__"].startswith(("hydra_launch.", "torch.nn."))
    if kind in _SEQUENCE_ITERATORS:
        return operator.length_hint(value) > 0
    is_of_a_loader = "dataloader" in str(kind.__module__) and hasattr(kind, "__next__")
    return kind is itertools.cycle or is_of_a_loader


def _within(value: Any, depth: int = 4) -> Iterator[Any]:
    """The value, and the iterators that it draws on."""
    yield value
    if depth and type(value) is not SidePass:
        for held in gc.get_referents(value):
            is_short = type(held) in (tuple, dict) and len(held) < 64
            if is_short or type(held) is FrameType or hasattr(type(held), "__next__"):
                yield from _within(held, depth - 1)
