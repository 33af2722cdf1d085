"""A checkpoint's `manifest.json`. This is a permanent format: see docs/checkpoints.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from hydra_launch.errors import UsageError
from hydra_launch.runs.checkpoints import MANIFEST
from hydra_launch.runs.files import read_json

FORMAT = 2


@dataclass(frozen=True)
class ResumePoint:
    """What the manifest of a `step-N` says besides."""

    final: bool = False  # whether it was taken after the loops
    ran_out: bool = False  # whether they had run to their end
    metrics_bytes: int = 0  # how much of metrics.jsonl belongs to it


@dataclass(frozen=True)
class BestScore:
    """What the manifest of a `best-N` says besides."""

    score: float


Purpose = ResumePoint | BestScore


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    purpose: Purpose
    files: dict[str, str]  # the checksum of each
    owners: dict[str, int]  # for each tensor that is equal on all ranks, the rank whose file holds it
    apart: list[str]  # the tracked names whose parts no other number of ranks could take

    def to_bytes(self) -> bytes:
        fields = {
            "format": FORMAT,
            "step": self.step,
            "world_size": self.world_size,
            **vars(self.purpose),
            "files": self.files,
            "owners": self.owners,
            "apart": self.apart,
        }
        return json.dumps(fields | {"checksum": _checksum(fields)}).encode()

    @staticmethod
    def of(checkpoint: Path) -> "Manifest | None":
        """None if it is missing or altered."""
        fields = read_json(checkpoint / MANIFEST)
        if not isinstance(fields, dict):
            return None
        stated = fields.pop("checksum", None)
        if stated != _checksum(fields):
            return None
        if fields["format"] > FORMAT:
            raise UsageError(f"{checkpoint} was written by a newer hydra_launch. Upgrade to open it.")
        purpose: Purpose
        if "score" in fields:
            purpose = BestScore(fields["score"])
        else:
            purpose = ResumePoint(fields["final"], fields["ran_out"], fields["metrics_bytes"])
        apart = fields.get("apart", [])  # which format 1 lacks
        return Manifest(fields["step"], fields["world_size"], purpose, fields["files"], fields["owners"], apart)


def files_of(rank: int) -> tuple[str, str, str]:
    """The names of its index, its tensors, and its frozen tensors if it has any."""
    return f"rank-{rank}.json", f"rank-{rank}.safetensors", f"rank-{rank}.frozen.safetensors"


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
