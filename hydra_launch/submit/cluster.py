"""Submits a plan's runs to Slurm, as few arrays as their resources allow."""

import hashlib
import os
import re
import shutil
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from hydra_launch.config.layout import BUNDLED, PACKAGE
from hydra_launch.config.points import Point
from hydra_launch.config.profile import Profile
from hydra_launch.errors import UsageError
from hydra_launch.job.trainer import Trainer
from hydra_launch.runs.files import names_in, write_json, write_text
from hydra_launch.runs.folder import OUTPUTS, RunFolder
from hydra_launch.runs.history import Launch
from hydra_launch.runs.permissions import restrict
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import jobs
from hydra_launch.slurm.cluster import max_array_size
from hydra_launch.slurm.commands import NoAnswer, SlurmError
from hydra_launch.submit import folders
from hydra_launch.submit.batch_script import BatchScript
from hydra_launch.submit.plan import Plan, Planned, program_of

# Slurm's words, and the keys that they point to.
_ADVICE = {
    "partition": "slurm.partition",
    "account": "slurm.account",
    "qos": "slurm.qos",
    "time limit": "slurm.timeout",
    "memory": "slurm.mem",
    "feature": "slurm.constraint",
    "node count": "num_machines",
    "node name": "slurm.exclude_node",
    "gres|node configuration|processors": "num_gpus, num_machines, slurm.gpu_type, slurm.cpus_per_task or slurm.mem",
}


@dataclass(frozen=True)
class Batch:
    """Runs that share one script."""

    submission: Submission
    profile: Profile
    runs: list[Planned]
    script: str


def batches(plan: Plan, *, dry: bool = False) -> list[Batch]:
    groups: dict[Profile, list[Planned]] = defaultdict(list)
    for planned in plan.runs:
        if profile := planned.point.settings.profile:
            groups[profile].append(planned)
    has_slurm = bool(shutil.which("sbatch"))
    if groups and not (has_slurm or dry):
        raise UsageError("sbatch is not on PATH. Run this on a login node, or leave out +slurm to train here.")
    largest = max_array_size() if has_slurm and any(len(runs) > 1 for runs in groups.values()) else len(plan.runs)

    found: list[Batch] = []
    for profile, runs in groups.items():
        parent = _parent(plan, profile)
        earlier = max((int(name) for name in names_in(parent) if name.isdecimal()), default=0)
        for start in range(0, len(runs), largest):
            submission, part = Submission(parent / str(earlier + len(found) + 1)), runs[start : start + largest]
            script = BatchScript(submission, profile, _job_name(plan, part[0].point), len(part), plan.cwd)
            found.append(Batch(submission, profile, part, script.text))
    return found


def _job_name(plan: Plan, point: Point) -> str:
    """What it runs, and then the nearest part of its folder's path that is more than a date."""
    program = program_of(point)
    names = (name for name in reversed(plan.root.parts[-3:]) if not re.search(r"\d\d-\d\d-\d\d", name))
    name = next(names, "")
    if name in ("", "default", OUTPUTS.name, "multirun", "runs", "multiruns"):
        return program
    return name if program in name else f"{program}:{name}"


def _parent(plan: Plan, profile: Profile) -> Path:
    parent = RunFolder(plan.root).submissions
    if profile.job_dir:
        unique = hashlib.sha256(bytes(plan.root)).hexdigest()[:8]
        parent = (plan.cwd / Path(profile.job_dir).expanduser()).resolve() / f"{plan.root.name}-{unique}"
    if re.search(r"[%\\\n]", str(parent)):
        raise UsageError(
            f"Slurm cannot write its log under {parent}, for the % or \\ in it. Set slurm.job_dir to another folder."
        )
    return parent


def check(text: str) -> None:
    """Raises what sbatch would say to a script."""
    with tempfile.NamedTemporaryFile("w", suffix=".sh", encoding="utf-8") as script:
        script.write(text)
        script.flush()
        words = jobs.objection(Path(script.name))
    if words and not jobs.is_submit_limit(words):
        raise refusal(words)


def refusal(words: str) -> folders.Refused:
    said = "; ".join(
        re.sub(r"^sbatch: (error: )?", "", line) for line in words.splitlines() if not line.startswith("Try ")
    )
    if option := re.search(r"option '--([\w-]+)|Invalid --([\w-]+)", words):
        keys = f"slurm.{(option[1] or option[2]).replace('-', '_')}"
    else:
        keys = next((keys for clue, keys in _ADVICE.items() if re.search(clue, words, re.IGNORECASE)), "the profile")
    return folders.Refused(f"Slurm refused the job: {said}\nCheck {keys}.")


def submit(all_batches: list[Batch]) -> tuple[list[str], str | None]:
    """The job id of each run that Slurm took, and its words if a submit limit kept the rest out."""
    job_ids: list[str] = []
    for batch in all_batches:
        submission = batch.submission
        submission.path.mkdir(parents=True)
        if any(planned.point.has_secret for planned in batch.runs):  # `job_dir` lies outside the run's folder
            restrict(submission.path, 0o700)
        _copy_this_package(submission.launcher)
        write_text(submission.script, batch.script)
        write_json(submission.runs_file, [str(planned.run.path) for planned in batch.runs])
        Trainer(submission.path).checkpoint().dump(submission.trainer)
        for index, planned in enumerate(batch.runs):
            folders.claim(planned, Launch.by_this_process(str(submission.path), index))
        taken: list[str] = []
        try:
            limit = _send(batch, taken)
        except SlurmError as error:
            if job_ids or taken or isinstance(error, NoAnswer):
                raise UsageError(
                    f"{error}\nNothing is lost: the same command, or `resume`, submits what is left."
                ) from error
            raise refusal(str(error)) from error
        finally:
            write_json(submission.jobs_file, taken)
        job_ids += taken
        if limit:
            return job_ids, limit
    return job_ids, None


def _copy_this_package(copy: Path) -> None:
    """So that a job which waits or is requeued survives an upgrade, or an edit in a checkout."""
    folders = {PACKAGE: copy, **{BUNDLED / name: copy / "bundled" / name for name in ("configs", "projects")}}
    for original, target in folders.items():
        for folder, subfolders, files in os.walk(original):
            subfolders[:] = [name for name in subfolders if name not in ("__pycache__", "bundled")]
            (place := target / os.path.relpath(folder, original)).mkdir(parents=True, exist_ok=True)
            for name in files:
                shutil.copyfile(f"{folder}/{name}", f"{place}/{name}")


def _send(batch: Batch, taken: list[str]) -> str | None:
    """Slurm refuses an array whole, so under a submit limit ever smaller parts are offered."""
    script, size = batch.submission.script, len(batch.runs)
    while (first := len(taken)) < len(batch.runs):
        size = min(size, len(batch.runs) - first)
        throttle = f"%{batch.profile.array_parallelism}" if batch.profile.array_parallelism else ""
        part = [f"--array={first}-{first + size - 1}{throttle}"] if size < len(batch.runs) else []
        try:
            job_id = jobs.submit(script, *part, index=first)
        except SlurmError as error:
            if not jobs.is_submit_limit(error):
                raise
            if size == 1:
                return str(error).splitlines()[0].removeprefix("sbatch: error: ")
            size //= 2
        else:
            taken += [f"{job_id}_{index}" for index in range(first, first + size)] if len(batch.runs) > 1 else [job_id]
    return None
