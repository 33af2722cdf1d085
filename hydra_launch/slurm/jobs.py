"""Jobs: submitting them, asking after them, requeueing and cancelling them."""

import contextlib
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra_launch.slurm.commands import NoAnswer, SlurmError, run, run_once

_OVER = (
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "PREEMPTED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
)
_SOON = 3  # seconds; a start within the second of its requeue fails a job
_FIELDS = ("JobArrayID", "State", "StartTime", "EndTime", "PreemptTime", "RestartCnt", "Reason", "Command")


@dataclass(frozen=True)
class Job:
    id: str  # for an element of an array, ARRAY_INDEX
    state: str
    start: float | None = None
    end: float | None = None
    preempted: bool = False
    restarts: int = 0
    reason: str = ""
    script: str = ""

    @property
    def index(self) -> int:
        return int(self.id.partition("_")[2] or 0)

    @property
    def is_over(self) -> bool:
        return self.state in _OVER

    @property
    def is_running(self) -> bool:
        """Running, and not yet being ended."""
        return self.state in ("RUNNING", "SIGNALING", "CONFIGURING", "SUSPENDED", "RESIZING")


def _squeue(*selection: str) -> list[Job]:
    columns = ",".join(f"{field}:0|" for field in _FIELDS)
    lines = run("squeue", "--noheader", "--all", "--array", "--states=all", f"--Format={columns}", *selection)
    rows = (line.removesuffix("|").split("|", len(_FIELDS) - 1) for line in lines.splitlines())
    return [_job(*row) for row in rows if len(row) == len(_FIELDS)]


def _job(id: str, state: str, start: str, end: str, preempt: str, restarts: str, reason: str, script: str) -> Job:
    began, ends = (float(text) if text.isdecimal() else None for text in (start, end))
    return Job(id, state, began, ends, preempt.isdecimal(), int(restarts), reason, script)


def queue(users: Iterable[str] = ()) -> list[Job]:
    """These users' jobs (by default ours), with those that ended in the last few minutes."""
    names = ",".join(sorted(users))
    return _squeue(f"--user={names}" if names else "--me")


def find(job_id: str) -> list[Job]:
    """A job, or the elements of an array. Empty once Slurm has forgotten it."""
    try:
        return _squeue(f"--jobs={job_id}")
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise


def accounted(job_ids: Iterable[str]) -> dict[str, Job]:
    """How forgotten jobs ended, where the site keeps accounts."""
    arrays = ",".join({job_id.partition("_")[0] for job_id in job_ids})
    try:
        lines = run_once(
            "sacct", "--noheader", "--allocations", "--parsable2", "--format=JobID,State", f"--jobs={arrays}"
        )
    except SlurmError:
        return {}
    rows = (line.split("|") for line in lines.splitlines() if "|" in line)
    return {job_id: Job(job_id, state.split()[0]) for job_id, state in rows}


def submit(script: Path, *options: str, index: int = 0, besides: Sequence[str] = ()) -> str:
    """Submits a script once, even if sbatch gives no answer, and returns the id of the job or array.

    `index` is one of the array elements asked for, and `besides` are earlier jobs that ran it.
    """
    pauses = [5, 2, 0.5]
    while True:
        try:
            return re.findall(r"^(\d+)(?:;\S+)?$", run_once("sbatch", "--parsable", *options, str(script)), re.M)[-1]
        except NoAnswer:
            if not pauses:
                raise
            time.sleep(pauses.pop())
            for job in queue():
                if job.script == str(script) and job.index == index and job.id not in besides:
                    return job.id.partition("_")[0]


def objection(script: Path, *options: str) -> str | None:
    """Why Slurm would refuse a script, if it would."""
    try:
        run("sbatch", "--test-only", *options, str(script))
    except SlurmError as error:
        return str(error)
    return None


def is_submit_limit(words: object) -> bool:
    return bool(re.search(r"MaxSubmit|GrpSubmit|SubmitJob", str(words)))


def cancel(job_ids: Sequence[str]) -> None:
    run("scancel", "--quiet", *job_ids)


def requeue(job_id: str, *, even_if_ending: bool = False) -> None:
    # A plain requeue would bring a cancelled job back to life.
    run("scontrol", "requeue", *([] if even_if_ending else ["Incomplete"]), job_id)
    _start_in(job_id, _SOON)  # at once: see `hurry`


def hurry(job: Job, seconds: int = _SOON) -> None:
    """Shortens the two minutes that a requeued job waits. If it takes longer to exit, the full wait applies.

    A pass of the backfill scheduler clears a requeued job's start time. An update after that would erase the
    allocation that has just ended from Slurm's accounts, so the job then waits as long as it must.
    """
    if job.start and job.start <= time.time() + 1:
        _start_in(job.id, seconds)


def _start_in(job_id: str, seconds: int) -> None:
    with contextlib.suppress(SlurmError):
        run_once("scontrol", "update", f"JobId={job_id}", f"StartTime=now+{seconds}")


def exclude(job_id: str, nodes: str) -> None:
    """Replaces the exclusions of a job that has been requeued."""
    run("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={nodes}")
