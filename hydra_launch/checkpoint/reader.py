"""Verifies checkpoints and reads their tensors, on any number of ranks."""

import json
import mmap
import sys
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch.distributed.tensor import DTensor

from hydra_launch.checkpoint.encoding import Node
from hydra_launch.checkpoint.frozen import FrozenFile
from hydra_launch.checkpoint.manifest import Manifest, files_of
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import private
from hydra_launch.pytorch.peers import Peers
from hydra_launch.runs.checkpoints import MANIFEST


class Checkpoint:
    """As one rank sees it. On another number of ranks than saved it, each sees what rank 0 did."""

    def __init__(self, path: Path, manifest: Manifest, peers: Peers, device: torch.device) -> None:
        self.path, self.manifest, self._device = path, manifest, device
        self.step: int = manifest.step
        self.resharded: bool = manifest.world_size != peers.world_size
        self._rank = 0 if self.resharded else peers.rank
        self._index = cache(lambda rank: json.loads((path / files_of(rank)[0]).read_bytes()))
        self._file = cache(lambda name: safe_open(path / name, "pt"))
        self._names_in = cache(lambda name: set(self._file(name).keys()) if name in manifest.files else set())

    @property
    def trees(self) -> dict[str, Node]:
        return self._index(self._rank)["state"]

    @property
    def frozen_file(self) -> FrozenFile | None:
        """This rank's, if it can serve the next checkpoints too."""
        name = files_of(self._rank)[2]
        if self.resharded or name not in self.manifest.files:
            return None
        return FrozenFile(self.path / name, self.manifest.files[name], self._index(self._rank)["frozen"])

    @cached_property
    def _on_gpu(self) -> set[str]:
        return set(self._index(self._rank)["on_gpu"])

    def read(self, name: str, like: Any, own: bool) -> torch.Tensor:
        """A tensor, sharded as `like` is. Unless it must be our `own`, it may be the file's mapped memory."""
        device = self._device if own and name in self._on_gpu else torch.device("cpu")
        if shard := self._index(self._rank)["shards"].get(name):
            return fitted(shard["shape"], self._pieces(name, shard.get("mesh")), like, device)
        tensor = self._tensor(self.manifest.owners.get(name, self._rank), name)
        if isinstance(like, DTensor) and like.shape == tensor.shape:
            return fitted(list(tensor.shape), [([0] * tensor.dim(), tensor)], like, device)
        return tensor.to(device, copy=own)

    def _tensor(self, rank: int, name: str) -> torch.Tensor:
        _, ordinary, frozen = files_of(rank)
        return self._file(frozen if name in self._names_in(frozen) else ordinary).get_tensor(name)

    def _pieces(self, name: str, mesh: int | None) -> Iterable[tuple[list[int], torch.Tensor]]:
        count = self.manifest.world_size
        for rank in ((self._rank + turn) % count for turn in range(count)):
            shard = self._index(rank)["shards"].get(name)
            if shard and shard.get("mesh") == mesh and shard["offset"] is not None:
                yield shard["offset"], self._tensor(rank, name)


def fitted(
    shape: list[int], pieces: Iterable[tuple[list[int], torch.Tensor]], like: Any, device: torch.device
) -> torch.Tensor:
    """Assembles this rank's shard if `like` is a DTensor of that shape, and otherwise the whole tensor."""
    sharded = isinstance(like, DTensor) and list(like.shape) == shape
    start, size = (private.shard_offset(like), like.to_local().shape) if sharded else ([0] * len(shape), shape)
    result, local, missing = None, torch.empty(0), torch.Size(size).numel()
    for offset, piece in pieces:
        if result is None and sharded:
            # `from_local` would move a shard that FSDP has offloaded onto its mesh's GPU.
            result = torch.empty_like(like, dtype=piece.dtype, requires_grad=False)
            local = result.to_local()  # type: ignore[attr-defined]
        elif result is None:
            result = local = torch.empty(size, dtype=piece.dtype, device=device)
        spans = [(max(a, b), min(a + m, b + n)) for a, m, b, n in zip(start, size, offset, piece.shape, strict=True)]
        if all(low < high for low, high in spans):
            source, target = (
                tuple(slice(low - o, high - o) for (low, high), o in zip(spans, origin, strict=True))
                for origin in (offset, start)
            )
            local[target] = piece[source]
            missing -= piece[source].numel()
        if not missing:
            break
    if result is None or missing:
        raise ValueError("its shards do not cover the tensor")
    return result


def newest_whole(
    paths: list[Path],
    peers: Peers,
    device: torch.device,
    usable: Callable[[Manifest], bool] = lambda manifest: True,
) -> Checkpoint | None:
    """The first usable checkpoint that all ranks find whole. Where all are damaged, that is an error."""
    damaged = []
    # Rank 0's listing counts, in case a file server shows the nodes different ones.
    for path in map(Path, peers.gather([str(path) for path in paths] if peers.rank == 0 else None)[0]):
        manifest, damage = _inspect(path, peers, usable)
        if damage := next(filter(None, peers.gather(damage)), None):
            damaged.append(f"{path.name} ({damage})")
            if peers.rank == 0:
                print(f"warning: passing over the damaged checkpoint {damaged[-1]}", file=sys.stderr)
        elif manifest and usable(manifest):
            return Checkpoint(path, manifest, peers, device)
    if damaged:
        raise UsageError(
            f"every checkpoint is damaged: {', '.join(damaged)}.\nTo start again from step 0, move {path.parent} away."
        )
    return None


def _inspect(path: Path, peers: Peers, usable: Callable[[Manifest], bool]) -> tuple[Manifest | None, str | None]:
    """The ranks share the reading of the files."""
    manifest = Manifest.of(path)
    if manifest is None:
        return None, f"{MANIFEST} is missing or altered"
    for rank in range(peers.rank, manifest.world_size, peers.world_size) if usable(manifest) else ():
        for name in files_of(rank):
            if name in manifest.files and _checksum(path / name) != manifest.files[name]:
                return manifest, f"{name} is missing or altered"
    return manifest, None


def _checksum(path: Path) -> str | None:
    """Other errors than these may pass, and say nothing of the checkpoint."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return xxhash.xxh3_64_hexdigest(content)
    except (FileNotFoundError, ValueError):
        return None
