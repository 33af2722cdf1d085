"""Writes, checksums and commits checkpoints, behind the training where it can."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from hydra_launch.checkpoint.digests import digest
from hydra_launch.checkpoint.frozen import Frozen, FrozenFile
from hydra_launch.checkpoint.manifest import Manifest, Purpose, files_of
from hydra_launch.checkpoint.shares import Share, share_of
from hydra_launch.checkpoint.staging import Stage, Staged
from hydra_launch.protocol import Saved, SaveFailed
from hydra_launch.pytorch.peers import Peers
from hydra_launch.runs import checkpoints
from hydra_launch.runs.files import sync
from hydra_launch.runs.lease import Lease

_TOLERATED_FAILURES = 2  # background saves in a row; a disk that is full for a moment need not end the attempt


@dataclass(frozen=True)
class PendingSave:
    share: Share
    staged: Staged
    frozen: FrozenFile | Staged | None  # to be linked, or written
    taken_at: float
    stall: float

    @property
    def is_copy(self) -> bool:
        return self.staged.is_copy and (self.frozen.is_copy if isinstance(self.frozen, Staged) else True)


@dataclass(frozen=True)
class Destination:
    path: Path
    purpose: Callable[[], Purpose]  # called on rank 0 just before the commit, behind the training
    keep: int  # how many of its kind


class Writer:
    """One save at a time, agreed among the ranks over a group that training never uses."""

    def __init__(self, peers: Peers, lease: Lease | None, report: Callable[[Saved | SaveFailed], None]) -> None:
        """Rank 0, and no other, has the `lease`: it begins each draft, and commits it."""
        self._peers, self._lease, self._report, self._stage = peers, lease, report, Stage()
        self.frozen, self._frozen_stage = Frozen(), Stage()
        self._thread: threading.Thread | None = None
        self._failure: str | None = None  # not the exception, whose traceback would hold on to the copy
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
            raise OSError(self._failure)
        began = time.monotonic() - self._stage.seconds_allocating
        digest_of = cache(digest)
        share = share_of(state, replicated, self._peers, digest_of)
        resting = {name: tensor for name, tensor in share.tensors.items() if name in share.resting}
        share.frozen = self.frozen.unchanged(resting, digest_of)
        unchanged = {name: share.tensors.pop(name) for name in share.frozen}
        staged = self._stage.stage(share.tensors, copy)
        share.tensors = {}
        # What later saves will cost, which have their buffers and their frozen file already.
        stall = time.monotonic() - self._stage.seconds_allocating - began
        frozen: FrozenFile | Staged | None = None
        if unchanged:
            frozen = self.frozen.file_with(share.frozen) or self._frozen_stage.stage(unchanged, copy)
        self.total_stall += time.monotonic() - asked
        return PendingSave(share, staged, frozen, time.time(), stall)

    def write(self, pending: PendingSave, destination: Destination, urgent: bool) -> None:
        """An `urgent` save is on disk when this returns."""
        self.stall = pending.stall
        if pending.is_copy and not urgent:
            self._thread = threading.Thread(target=self._try, args=(pending, destination), name="checkpoint")
            self._thread.start()
            return
        self._try(pending, destination)
        self.stall += self.write_time
        self.total_stall += self.write_time
        if self._failure and urgent:
            raise OSError(self._failure)

    def _try(self, pending: PendingSave, destination: Destination) -> None:
        began, path = time.monotonic(), destination.path
        try:
            draft = self._on_rank_zero(lambda lease: str(checkpoints.begin_draft(path, lease)))
            files = self._together(lambda: self._write_share(pending, Path(draft)))
            self._on_rank_zero(lambda lease: self._commit(pending, destination, files, lease, began))
            self._failure, self._failures = None, 0
            self._note_success(pending, path, files[self._peers.rank])
        except Exception as error:
            self._failure, self._failures = str(error), self._failures + 1
            if self._lease:
                self._abandon(path, error, self._lease)
        self._frozen_stage.release()
        self.write_time = time.monotonic() - began

    def _note_success(self, pending: PendingSave, path: Path, checksums: dict[str, str]) -> None:
        on_stream = pending.staged.seconds_on_stream()
        self.stall += on_stream
        self.total_stall += on_stream
        if (name := files_of(self._peers.rank)[2]) in checksums:
            self.frozen.file = FrozenFile(path / name, checksums[name], pending.share.frozen)

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one rank fails, all do."""
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = f"rank {self._peers.rank} could not save: {error}"
        outcomes = self._peers.gather([result, failure])
        if failures := [failure for _, failure in outcomes if failure]:
            raise OSError(failures[0])
        return [result for result, _ in outcomes]

    def _on_rank_zero(self, work: Callable[[Lease], Any]) -> Any:
        return self._together(lambda: work(self._lease) if self._lease else None)[0]

    def _write_share(self, pending: PendingSave, draft: Path) -> dict[str, str]:
        share, (index, tensors, frozen) = pending.share, files_of(self._peers.rank)
        tree = {"state": share.trees, "shards": share.shards, "on_gpu": share.on_gpu, "frozen": share.frozen}
        checksums = {
            tensors: _write_file(draft / tensors, pending.staged.chunks()),
            index: _write_file(draft / index, [json.dumps(tree).encode()]),
        }
        if isinstance(pending.frozen, FrozenFile):
            _link(pending.frozen.path, draft / frozen)
            checksums[frozen] = pending.frozen.checksum
        elif pending.frozen:
            checksums[frozen] = _write_file(draft / frozen, pending.frozen.chunks())
        return checksums

    def _commit(
        self, pending: PendingSave, destination: Destination, files: list[dict[str, str]], lease: Lease, began: float
    ) -> None:
        path = destination.path
        manifest = Manifest(
            step=checkpoints.step_of(path),
            world_size=self._peers.world_size,
            purpose=destination.purpose(),
            files={name: checksum for of_rank in files for name, checksum in of_rank.items()},
            owners=pending.share.owners,
            apart=pending.share.apart,
        )
        _write_file(checkpoints.draft_of(path, lease) / checkpoints.MANIFEST, [manifest.to_bytes()])
        checkpoints.commit(path, lease)
        stall = pending.stall + pending.staged.seconds_on_stream()
        self._report(Saved(path.name, manifest.step, pending.taken_at, stall, time.monotonic() - began))
        checkpoints.prune(path, destination.keep, lease)

    def _abandon(self, path: Path, error: Exception, lease: Lease) -> None:
        with contextlib.suppress(OSError):
            lease.confirm()  # the draft may have gone with the lease
        print(f"warning: {path.name} was not saved: {error}", file=sys.stderr)
        shutil.rmtree(checkpoints.draft_of(path, lease), ignore_errors=True)
        self._report(SaveFailed(path.name, str(error)))


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # it may be a colleague's file
        shutil.copyfile(source, target)
        sync(target)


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
