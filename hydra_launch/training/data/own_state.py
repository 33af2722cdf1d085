"""The parts of a data source that can say where they are: a loader, or else its data set and its samplers."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from hydra_launch.checkpoint.tracked import StateEncoder, is_stateful
from hydra_launch.libraries import accelerate, datasets
from hydra_launch.training.data.loader import Sharing

_INNER = ("dataset", "sampler", "batch_sampler", "iterable", "base_dataloader")  # `iterable` is tqdm's
_DEEPEST = 4


def parts_of(source: Any) -> list[Any]:
    """The source and what it wraps, each once."""
    return list({id(part): part for part in _walk(source, _DEEPEST, through_stateful=True)}.values())


def is_stream(source: Any) -> bool:
    return any(isinstance(part, IterableDataset) for part in parts_of(source))


def _walk(part: Any, depth: int, through_stateful: bool) -> Iterator[Any]:
    yield part
    # Within another source, what `run.loader` returns has a pass of its own, which sees to its parts.
    is_ours = depth < _DEEPEST and isinstance(getattr(part, "__dict__", {}).get("sharing"), Sharing)
    if depth and not is_ours and (through_stateful or not _keeps_state(part)):
        attributes = getattr(part, "__dict__", {})
        for inner in (attributes[name] for name in _INNER if attributes.get(name) is not None):
            yield from _walk(inner, depth - 1, through_stateful)


def _keeps_state(part: Any) -> bool:
    if accelerate.is_loader(part):
        return part.use_stateful_dataloader
    return hasattr(part, "state_dict") and is_stateful(part) and not isinstance(part, nn.Module)


class OwnState:
    """A state is a list with an entry for each such part. It is None for one whose state no checkpoint can hold."""

    def __init__(self, source: Any) -> None:
        self._source = source
        outermost = {id(part): part for part in _walk(source, _DEEPEST, through_stateful=False)}.values()
        self.parts = [part for part in outermost if _keeps_state(part)]
        self.parts += [accelerate.PassCount(part) for part in outermost if accelerate.is_loader(part)]

    def take(self) -> list[Any]:
        return list(map(_state_of, self.parts))

    def take_around(self, open_pass: Callable[[], None]) -> list[Any]:
        """The state at a pass's start. A loader has one only once open, by when its sampler may have run ahead."""
        before = [
            None if isinstance(part, DataLoader) or datasets.is_stream(part) else _state_of(part) for part in self.parts
        ]
        open_pass()
        return [
            _state_of(part) if isinstance(part, DataLoader) else was
            for part, was in zip(self.parts, before, strict=True)
        ]

    def load(self, states: list[Any]) -> None:
        for part, state in zip(self.parts, states, strict=False):
            if state is not None:
                part.load_state_dict(copy.deepcopy(state))

    def rewind(self, start: list[Any]) -> None:
        self.forget_what_was_loaded()
        self.load(start)

    def forget_what_was_loaded(self) -> None:
        for part in parts_of(self._source):
            datasets.forget_position(part)


def _state_of(part: Any) -> Any:
    try:
        state = part.state_dict()
        StateEncoder().encode(state, "")
        return copy.deepcopy(state)
    except Exception:  # the user never asked for it, and a replay needs none
        return None
