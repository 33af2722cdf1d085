"""Writes, checksums and commits checkpoints, behind the training where it can."""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from hydra_launch.checkpoint.shares import Share, share_of
from hydra_launch.checkpoint.staging import Stage, Staged
from hydra_launch.pytorch.peers import Peers
from hydra_launch.runs import checkpoints
from hydra_launch.training.supervisor_channel import channel

FORMAT = 1
_TOLERATED_FAILURES = 2  # background saves in a row; a disk that is full for a moment need not end the attempt


@dataclass(frozen=True)
class PendingSave:
    share: Share
    staged: Staged
    taken_at: float
    stall: float


class Writer:
    """One save at a time, agreed among the ranks over a group that training never uses."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._stage = peers, Stage()
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._failures = 0
        self.stall = self.write_time = 0.0  # of the last save
        self.total_stall = 0.0

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> None:
        if self._thread:
            self._thread.join(timeout)

    def take(self, state: Mapping[str, Any], replicated: set[int], copy: bool) -> PendingSave:
        """With `copy`, the state may change as soon as this returns, unless there was no room for one."""
        asked = time.monotonic()
        self.wait()
        if self._failure and self._failures > _TOLERATED_FAILURES:
            raise self._failure
        began = time.monotonic() - self._stage.seconds_allocating
        share = share_of(state, replicated, self._peers)
        staged = self._stage.stage(share.tensors, copy)
        share.tensors = {}
        self.total_stall += time.monotonic() - asked
        # What later saves will cost, which have their buffers already.
        return PendingSave(share, staged, time.time(), time.monotonic() - self._stage.seconds_allocating - began)

    def write(
        self, pending: PendingSave, path: Path, facts: Callable[[], dict[str, Any]], keep: int, urgent: bool
    ) -> None:
        """`facts` gives the rest of the manifest on rank 0. An `urgent` save is on disk when this returns."""
        self.stall = pending.stall
        if pending.staged.is_copy and not urgent:
            self._thread = threading.Thread(target=self._try, args=(pending, path, facts, keep), name="checkpoint")
            self._thread.start()
            return
        self._try(pending, path, facts, keep)
        self.stall += self.write_time
        self.total_stall += self.write_time
        if self._failure and urgent:
            raise self._failure

    def _try(self, pending: PendingSave, path: Path, facts: Callable[[], dict[str, Any]], keep: int) -> None:
        began = time.monotonic()
        try:
            files = self._together(lambda: self._write_share(pending, checkpoints.draft_of(path)))
            self._together(lambda: self._commit(pending, path, files, facts, keep, began))
            self._failure, self._failures = None, 0
        except Exception as error:
            self._failure, self._failures = error, self._failures + 1
            if self._peers.rank == 0:
                print(f"warning: {path.name} was not saved: {error}", file=sys.stderr)
                shutil.rmtree(checkpoints.draft_of(path), ignore_errors=True)
                channel().send("save_failed", name=path.name, error=str(error))
        self.write_time = time.monotonic() - began

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one rank fails, all do."""
        try:
            outcome = {"result": work()}
        except Exception as error:
            outcome = {"error": f"rank {self._peers.rank} could not save: {error}"}
        outcomes = self._peers.gather(outcome)
        for failed in (outcome for outcome in outcomes if "error" in outcome):
            raise OSError(failed["error"])
        return [outcome["result"] for outcome in outcomes]

    def _write_share(self, pending: PendingSave, draft: Path) -> dict[str, str]:
        draft.mkdir(parents=True, exist_ok=True)
        share, stem = pending.share, f"rank-{self._peers.rank}"
        tree = json.dumps({"state": share.trees, "shards": share.shards, "on_gpu": share.on_gpu}).encode()
        return {
            f"{stem}.safetensors": _write_file(draft / f"{stem}.safetensors", pending.staged.chunks()),
            f"{stem}.json": _write_file(draft / f"{stem}.json", [tree]),
        }

    def _commit(
        self,
        pending: PendingSave,
        path: Path,
        files: list[dict[str, str]],
        facts: Callable[[], dict[str, Any]],
        keep: int,
        began: float,
    ) -> None:
        if self._peers.rank:
            return
        manifest = {
            "format": FORMAT,
            "step": checkpoints.step_of(path),
            "world_size": self._peers.world_size,
            **facts(),
            "files": {name: checksum for ranks in files for name, checksum in ranks.items()},
            "owners": pending.share.owners,
        }
        text = json.dumps(manifest | {"checksum": checksum_of(manifest)})
        _write_file(checkpoints.draft_of(path) / checkpoints.MANIFEST, [text.encode()])
        checkpoints.commit(path)
        timings = {"taken_at": pending.taken_at, "stall": pending.stall, "write": time.monotonic() - began}
        channel().send("saved", name=path.name, step=manifest["step"], **timings)
        checkpoints.prune(path, keep)


def checksum_of(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())


def _write_file(path: Path, chunks: Iterable[memoryview | bytes]) -> str:
    checksum, flushed = xxhash.xxh3_64(), 0
    with path.open("wb", buffering=2**20) as file:
        for chunk in chunks:
            checksum.update(chunk)
            file.write(chunk)
            if hasattr(os, "posix_fadvise") and (pending := file.tell() - flushed) >= 2**24:
                # This sets the disk to work now, rather than at the fsync.
                os.posix_fadvise(file.fileno(), flushed, pending, os.POSIX_FADV_DONTNEED)
                flushed += pending
        file.flush()
        os.fsync(file.fileno())
    return checksum.hexdigest()
