"""For `hydra-launch drill`: records a digest of all state after every step, and interrupts the run on cue."""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor

from hydra_launch.checkpoint import tracked
from hydra_launch.errors import UsageError
from hydra_launch.protocol import DRILL_VARIABLE, DrillCues, decode
from hydra_launch.pytorch import rng
from hydra_launch.runs.folder import RunFolder
from hydra_launch.training.loop import Loop
from hydra_launch.training.tracked_state import TrackedState


def attach(loop: Loop, tracked_state: TrackedState, run: RunFolder, device: torch.device) -> None:
    if DRILL_VARIABLE in os.environ:
        loop.after_step = _Tracer(loop, tracked_state, run, device, decode(os.environ[DRILL_VARIABLE]))


class _Tracer:
    def __init__(
        self, loop: Loop, tracked_state: TrackedState, run: RunFolder, device: torch.device, cues: DrillCues
    ) -> None:
        self._loop, self._tracked, self._run, self._device, self._cues = loop, tracked_state, run, device, cues
        self._began: float | None = None
        self._loops: dict[tuple[int, ...], int] = {}  # steps seen in each

    def __call__(self, batch: Any) -> None:
        loop, peers = self._loop, self._tracked.peers
        self._began = self._began or time.monotonic()
        self._loops[loop.place] = self._loops.get(loop.place, 0) + 1
        pieces = {"data": {"the batch": batch}, "rng": rng.get_state(self._device), "tracked": self._tracked.state}
        untracked = dict(self._untracked(sys._getframe(2)))
        digests = {
            kind: {name: _digest(value) for name, value in found.items()}
            for kind, found in (pieces | {"untracked": untracked}).items()
        }
        with self._run.trace(peers.rank).open("a") as trace:
            trace.write(json.dumps({"step": loop.step, "place": loop.place, **digests}) + "\n")

        enough = len(self._loops) > 2 and self._loops[loop.place] >= 3 and loop.step >= 24
        seconds = self._cues.seconds
        late = seconds is not None and time.monotonic() - self._began > seconds and loop.step >= 8
        on_cue = loop.step in (self._cues.stop, self._cues.steps)
        if peers.any(late or (enough and seconds is not None)) or on_cue:
            loop.cadence.stopping = True
        if loop.step == self._cues.save:
            loop.cadence.due = True
        if loop.step == self._cues.kill and not (done := self._run.path / f"killed-{peers.rank}").exists():
            self._tracked.writer.wait()
            done.touch()
            peers.barrier()
            if peers.rank == peers.world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)

    def _untracked(self, frame: FrameType | None) -> Iterator[tuple[str, Any]]:
        """What has a state in the user's frames, but is in no checkpoint."""
        parts = [part for value in self._tracked.state.values() for part in (value, *tracked.stateful_parts(value))]
        kept = set(map(id, parts))
        weights = {id(p) for part in parts if isinstance(part, nn.Module) for p in part.parameters()}
        while frame and not frame.f_globals.get("__name__", "").startswith(("hydra_launch.rank", "runpy")):
            for name, value in _variables(frame):
                if id(value) not in kept and _needs_tracking(value, weights):
                    kept.add(id(value))
                    yield f"{name} ({type(value).__name__})", value
            frame = frame.f_back


def _needs_tracking(value: Any, weights: set[int]) -> bool:
    """`weights` holds the ids of the tracked parameters."""
    if isinstance(value, nn.Module):
        return any(id(parameter) not in weights for parameter in value.parameters())
    is_loader = hasattr(value, "__iter__")  # `run.steps` keeps those
    return (tracked.is_stateful(value) and not is_loader) or _holds_weights(value, weights)


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """A frame's variables and their attributes, where a data set or a trainer keeps its own."""
    for name, value in {**frame.f_globals, **frame.f_locals}.items():
        if not isinstance(value, type | type(sys)) and not type(value).__module__.startswith("hydra_launch."):
            yield name, value
            if not isinstance(value, nn.Module | torch.Tensor) and not tracked.is_stateful(value):
                yield from ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())


def _holds_weights(value: Any, weights: set[int]) -> bool:
    """Whether it looks like an average of the weights: a dict or list of float tensors that are not the weights."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return (
        bool(items)
        and len(items) >= len(weights) > 0
        and all(isinstance(item, torch.Tensor) and id(item) not in weights for item in items)
    )


def _digest(value: Any) -> str | None:
    encoder = tracked.StateEncoder()
    try:
        digest = xxhash.xxh3_64(json.dumps(encoder.encode(value, "")).encode())
    except UsageError:
        return None
    for tensor in encoder.tensors.values():
        local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().cpu()
        digest.update(local.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    return digest.hexdigest()
