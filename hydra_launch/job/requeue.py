"""A job's way back into the queue: a requeue, or else one successor.

The leader takes it. If the leader cannot, a supervisor on another node does, or else the batch script, through `main`.
"""

import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from hydra_launch.config.profile import Profile
from hydra_launch.config.settings import read_settings
from hydra_launch.job.own_job import OwnJob
from hydra_launch.runs.attempt import Cause
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import jobs
from hydra_launch.slurm.commands import NoAnswer, SlurmError
from hydra_launch.slurm.jobs import Job

_ASK_AGAIN_AFTER = 2  # seconds


class WayBack:
    def __init__(self, job: OwnJob, submission: Submission, profile: Profile, history: History) -> None:
        self._job, self._submission, self._profile, self._history = job, submission, profile, history
        self.successor: str | None = None

    def take(self, after_attempt: int, bad_nodes: Sequence[str] = ()) -> None:
        """Waits for a controller that is down: to leave now would lose the job, and nobody else can have its GPUs."""
        while True:
            try:
                return self.try_once(after_attempt, bad_nodes)
            except NoAnswer:
                time.sleep(_ASK_AGAIN_AFTER)

    def try_once(self, after_attempt: int, bad_nodes: Sequence[str] = ()) -> None:
        """Safe to call again. Does nothing for a job that was cancelled, or a run that has gone on without us."""
        if self.successor or not self._is_owed(after_attempt):
            return
        job, is_hurried = self._job.look_up(), False
        if job and not self._job.was_requeued(job) and (job.is_running or job.reason == "TimeLimit"):
            is_hurried = self._requeue(job)
            job = self._job.look_up()
        if job is None:
            return
        if not self._job.was_requeued(job):
            if self._job.why_it_ends(job) is not Cause.CANCELLED:
                self._submit_successor(job, self._exclusions(bad_nodes))
        elif not (job.is_running or job.is_over):
            if not is_hurried:
                jobs.hurry(job)
            with contextlib.suppress(SlurmError):
                if excluded := self._exclusions(bad_nodes):
                    jobs.exclude(job.id, excluded)

    def _is_owed(self, after_attempt: int) -> bool:
        history = self._history
        with contextlib.suppress(OSError):  # a file server that is away must not cost the job
            history.refresh()
        is_over = history.outcome or history.cancelled
        return self._submission.made(history.launch) and len(history.attempts) == after_attempt and not is_over

    def _requeue(self, job: Job) -> bool:
        try:
            jobs.requeue(job.id, even_if_ending=not job.is_running)
        except NoAnswer:
            raise
        except SlurmError as error:
            print(f"Slurm did not requeue the job: {error}")
            return False
        return True

    def _submit_successor(self, job: Job, excluded: str | None) -> None:
        script = self._submission.script
        family = [other for other in jobs.queue() if (other.script, other.index) == (str(script), job.index)]
        if waiting := [other.id for other in family if other.state == "PENDING" and other.id != job.id]:
            self.successor = waiting[0]
        else:
            options = [*self._same_element(), f"--dependency=afterany:{job.id}"]
            options += [f"--exclude={excluded}"] if excluded else []
            self.successor = jobs.submit(script, *options, index=job.index, besides=[other.id for other in family])
        print(f"Job {self.successor} continues this run.")

    def _same_element(self) -> list[str]:
        return [] if self._job.array_index is None else [f"--array={self._job.array_index}"]

    def _exclusions(self, bad_nodes: Sequence[str]) -> str | None:
        """The user's own, and as many of the latest bad nodes as leave the job schedulable."""
        endings = [attempt.ending for attempt in self._history.recent if attempt.ending]
        blamed = [ending.node for ending in endings if ending.node and ending.cause in (Cause.BAD_GPU, Cause.NODE_LOST)]
        bad = list(dict.fromkeys([*blamed, *bad_nodes]))
        own = [str(nodes)] if (nodes := self._profile.option("exclude")) else []
        for first in range(len(bad)):
            excluded = ",".join([*own, *bad[first:]])
            words = jobs.objection(self._submission.script, *self._same_element(), f"--exclude={excluded}")
            if not words or jobs.is_submit_limit(words):
                return excluded
        return None


def main() -> None:
    """The batch script calls this if the supervisors ended without making their move."""
    submission, job = Submission(Path(sys.argv[1])), OwnJob.from_environment()
    run = submission.runs[job.array_index or 0]
    profile = read_settings(run.load_config()).profile
    assert profile
    marker = submission.unsettled(job.id, job.restarts)
    WayBack(job, submission, profile, History.of(run)).take(after_attempt=int(marker.read_text()))
    marker.unlink()
