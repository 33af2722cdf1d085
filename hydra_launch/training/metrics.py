"""Rank 0's metrics: one row a step in metrics.jsonl and TensorBoard, written behind the training."""

import contextlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from hydra_launch.errors import UsageError
from hydra_launch.pytorch import devices
from hydra_launch.runs.lease import Lease
from hydra_launch.training.tensorboard import EventFile
from hydra_launch.training.wandb_feed import Feed


@dataclass
class _Row:
    step: int
    time: float
    values: dict[str, Any] = field(default_factory=dict)
    copied: Any = None  # a CUDA event, after which the values have reached the host


@dataclass
class Mark:
    """Stands among the rows where a checkpoint was taken."""

    size: int = 0  # of the file up to here, known once the rows before it are rendered


class Metrics:
    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}
        self._row: _Row | None = None
        self._closed: deque[_Row | Mark] = deque()
        self._first_step = 0
        self._file: int | None = None
        self._feed: Feed | None = None
        self._size, self._unwritten = 0, bytearray()
        self._lock = threading.Lock()

    def open(
        self, lease: Lease, after_step: int | None = None, size: int = 0, on_flush: Callable[[], None] | None = None
    ) -> None:
        """Continues after a checkpoint's step and `size`, dropping what an earlier attempt logged beyond it."""
        self._lease, self._first_step = lease, 0 if after_step is None else after_step + 1
        if self._row and self._row.step < self._first_step:
            self._row = None
        self._file = lease.open(lease.run.metrics)
        self._size = min(size, os.fstat(self._file).st_size)
        os.ftruncate(self._file, self._size)
        self._events = EventFile(lease, self._first_step)
        threading.Thread(target=self._keep_flushing, args=[on_flush], daemon=True).start()

    def also_send_to(self, feed: Feed) -> None:
        self._feed = feed

    def close(self) -> None:
        """Call it once nothing more will be logged."""
        if self.is_open:
            self.end_row()
            self.flush()
        if self._feed:
            self._feed.close()

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if step < self._first_step:  # code that runs again after a resume has logged this already
            return
        if "step" in values:
            raise UsageError("run.log adds `step` itself. Give yours another name.")
        if self._row is None or self._row.step != step:
            self.end_row()
        row = self._row = self._row or _Row(step, time.time())
        device = None
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and devices.is_on_gpu(value) and value.numel() == 1:
                value, device = value.detach().to("cpu", non_blocking=True), value.device
            elif not isinstance(value, int | float | str | None):
                value = _number(name, value)
            row.values[name] = value
        if device:
            row.copied = devices.record_event(device)

    def end_row(self) -> None:
        if self._row:
            self._closed.append(self._row)
            self._row = None

    def mark(self) -> Mark:
        """Ends the history that belongs to a checkpoint."""
        self.end_row()
        self._closed.append(mark := Mark())
        return mark

    def sync_up_to(self, mark: Mark) -> int:
        """Returns the size of that much of the file."""
        assert self._file is not None
        self.flush()
        os.fsync(self._file)
        return mark.size

    def flush(self) -> None:
        with self._lock:
            assert self._file is not None
            for _ in range(len(self._closed)):
                if isinstance(item := self._closed.popleft(), Mark):
                    item.size = self._size + len(self._unwritten)
                else:
                    self._render(item)
            if self._unwritten:
                self._lease.confirm()
            # What a full disk refuses is kept for the next try.
            while self._unwritten:
                written = os.pwrite(self._file, self._unwritten, self._size)
                self._size += written
                del self._unwritten[:written]
            self._events.flush()

    def _render(self, row: _Row) -> None:
        if row.copied:
            devices.wait_for(row.copied)
            row.values = {name: v.item() if isinstance(v, torch.Tensor) else v for name, v in row.values.items()}
        self._unwritten += json.dumps({"step": row.step, **row.values}).encode() + b"\n"
        self._events.add(row.step, row.time, row.values)
        self.latest = self.latest | row.values

    def _keep_flushing(self, on_flush: Callable[[], None] | None) -> None:
        while True:
            time.sleep(1)
            with contextlib.suppress(OSError):  # the next save reports it
                self.flush()
                if on_flush:
                    on_flush()


def _number(name: str, value: Any) -> Any:
    try:
        return value.item()
    except (AttributeError, RuntimeError, ValueError):
        raise UsageError(f"run.log({name}=...) needs a single number, not {value!r:.60}.") from None
