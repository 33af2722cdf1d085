"""Weights that do not change lie in a file of their own, which is written once and linked into later checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from hydra_launch.checkpoint.digests import digest

_WORTH_A_FILE = 2**20  # bytes


@dataclass(frozen=True)
class FrozenFile:
    path: Path
    checksum: str
    digests: dict[str, str]  # of its tensors, by name


class Frozen:
    """Nothing but a hash tells frozen weights from an average that is updated through `.data`."""

    def __init__(self) -> None:
        self.file: FrozenFile | None = None  # in this rank's latest checkpoint
        self._last_seen: dict[str, str] = {}
        self._changing: set[str] = set()

    def adopt(self, file: FrozenFile) -> None:
        self.file, self._last_seen = file, dict(file.digests)

    def look_at(self, resting: Mapping[str, torch.Tensor]) -> None:
        """Before the training, so that the first save can tell what has changed."""
        self.unchanged(resting, digest)

    def unchanged(
        self, resting: Mapping[str, torch.Tensor], digest_of: Callable[[torch.Tensor], str]
    ) -> dict[str, str]:
        """The digests of those that belong in the file. One that has changed once is not looked at again."""
        candidates = {name: tensor for name, tensor in resting.items() if name not in self._changing}
        if not _are_worth_a_file(candidates):
            return {}
        now = {name: digest_of(tensor) for name, tensor in candidates.items()}
        self._changing |= {name for name in now if self._last_seen.get(name, now[name]) != now[name]}
        same = {name: candidates[name] for name in now if self._last_seen.get(name) == now[name]}
        self._last_seen |= now
        return {name: now[name] for name in same} if _are_worth_a_file(same) else {}

    def file_with(self, digests: dict[str, str]) -> FrozenFile | None:
        return self.file if self.file and self.file.digests == digests and self.file.path.exists() else None


def _are_worth_a_file(tensors: Mapping[str, torch.Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors.values()) >= _WORTH_A_FILE
