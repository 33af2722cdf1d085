"""What RUN stands for: a run's folder, a sweep's folder or a job id."""

import re
from pathlib import Path

from hydra_launch.errors import UsageError
from hydra_launch.runs.files import names_in
from hydra_launch.runs.folder import OUTPUTS, RunFolder, SweepFolder, find_runs
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import jobs
from hydra_launch.slurm.commands import SlurmError

Folder = RunFolder | SweepFolder


def runs_of(folder: Folder) -> list[RunFolder]:
    return folder.runs() if isinstance(folder, SweepFolder) else [folder]


def lookup(name: str) -> list[Folder]:
    path = Path(name).expanduser()
    if path.is_dir():
        found = find_runs(path.resolve())
    elif re.fullmatch(r"\d+(_\d+)?", name):
        found = list(_in_queue(name) or _in_outputs(name))
    else:
        raise UsageError(f"'{name}' is neither a folder nor a job id. `hydra-launch status` lists recent runs.")
    if not found:
        raise UsageError(
            f"there is no run in {name}."
            if path.is_dir()
            else f"job {name} is not a run in Slurm's queue or under {OUTPUTS}/."
        )
    return found


def lookup_one(name: str) -> Folder:
    """An array's id stands for its sweep."""
    found = lookup(name)
    if len(found) == 1:
        return found[0]
    sweeps = {SweepFolder(folder.path.parent) for folder in found}
    if len(sweeps) == 1 and (sweep := sweeps.pop()).exists():
        return sweep
    raise UsageError(f"{name} holds {len(found)} runs. Name one, such as {found[-1].path}.")


def _in_queue(job_id: str) -> list[RunFolder]:
    try:
        found = jobs.find(job_id)
    except SlurmError:
        return []
    runs = {script: Submission(Path(script).parent).runs for script in {job.script for job in found}}
    return [runs[job.script][job.index] for job in sorted(found, key=lambda job: job.index) if runs[job.script]]


def _in_outputs(job_id: str) -> list[RunFolder]:
    def matches(known: str | None) -> bool:
        return known is not None and job_id in (known, known.partition("_")[0])

    folders = find_runs(OUTPUTS.resolve())
    homes = (RunFolder(folder.path).submissions for folder in folders)
    submissions = [Submission(home / name) for home in homes for name in names_in(home)]
    found = [s.runs[index] for s in submissions for index, known in enumerate(s.job_ids or []) if matches(known)]
    # A successor's id is known only to the attempts that it ran.
    return found or [
        run for folder in folders for run in runs_of(folder) if any(matches(a.job_id) for a in History.of(run).attempts)
    ]
