"""Where runs stand, from their folders and a fixed number of questions to Slurm."""

import getpass
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from hydra_launch.runs import liveness
from hydra_launch.runs.attempt import Cause, Move
from hydra_launch.runs.files import tail
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History, Launch
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import cluster, jobs
from hydra_launch.slurm.commands import SlurmError

_Queue = dict[tuple[str, int], list[jobs.Job]]  # by script and array index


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


def metric_of(objective: str) -> str:
    return objective.removeprefix("max:").removeprefix("min:")


def statuses(runs: Sequence[RunFolder], *, must_know: bool = True) -> list[Status]:
    """Without `must_know`, a Slurm that does not answer leaves its runs as their folders show them."""
    histories = [History.of(run) for run in runs]
    try:
        queue = _queue(histories)
    except SlurmError:
        if must_know:
            raise
        queue = None
    submission_at = cache(lambda path: Submission(Path(path)))
    hides_jobs_of = cache(_hides_jobs_of)

    @cache
    def is_running(launch: Launch) -> bool:
        """A point that waits in a local sweep is alive while another of that sweep is."""
        together = (history for history in histories if history.launch == launch)
        return liveness.is_alive(launch.process_is_running(), lambda: max(map(_last_heard, together)))

    def status(history: History) -> Status:
        launch = history.launch
        if history.outcome or launch is None:
            return _concluded(history)
        if launch.submission:
            return _on_slurm(history, launch, submission_at(launch.submission), queue, hides_jobs_of)
        return _on_a_machine(history, is_running(launch))

    return _with_accounts(list(map(status, histories)))


def tally(found: Sequence[Status]) -> str:
    return ", ".join(f"{count} {state.value}" for state, count in Counter(status.state for status in found).items())


def _queue(histories: list[History]) -> _Queue:
    users = {h.launch.user for h in histories if h.launch and h.launch.submission and not h.outcome}
    queue: _Queue = {}
    for job in jobs.queue(users) if users else ():
        queue.setdefault((job.script, job.index), []).append(job)
    return queue


def _with_accounts(found: list[Status]) -> list[Status]:
    """Of a job that has left the queue without a word, only Slurm's accounts can tell."""
    forgotten = {s.job_id for s in found if s.state is State.STOPPED and s.job_id and not s.error}
    accounted = {key: job for key, job in jobs.accounted(forgotten).items() if key in forgotten} if forgotten else {}
    return [_ended_by_slurm(s.history, accounted[s.job_id]) if s.job_id in accounted else s for s in found]


def _under_way(history: History) -> State:
    running = history.recent and history.recent[-1].move in (None, Move.RESTART)
    return State.RUNNING if running else State.PENDING


def _last_heard(history: History) -> float:
    """Between two attempts, and before the first, a launcher has no heartbeat but its events."""
    events = [*history.launched_at.values(), *(attempt.seen for attempt in history.recent)]
    return max([liveness.last_heartbeat(history), *events])


def _on_a_machine(history: History, launcher_is_running: bool) -> Status:
    if launcher_is_running and (history.recent or not history.cancelled):
        return Status(history, _under_way(history))
    return _gone(history, None)


def _hides_jobs_of(user: str) -> bool:
    """Whether it says nothing that a job of this user is not in the queue."""
    if user == getpass.getuser():
        return False
    try:
        return cluster.hides_others_jobs()
    except SlurmError:
        return True


def _on_slurm(
    history: History, launch: Launch, submission: Submission, queue: _Queue | None, hides_jobs_of: Callable[[str], bool]
) -> Status:
    ids, under_way = submission.job_ids, _under_way(history)
    first_id = ids[launch.index] if ids and launch.index < len(ids) else None
    job_id = history.recent[-1].job_id if history.recent else first_id
    if queue is None:
        return Status(history, under_way, job_id, "Slurm did not answer, so this may be out of date")
    known = sorted(queue.get((str(submission.script), launch.index), []), key=lambda job: int(job.id.partition("_")[0]))
    if live := [job for job in known if not job.is_over]:
        job = live[0]
        state = State.RUNNING if job.is_running else under_way if job.state == "COMPLETING" else State.PENDING
        return Status(history, state, job.id, _hold_on(job), queued=tuple(job.id for job in live))
    if ids is None and not known and launch.process_is_running():  # it is being submitted at this moment
        return Status(history, State.PENDING)
    if liveness.is_alive(False if known else None, lambda: liveness.last_heartbeat(history)):
        return Status(history, State.RUNNING, job_id)
    job_id = known[-1].id if known else job_id
    if job_id and (why := tail(submission.failure(job_id)).strip()):
        log = tail(submission.log(job_id), limit=4000)
        words = [line for line in log.splitlines() if line.strip() and not line.startswith(("srun:", "submitit "))]
        return Status(history, State.FAILED, job_id, ": ".join([why, *words[-1:]]), log)
    if known:
        return _ended_by_slurm(history, known[-1])
    status = _gone(history, job_id)
    if status.state is State.STOPPED and job_id and not history.outcome and hides_jobs_of(launch.user):
        advice = f"Slurm does not show you {launch.user}'s jobs. If this one is gone, cancel the run and resume it"
        return Status(history, State.PENDING, job_id, advice)
    return status


def _hold_on(job: jobs.Job) -> str | None:
    if "requeued held" not in job.reason.replace("_", " "):
        return None
    return f"Slurm could not launch the job, and holds it. To let it go on: scontrol release {job.id}"


def _concluded(history: History) -> Status:
    last = history.outcome
    if last is None or last.ending is None:
        return _gone(history, None)
    if last.move is Move.FAIL:
        return Status(history, State.FAILED, last.job_id, f"{last.ending}; {last.reason}", last.ending.traceback)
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
