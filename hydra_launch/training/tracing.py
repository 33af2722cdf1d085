"""For `hydra-launch drill`: records a digest of all state after every step, and interrupts the run on cue."""

import json
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hydra_launch.checkpoint import tracked
from hydra_launch.errors import UsageError
from hydra_launch.libraries import private_torchmetrics
from hydra_launch.protocol import DRILL_VARIABLE, DrillCues, decode
from hydra_launch.pytorch import rng
from hydra_launch.runs.folder import RunFolder
from hydra_launch.training.data.fingerprint import fingerprint
from hydra_launch.training.loop import Loop
from hydra_launch.training.tracked_state import TrackedState
from hydra_launch.training.variables import users_variables


def attach(loop: Loop, tracked_state: TrackedState, run: RunFolder, device: torch.device) -> None:
    if DRILL_VARIABLE in os.environ:
        tracer = _Tracer(loop, tracked_state, run, device, decode(os.environ[DRILL_VARIABLE]))
        loop.before_step, loop.after_step = tracer.note_variables, tracer


class _Tracer:
    def __init__(
        self, loop: Loop, tracked_state: TrackedState, run: RunFolder, device: torch.device, cues: DrillCues
    ) -> None:
        self._loop, self._tracked, self._run, self._device, self._cues = loop, tracked_state, run, device, cues
        self._began: float | None = None
        self._loops: dict[tuple[int, ...], int] = {}  # steps seen in each
        self._carried: dict[str, str] = {}

    def note_variables(self) -> None:
        """The counters and tensors with which a step begins, of which a resume brings back only the tracked."""
        self._carried = {name: fingerprint(value) for name, value in users_variables() if _may_be_carried(value)}

    def __call__(self, batch: Any) -> None:
        loop, peers = self._loop, self._tracked.peers
        self._began = self._began or time.monotonic()
        self._loops[loop.place] = self._loops.get(loop.place, 0) + 1
        untracked = dict(self._untracked())
        pieces = {"rng": rng.get_state(self._device), "tracked": self._tracked.state, "untracked": untracked}
        digests = {kind: {name: _digest(value) for name, value in found.items()} for kind, found in pieces.items()}
        digests["data"] = {"the batch": _digest(batch) or fingerprint(batch)}
        digests["carried"] = dict(self._carried)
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

    def _untracked(self) -> Iterator[tuple[str, Any]]:
        """What has a state in the user's frames, but is in no checkpoint."""
        parts = [part for value in self._tracked.state.values() for part in (value, *tracked.stateful_parts(value))]
        kept = set(map(id, parts))
        weights = {id(p) for part in parts if isinstance(part, nn.Module) for p in part.parameters()}
        for name, value in users_variables():
            if id(value) not in kept and _needs_tracking(value, weights):
                kept.add(id(value))
                yield f"{name} ({type(value).__name__})", value


def _needs_tracking(value: Any, weights: set[int]) -> bool:
    """`weights` holds the ids of the tracked parameters."""
    if isinstance(value, nn.Module):
        has_totals = bool(private_torchmetrics.totals_in(value)) and not any(True for _ in value.parameters())
        return has_totals or any(id(parameter) not in weights for parameter in value.parameters())
    is_loader = hasattr(value, "__iter__")  # `run.steps` keeps those
    return (tracked.is_stateful(value) and not is_loader) or _holds_weights(value, weights)


def _may_be_carried(value: Any) -> bool:
    items = value if type(value) is tuple and value else [value]
    return all(type(item) in (int, float, torch.Tensor) for item in items)


def _holds_weights(value: Any, weights: set[int]) -> bool:
    """Whether it looks like an average of the weights: a dict or list of float tensors that are not the weights."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return (
        bool(items)
        and len(items) >= len(weights) > 0
        and all(isinstance(item, torch.Tensor) and id(item) not in weights for item in items)
    )


def _digest(value: Any) -> str | None:
    try:
        return tracked.state_digest(value)
    except UsageError:
        return None
