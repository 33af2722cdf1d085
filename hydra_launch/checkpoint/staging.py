"""The one copy that training waits for: tensors into flat buffers, already in the layout of their file."""

import contextlib
import json
import mmap
import struct
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hydra_launch.checkpoint import memory
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import devices, private

_CHUNK = 16 * 2**20

_DTYPES = {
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
    copied: Any = None  # a CUDA event

    def chunks(self) -> Iterator[memoryview | bytes]:
        yield _header(self.layout)
        stream = None
        if self.copied:
            devices.wait_for(self.copied)
            stream = torch.cuda.Stream()
        for part in self.parts:
            if part.numel():
                # On a stream of its own, so that the training's kernels do not queue behind the transfer.
                with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                    flat = part.detach().resolve_conj().contiguous().view(-1).as_strided([part.numel()], [1])
                    for piece in flat.view(torch.uint8).split(_CHUNK):
                        yield piece.cpu().numpy().data


class Stage:
    """Keeps its host buffers from one save to the next, since mapping and pinning memory cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[bool, _HostBuffer] = {}
        self.seconds_allocating = 0.0

    def stage(self, tensors: Mapping[str, torch.Tensor], copy: bool) -> Staged:
        """Without `copy`, or without room for one, the result refers to the live tensors."""
        # Wider types first keeps every tensor aligned, with no gaps between them.
        ordered = sorted(tensors.items(), key=lambda item: (not item[1].is_cuda, -item[1].element_size()))
        layout = [(name, tensor.dtype, tensor.shape) for name, tensor in ordered]
        live = [tensor for _, tensor in ordered]
        if unsupported := {tensor.dtype for tensor in live} - _DTYPES.keys():
            raise UsageError(f"a checkpoint cannot hold tensors of {unsupported.pop()}.")
        on_gpu = sum(tensor.is_cuda for tensor in live)
        groups = [(live[:on_gpu], layout[:on_gpu]), (live[on_gpu:], layout[on_gpu:])]
        copies = [self._copy(*group) for group in groups if copy and group[0]]
        if not copy or any(flat is None for flat in copies):
            return Staged(layout, live, is_copy=False)
        copied = torch.cuda.current_stream(live[0].device).record_event() if on_gpu else None
        return Staged(layout, [flat for flat in copies if flat is not None], True, copied)

    @torch.no_grad()
    def _copy(self, tensors: list[torch.Tensor], layout: Layout) -> torch.Tensor | None:
        size, first = sum(tensor.nbytes for tensor in tensors), tensors[0]
        if first.is_cuda and memory.gpu_has_room(size, first.device):
            flat = torch.empty(size, dtype=torch.uint8, device=first.device)
            views = _views(flat, layout)
        else:
            buffer = self._buffers.get(first.is_cuda)
            if buffer is None or buffer.capacity < size:
                if buffer:
                    self._buffers.pop(first.is_cuda).release()
                del buffer
                if not memory.host_has_room(size):
                    return None
                began = time.monotonic()
                buffer = self._buffers[first.is_cuda] = _HostBuffer(size, pinned=first.is_cuda)
                self.seconds_allocating += time.monotonic() - began
            flat, views = buffer.flat[:size], buffer.views(layout)
        private.copy_all(views, tensors)
        return flat


class _HostBuffer:
    def __init__(self, size: int, pinned: bool) -> None:
        self.capacity, self._pinned = size + size // 50 + 4096, pinned  # with a little room for state that grows
        pages = mmap.mmap(-1, self.capacity, flags=mmap.MAP_PRIVATE)
        # Without DONTFORK, every DataLoader worker that is forked makes the next save copy each page twice.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(getattr(mmap, advice))
        self.flat = torch.frombuffer(pages, dtype=torch.uint8)
        self.flat[:: mmap.PAGESIZE] = 0
        if pinned:  # torch's own allocator would round up to a power of two
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.flat.data_ptr(), self.capacity, 0))
        self._layout: Layout = []
        self._views: list[torch.Tensor] = []

    def views(self, layout: Layout) -> list[torch.Tensor]:
        if layout != self._layout:
            self._layout, self._views = layout, _views(self.flat, layout)
        return self._views

    def release(self) -> None:
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self.flat.data_ptr())


def _views(flat: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
    pieces = flat[: sum(_sizes(layout))].split(_sizes(layout))
    return [piece.view(dtype).view(shape) for piece, (_, dtype, shape) in zip(pieces, layout, strict=True)]


def _sizes(layout: Layout) -> list[int]:
    return [shape.numel() * dtype.itemsize for _, dtype, shape in layout]


def _header(layout: Layout) -> bytes:
    entries, offset = {}, 0
    for (name, dtype, shape), size in zip(layout, _sizes(layout), strict=True):
        entries[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text
