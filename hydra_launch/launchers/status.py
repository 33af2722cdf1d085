"""Where runs stand, from their folders and a fixed number of questions to Slurm."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from hydra_launch.runs.attempt import Cause, Move
from hydra_launch.runs.files import tail
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import jobs
from hydra_launch.slurm.commands import SlurmError

_SILENCE = 60  # seconds after which a run on another machine counts as gone


class State(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"  # unfinished, with nothing queued


@dataclass(frozen=True)
class Status:
    history: History
    state: State
    job_id: str | None = None
    error: str | None = None
    traceback: str = ""
    queued: tuple[str, ...] = ()  # its jobs that Slurm still has

    @property
    def run(self) -> RunFolder:
        return self.history.run

    @property
    def is_live(self) -> bool:
        return self.state in (State.PENDING, State.RUNNING)

    @property
    def result(self) -> Any:
        return self.history.attempts[-1].result if self.state is State.COMPLETED else None

    @property
    def metrics(self) -> dict[str, Any]:
        return {name: value for attempt in self.history.attempts for name, value in attempt.metrics.items()}

    def score(self, key: str | None) -> float | None:
        """The result's value for a key, or else the latest metric's. None unless it is a finite number."""
        found = self.result
        if key and not isinstance(found, int | float):
            found = (self.metrics | (found if isinstance(found, dict) else {})).get(key)
        elif key:
            found = self.metrics.get(key, found)
        return found if isinstance(found, int | float) and math.isfinite(found) else None


def statuses(runs: Sequence[RunFolder], *, must_know: bool = True) -> list[Status]:
    """Without `must_know`, a Slurm that does not answer leaves its runs as their folders show them."""
    histories = [History.of(run) for run in runs]
    users = {h.launch.user for h in histories if h.launch and h.launch.submission and not h.outcome}
    queue: dict[tuple[str, int], list[jobs.Job]] | None = {}
    try:
        for job in jobs.queue(users) if users else ():
            queue.setdefault((job.script, job.index), []).append(job)  # type: ignore[union-attr]
    except SlurmError:
        if must_know:
            raise
        queue = None
    submission = cache(lambda path: Submission(Path(path)))
    # A point that waits in a local sweep is alive while another of that sweep is.
    heard = {history.launch: history.last_heard for history in sorted(histories, key=lambda h: h.last_heard)}
    found = [_status(history, queue, submission, heard[history.launch]) for history in histories]
    forgotten = [
        status.job_id for status in found if status.state is State.STOPPED and status.job_id and not status.error
    ]
    accounted = jobs.accounted(forgotten) if forgotten else {}
    return [
        _ended_by_slurm(status.history, accounted[status.job_id])
        if status.job_id in accounted and not status.error and status.state is State.STOPPED
        else status
        for status in found
    ]


def tally(found: Sequence[Status]) -> str:
    return ", ".join(f"{count} {state.value}" for state, count in Counter(status.state for status in found).items())


def _status(
    history: History, queue: dict[tuple[str, int], list[jobs.Job]] | None, submission_at: Any, heard: float
) -> Status:
    launch, last = history.launch, history.recent[-1] if history.recent else None
    if history.outcome or launch is None:
        return _concluded(history)
    under_way = State.RUNNING if last and last.move in (None, Move.RESTART) else State.PENDING
    if not launch.submission:
        alive = launch.is_alive()
        if alive is None:
            alive = time.time() - heard < _SILENCE
        if alive and not (history.cancelled and not last):
            return Status(history, under_way)
        return _gone(history, None)

    submission: Submission = submission_at(launch.submission)
    ids = submission.job_ids
    job_id = last.job_id if last else ids[launch.index] if ids and launch.index < len(ids) else None
    if queue is None:
        return Status(history, under_way, job_id, "Slurm did not answer, so this may be out of date")
    known = sorted(queue.get((str(submission.script), launch.index), []), key=lambda job: int(job.id.partition("_")[0]))
    if live := [job for job in known if not job.is_over]:
        job = live[0]
        state = (
            State.RUNNING
            if job.is_running or (job.state == "COMPLETING" and under_way is State.RUNNING)
            else State.PENDING
        )
        return Status(history, state, job.id, queued=tuple(job.id for job in live))
    if ids is None and not known and launch.is_alive():  # it is being submitted at this moment
        return Status(history, State.PENDING)
    job_id = known[-1].id if known else job_id
    if job_id and (why := tail(submission.failure(job_id)).strip()):
        log = tail(submission.log(job_id), limit=4000)
        words = [line for line in log.splitlines() if line.strip() and not line.startswith(("srun:", "submitit "))]
        return Status(history, State.FAILED, job_id, ": ".join([why, *words[-1:]]), log)
    return _ended_by_slurm(history, known[-1]) if known else _gone(history, job_id)


def _concluded(history: History) -> Status:
    last = history.outcome
    if last is None or last.ending is None:
        return _gone(history, None)
    if last.move is Move.FAIL:
        return Status(history, State.FAILED, last.job_id, f"{last.ending} ({last.reason})", last.ending.traceback)
    states = {Cause.COMPLETED: State.COMPLETED, Cause.CANCELLED: State.CANCELLED}
    return Status(history, states.get(last.ending.cause, State.STOPPED), last.job_id)


def _gone(history: History, job_id: str | None) -> Status:
    """Nothing runs or waits, and no outcome was recorded."""
    history.refresh()  # it may have been, while we asked
    if history.outcome:
        return _concluded(history)
    ending = history.recent[-1].ending if history.recent else None
    cancelled = history.cancelled or (ending and ending.cause is Cause.CANCELLED)
    return Status(history, State.CANCELLED if cancelled else State.STOPPED, job_id)


def _ended_by_slurm(history: History, job: jobs.Job) -> Status:
    status = _gone(history, job.id)
    if status.state is not State.STOPPED or history.outcome or not job.is_over:
        return status
    if job.state == "CANCELLED":
        return Status(history, State.CANCELLED, job.id)
    return Status(
        history, State.FAILED if job.state == "FAILED" else State.STOPPED, job.id, f"Slurm ended the job as {job.state}"
    )
