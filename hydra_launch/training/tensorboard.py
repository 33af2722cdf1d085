"""Writes scalars for TensorBoard, so that all attempts show as one curve."""

import struct
import time
from collections.abc import Mapping
from typing import Any

from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from hydra_launch.runs.files import names_in
from hydra_launch.runs.lease import Lease


class EventFile:
    """TensorBoard's own writer computes its checksums in Python, at a cost that a fast training loop feels."""

    def __init__(self, lease: Lease, first_step: int) -> None:
        self._lease, folder = lease, lease.run.tensorboard
        folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names, whatever the nodes' clocks say.
        self._path = folder / f"events.out.tfevents.{len(names_in(folder)):010}.hydra_launch"
        self._unwritten = bytearray()
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This tells it to forget what earlier attempts logged from this step on.
        self._append(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, wall_time: float, values: Mapping[str, Any]) -> None:
        event = Event(wall_time=wall_time, step=step)
        add = event.summary.value.add
        for name, value in values.items():
            if isinstance(value, int | float):
                add(tag=name, simple_value=value)
        self._append(event)

    def flush(self) -> None:
        if self._unwritten:
            del self._unwritten[: self._lease.append(self._path, self._unwritten)]

    def _append(self, event: Event) -> None:
        data = event.SerializeToString()
        for part in (struct.pack("<Q", len(data)), data):
            crc = crc32c(part)
            self._unwritten += part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
