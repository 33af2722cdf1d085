"""The files of one sbatch script, which serves one run or an array of them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hydra_launch.runs.files import read_json
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import Launch


@dataclass(frozen=True)
class Submission:
    """Slurm reports each job's script, so a job is known by that path even if sbatch's answer was lost."""

    path: Path

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def trainer(self) -> Path:
        return self.path / "trainer.pkl"

    @property
    def runs_file(self) -> Path:
        return self.path / "runs.json"

    @property
    def jobs_file(self) -> Path:
        """Written when the submitter is done: the job id of each run that Slurm took."""
        return self.path / "jobs.json"

    @cached_property
    def runs(self) -> list[RunFolder]:
        """By array index."""
        return [RunFolder(Path(path)) for path in read_json(self.runs_file) or []]

    @cached_property
    def job_ids(self) -> list[str] | None:
        return read_json(self.jobs_file)

    def made(self, launch: Launch | None) -> bool:
        return launch is not None and launch.submission == str(self.path)

    def log(self, job_id: str) -> Path:
        return self.path / f"{job_id}_0_log.out"

    @property
    def launcher(self) -> Path:
        """A copy of this package, which the jobs run whatever is installed by then."""
        return self.path / "hydra_launch"

    def unsettled(self, job_id: str, restarts: int) -> Path:
        """Names the attempt after which one allocation still owes a move. The script makes it, if this is left."""
        return self.path / f"{job_id}.{restarts}.running"

    def failure(self, job_id: str) -> Path:
        """Where the script says why it could not start the supervisors."""
        return self.path / f"{job_id}.failed"
