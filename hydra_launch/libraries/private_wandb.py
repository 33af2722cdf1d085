"""Makes all attempts one W&B run with each step once: a step that is redone is not logged again."""

import contextlib
import struct
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

_BLOCK, _HEADER = 32768, 7  # of an offline run's file, which is a LevelDB log after a header as long as a chunk's
_WHOLE, _LAST = 1, 4  # kinds of chunk

_next_steps: dict[str, int] = {}  # by run id: the step that an undisturbed run would log next
_known_steps: dict[str, int] = {}  # by run id: how many W&B had before this attempt


def next_steps() -> dict[str, int]:
    return dict(_next_steps)


def go_on_from(saved: Mapping[str, int]) -> None:
    _next_steps.update(saved)


def keep_steps_single() -> None:
    """Call it whenever the user's code may have imported W&B."""
    if "wandb" in sys.modules:
        _wrap_log()


@cache
def _wrap_log() -> None:
    kind = sys.modules["wandb"].Run
    log = kind._log  # `wandb.log` is bound to its run already, and calls this

    def log_once(run: Any, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        sets_its_own_steps = run.settings.mode in ("shared", "disabled") or sys.modules["wandb"].patched["tensorboard"]
        if sets_its_own_steps:
            return log(run, data, step, commit)
        known, meant = steps_known_to(run), _next_steps.get(run.id, 0) if step is None else step
        commit = step is None if commit is None else commit
        _next_steps[run.id] = max(_next_steps.get(run.id, 0), meant + commit)
        if meant >= known:
            log(run, data, meant, commit)

    kind._log = log_once


def steps_known_to(run: Any) -> int:
    """Online, the server says. Offline, each attempt has a folder of its own, which `wandb sync` joins by the id."""
    if run.id not in _known_steps:
        ours = Path(run.dir).parent
        others = [file for file in ours.parent.glob(f"*run-*/run-{run.id}.wandb") if file.parent != ours]
        offline = [row.step.num + 1 for file in others for row in history_in(file)] if run.offline else []
        _known_steps[run.id] = max([run.step, *offline])
    return _known_steps[run.id]


def history_in(file: Path) -> Iterator[Any]:
    """The rows in an offline run's file. One that was killed ends in mid-record."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record

    with contextlib.suppress(DecodeError):
        for data in _records_in(file):
            if (record := Record.FromString(data)).HasField("history"):
                yield record.history


def _records_in(file: Path) -> Iterator[bytes]:
    pieces, at = [], _HEADER
    with file.open("rb") as log:
        while block := log.read(_BLOCK):
            while at + _HEADER <= len(block):
                _, size, kind = struct.unpack_from("<IHB", block, at)
                pieces.append(block[at + _HEADER : at + _HEADER + size])
                at += _HEADER + size
                if kind in (_WHOLE, _LAST) and at <= len(block):
                    yield b"".join(pieces)
                    pieces = []
            at = 0


def flush_after_failure() -> None:
    """The service is about to be killed with the rank, and has not written its last rows."""
    if (wandb := sys.modules.get("wandb")) and wandb.run:
        finishing = threading.Thread(target=wandb.finish, args=[1], daemon=True)
        finishing.start()
        finishing.join(5)
