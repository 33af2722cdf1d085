"""The one copy that training waits for: tensors into flat buffers, already in the layout of their file."""

import contextlib
import json
import mmap
import struct
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from hydra_launch.checkpoint import memory
from hydra_launch.checkpoint.digests import bytes_of
from hydra_launch.pytorch import devices, private

_CHUNK = 16 * 2**20

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.complex64: "C64",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}

Layout = list[tuple[str, torch.dtype, torch.Size]]


@dataclass(frozen=True)
class Staged:
    """A safetensors file that has yet to be written."""

    layout: Layout
    parts: list[torch.Tensor]  # whose bytes, in order, are its data
    is_copy: bool  # if not, they are the live tensors, and training must wait for the write
    events: tuple[Any, Any] | None = None  # on the training's stream, before and after the copy

    def chunks(self) -> Iterator[memoryview | bytes]:
        """Each is good until the next is asked for."""
        yield _header(self.layout)
        if self.events:
            devices.wait_for(self.events[1])
        for part in filter(torch.Tensor.numel, self.parts):
            for piece in bytes_of(part).split(_CHUNK):
                yield (self._fetch(piece) if devices.is_on_gpu(part) else piece).numpy().data

    def seconds_on_stream(self) -> float:
        """For which the copy held up the training's kernels. Known once it has been written."""
        return self.events[0].elapsed_time(self.events[1]) / 1000 if self.events else 0

    def _fetch(self, piece: torch.Tensor) -> torch.Tensor:
        # Live tensors are read on the training's own stream, behind whatever still writes to them.
        with devices.beside_the_training(piece.device) if self.is_copy else contextlib.nullcontext():
            landed = _landing().flat[: len(piece)].copy_(piece, non_blocking=True)
            devices.wait_for(devices.record_event(piece.device))
        return landed


class Stage:
    """Keeps its host buffers from one save to the next, since mapping and pinning memory cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[bool, _HostBuffer] = {}  # by whether they take a GPU's tensors
        self.seconds_allocating = 0.0

    def stage(self, tensors: Mapping[str, torch.Tensor], copy: bool) -> Staged:
        """Without `copy`, or without room for one, the result refers to the live tensors."""
        # Wider types first keeps every tensor aligned, with no gaps between them.
        ordered = sorted(tensors.items(), key=lambda item: (not devices.is_on_gpu(item[1]), -item[1].element_size()))
        layout = [(name, tensor.dtype, tensor.shape) for name, tensor in ordered]
        live = [tensor for _, tensor in ordered]
        on_gpu = sum(map(devices.is_on_gpu, live))
        groups = [(live[:on_gpu], layout[:on_gpu]), (live[on_gpu:], layout[on_gpu:])]
        places = [self._place_for(*group) if group[0] else None for group in groups] if copy else []
        if sum(place is not None for place in places) < sum(bool(group[0]) for group in groups) or not copy:
            return Staged(layout, live, is_copy=False)
        events = None
        with torch.no_grad():
            if places[0]:
                before = devices.record_event(live[0].device, timed=True)
                private.copy_all(places[0].views, live[:on_gpu])
                events = before, devices.record_event(live[0].device, timed=True)
            if places[1]:
                private.copy_all(places[1].views, live[on_gpu:])
        return Staged(layout, [place.flat for place in places if place], True, events)

    def release(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].release()

    def _place_for(self, tensors: list[torch.Tensor], layout: Layout) -> "_Place | None":
        size, device, from_gpu = sum(_sizes(layout)), tensors[0].device, devices.is_on_gpu(tensors[0])
        has_room = from_gpu and memory.gpu_has_room(size, device)
        if has_room and (flat := devices.empty_on_gpu(size, device)) is not None:
            return _Place(flat, _views(flat, layout))
        if from_gpu in self._buffers and self._buffers[from_gpu].capacity < size:
            self._buffers.pop(from_gpu).release()
        if from_gpu not in self._buffers and memory.host_has_room(size):
            began = time.monotonic()
            with contextlib.suppress(OSError):  # a limit on its address space
                self._buffers[from_gpu] = _HostBuffer(size, pin=from_gpu)
            self.seconds_allocating += time.monotonic() - began
        buffer = self._buffers.get(from_gpu)
        return _Place(buffer.flat[:size], buffer.views(layout)) if buffer else None


@dataclass(frozen=True)
class _Place:
    flat: torch.Tensor
    views: list[torch.Tensor]  # of it, one for each tensor


class _HostBuffer:
    def __init__(self, size: int, pin: bool) -> None:
        """Memory that cannot be pinned serves too, more slowly."""
        self.capacity = size + size // 50 + 4096  # with a little room for state that grows
        pages = mmap.mmap(-1, self.capacity, flags=mmap.MAP_PRIVATE)
        # Without DONTFORK, every DataLoader worker that is forked makes the next save copy each page twice.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(getattr(mmap, advice))
        self.flat = torch.frombuffer(pages, dtype=torch.uint8)
        self.flat[:: mmap.PAGESIZE] = 0
        self._is_pinned = pin and devices.pin(self.flat)
        self._layout: Layout = []
        self._views: list[torch.Tensor] = []

    def views(self, layout: Layout) -> list[torch.Tensor]:
        if layout != self._layout:
            self._layout, self._views = layout, _views(self.flat, layout)
        return self._views

    def release(self) -> None:
        if self._is_pinned:
            devices.unpin(self.flat)


@cache
def _landing() -> _HostBuffer:
    """Where each chunk comes down from a GPU."""
    return _HostBuffer(_CHUNK, pin=True)


def _views(flat: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
    pieces = flat[: sum(_sizes(layout))].split(_sizes(layout))
    return [piece.view(dtype).view(shape) for piece, (_, dtype, shape) in zip(pieces, layout, strict=True)]


def _sizes(layout: Layout) -> list[int]:
    return [shape.numel() * dtype.itemsize for _, dtype, shape in layout]


def _header(layout: Layout) -> bytes:
    entries, offset = {}, 0
    for (name, dtype, shape), size in zip(layout, _sizes(layout), strict=True):
        entries[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text
