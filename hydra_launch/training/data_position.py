"""How each kind of iterable is put back where it was."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from hydra_launch.pytorch import private, rng
from hydra_launch.training.loader import Loader


class DataPosition:
    """Any iterable. It resumes by replaying, from the random state with which it first began."""

    def __init__(self, source: Iterable[Any], generators: Sequence[Any], device: torch.device) -> None:
        self.source, self._device = source, device
        owners = (source, getattr(source, "sampler", None))
        self._generators = [*generators, *filter(None, (getattr(owner, "generator", None) for owner in owners))]
        self._generators = [found for found in self._generators if isinstance(found, rng.GENERATORS)]
        self.length: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.length = len(source)  # type: ignore[arg-type]

    def open(self, offset: int, saved: dict[str, Any] | None) -> tuple[Iterator[Any], int]:
        """An iterator, and how many of its items must be passed over to reach `offset`."""
        self._start = saved if saved and "global" in saved else rng.capture(self._device, self._generators)
        if (
            isinstance(self.source, DataLoader)
            and self.source.persistent_workers
            and not private.has_started_workers(self.source)
        ):
            iter(self.source)  # the pass that starts the workers draws one more random number than the others
        rng.rewind(self._start, self._device, self._generators)
        return iter(self.source), offset

    def state(self, offset: int) -> dict[str, Any]:
        return self._start


class RangePosition(DataPosition):
    source: range

    def open(self, offset: int, saved: dict[str, Any] | None) -> tuple[Iterator[Any], int]:
        return iter(self.source[offset:]), 0

    def state(self, offset: int) -> dict[str, Any]:
        return {}


class StatefulPosition(DataPosition):
    """A loader with `state_dict`. Its state is one rank's, so on another number of ranks it replays."""

    source: Any

    def open(self, offset: int, saved: dict[str, Any] | None) -> tuple[Iterator[Any], int]:
        if saved and "loader" in saved:
            self.source.load_state_dict(saved["loader"])
            offset = 0
        return iter(self.source), offset

    def state(self, offset: int) -> dict[str, Any]:
        return {"loader": self.source.state_dict()}


class LoaderPosition(DataPosition):
    source: Loader

    def __init__(self, source: Loader, seed: int) -> None:
        self.source, self._seed = source, seed

    def open(self, offset: int, saved: dict[str, Any] | None) -> tuple[Iterator[Any], int]:
        self._offset, self._sample = offset, saved["sample"] if saved else offset * self.source.batch_size
        self.length = offset + self.source.remaining(self._sample)
        return self.source.from_sample(self._sample, self._seed), 0

    def state(self, offset: int) -> dict[str, Any]:
        if offset == self.length:
            return {"sample": len(self.source.dataset)}
        return {"sample": self._sample + (offset - self._offset) * self.source.batch_size}


def position_in(source: Iterable[Any], seed: int, generators: Sequence[Any], device: torch.device) -> DataPosition:
    if isinstance(source, Loader):
        return LoaderPosition(source, seed)
    if isinstance(source, range):
        return RangePosition(source, generators, device)
    if hasattr(source, "state_dict") and hasattr(source, "load_state_dict"):
        return StatefulPosition(source, generators, device)
    return DataPosition(source, generators, device)
