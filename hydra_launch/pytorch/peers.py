"""Small agreements among the ranks, on the CPU and apart from the training's own collectives."""

import itertools
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hydra_launch.pytorch import private
from hydra_launch.pytorch.devices import PATIENCE

_groups = itertools.count()  # all ranks make theirs in the same order


class Peers:
    """A gloo group of its own, which survives the user's `destroy_process_group`. For one thread at a time."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        # Held so that gloo's thread is never the one to free a tensor, which aborts a process that is exiting.
        self._work: Any = None
        if world_size > 1:
            self._store = dist.PrefixStore(f"hydra_launch/{next(_groups)}", private.default_store())
            self._group: Any = private.lone_gloo_group(self._store, rank, world_size, PATIENCE)

    def start_minimum(self, *numbers: int) -> Callable[[], list[int]]:
        """Returns at once. What it returns waits for each number's minimum over the ranks."""
        if self.world_size == 1:
            return lambda: list(numbers)
        ballot = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        work = self._work = self._group.allreduce(ballot, dist.ReduceOp.MIN)

        def result() -> list[int]:
            work.wait()
            return ballot.tolist()

        return result

    def any(self, flag: bool) -> bool:
        return self._maximum(flag) > 0

    def all(self, flag: bool) -> bool:
        return not self.any(not flag)

    def barrier(self) -> None:
        self._maximum(0)

    def _maximum(self, number: int) -> int:
        (negated,) = self.start_minimum(-number)()
        return -negated

    def sign(self, name: str) -> None:
        """Unlike a vote, this binds no other rank to answer."""
        if self.world_size > 1:
            self._store.set(f"{name}/{self.rank}", "")

    def is_common(self, name: str, value: str) -> bool:
        """Whether the first rank to give this name a value gave it the same. Nobody waits for another."""
        return self.world_size == 1 or self._store.compare_set(name, "", value) == value.encode()

    def all_sign(self, name: str, seconds: float) -> bool:
        try:
            if self.world_size > 1:
                self._store.wait([f"{name}/{rank}" for rank in range(self.world_size)], timedelta(seconds=seconds))
        except dist.DistError:
            return False
        return True

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        if self.world_size == 1:
            return [value]
        data = json.dumps(value).encode()
        size = self._maximum(len(data))
        ours = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        everyones = [torch.empty_like(ours) for _ in range(self.world_size)]
        self._work = self._group.allgather([everyones], [ours])
        self._work.wait()
        return [json.loads(theirs.numpy().tobytes()) for theirs in everyones]
