"""Every path of a run or a sweep. Nothing else joins these names."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hydra_launch.config.yaml_files import read_plain
from hydra_launch.errors import UsageError
from hydra_launch.runs.files import names_in, read_json, write_json

FORMAT = 1
OUTPUTS = Path("outputs")


@dataclass(frozen=True)
class Record:
    """`run.json`: how a run came to be."""

    format: int
    command: list[str]
    cwd: str
    created: float
    overrides: list[str]
    swept: list[str]
    objective: str | None
    expressions: dict[str, str]  # what each frozen value of the config was written as
    code: str  # the snapshot, relative to the run
    git: dict[str, Any] | None
    hydra: dict[str, Any]
    types: dict[str, str]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def exists(self) -> bool:
        return self.record_file.exists()

    @cached_property
    def record(self) -> Record:
        fields = read_json(self.record_file)
        if fields is None:
            raise UsageError(f"{self.record_file} is missing or damaged.")
        if fields["format"] > FORMAT:
            raise UsageError(f"{self.path} was written by a newer hydra_launch. Upgrade to open it.")
        return Record(**fields)

    def write_record(self, record: Record) -> None:
        write_json(self.record_file, vars(record))
        vars(self)["record"] = record

    @property
    def id(self) -> str:
        """The same on every rank and attempt, and another for every run."""
        return hashlib.sha256(f"{self.path.name}{self.record.created}".encode()).hexdigest()[:16]

    def load_config(self) -> DictConfig:
        return OmegaConf.create(read_plain(self.config))

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def late_values(self) -> Path:
        """What resolvers gave that only the entry's own module registers."""
        return self.path / "resolved.json"

    @property
    def code(self) -> Path:
        return (self.path / self.record.code).resolve()

    @property
    def events(self) -> Path:
        return self.path / "events"

    @property
    def saves(self) -> Path:
        return self.events / "checkpoints.jsonl"

    @property
    def progress(self) -> Path:
        return self.path / "progress.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def lightning(self) -> Path:
        return self.path / "lightning"

    @property
    def huggingface(self) -> Path:
        return self.path / "huggingface"

    @property
    def checkpoint_folders(self) -> tuple[Path, ...]:
        """Those in which this package commits and prunes checkpoints."""
        return self.checkpoints, self.lightning

    @property
    def submissions(self) -> Path:
        return self.path / "slurm"

    @property
    def unfinished_launch(self) -> Path:
        """There while a command creates and submits runs here, and so afterwards if it was killed."""
        return self.path / ".launching.json"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations"

    @property
    def rendezvous(self) -> Path:
        return self.path / ".rendezvous"

    @property
    def launcher_log(self) -> Path:
        return self.path / "logs" / "launcher.log"

    def rank_log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def trace(self, rank: int) -> Path:
        """Written only during a drill."""
        return self.path / f"trace-{rank}.jsonl"


@dataclass(frozen=True)
class SweepFolder:
    """Holds a folder for each point, and what they share."""

    path: Path

    def exists(self) -> bool:
        return self.marker.exists()

    @property
    def marker(self) -> Path:
        return self.path / "sweep.json"

    @property
    def code(self) -> Path | None:
        """The snapshot that new points take."""
        marker = read_json(self.marker)
        return self.path / marker["code"] if marker else None

    def runs(self) -> list[RunFolder]:
        runs = (RunFolder(self.path / name) for name in names_in(self.path))
        return [run for run in runs if run.exists()]


def find_runs(folder: Path, depth: int = 3) -> list[RunFolder | SweepFolder]:
    """The runs and sweeps at or below a folder."""
    for found in (RunFolder(folder), SweepFolder(folder)):
        if found.exists():
            return [found]
    return [found for name in names_in(folder) for found in find_runs(folder / name, depth - 1)] if depth else []
