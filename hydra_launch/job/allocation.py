"""The leader's dealings with Slurm: why a signal came, when time runs out, and how to come back."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Sequence

from hydra_launch.config.settings import Settings
from hydra_launch.runs.attempt import INTERRUPTIONS, Attempt, Cause, Ending, Move
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import cluster, jobs
from hydra_launch.slurm.commands import SlurmError
from hydra_launch.slurm.jobs import Job
from hydra_launch.supervisor.allocation import Allocation, Notice

_ASK_EVERY = 300  # seconds, in case an admin has changed the limit
_EARLY = 65  # Slurm's warning comes up to a minute before it is due
_TO_REQUEUE = 4  # seconds kept back at the end of the allocation
_KILL_WAIT = 30  # seconds that Slurm, by default, gives a job to exit


def lead_for(signal_delay: float, stop_seconds: float, allocation: float) -> float:
    """How long before the limit to stop."""
    return min(max(signal_delay, stop_seconds + 2 * _TO_REQUEUE), allocation / 2)


class SlurmAllocation(Allocation):
    job_id: str
    can_requeue = True
    heartbeat = 10.0

    def __init__(
        self,
        history: History,
        settings: Settings,
        submission: Submission,
        job_id: str,
        restarts: int,
        nodes: Sequence[str],
    ) -> None:
        super().__init__(history)
        assert settings.profile
        self.job_id, self._restarts, self._nodes = job_id, restarts, nodes
        self._settings, self._profile, self._submission = settings, settings.profile, submission
        self._job: Job | None = None  # as last seen running
        self._asked = 0.0
        self._warned = False
        self._successor: str | None = None
        self._ask()
        self.began = (self._job and self._job.start) or self.began

    def admits(self) -> bool:
        launch, last = self.history.launch, self.history.attempts[-1] if self.history.attempts else None
        if self.history.cancelled or not launch or launch.submission != str(self._submission.path):
            return False
        # A submission whose answer was lost may have been made twice.
        if last and last.job_id not in (None, self.job_id) and last.move in (None, Move.RESTART):
            with contextlib.suppress(SlurmError):
                if any(job.is_running for job in jobs.find(str(last.job_id))):
                    return False
        return True

    def on_start(self) -> None:
        self._submission.unsettled(self.job_id).touch()

    def lost_ending(self, attempt: Attempt) -> Ending:
        return self._lost_node(attempt.nodes) or super().lost_ending(attempt)

    def on_signal(self, number: int) -> Notice | None:
        if number == signal.SIGINT:
            return super().on_signal(number)
        job = self._ask()
        if job and (notice := self._explain(job)):
            return notice
        if number == signal.SIGUSR2 and self._left() <= self._profile.warning_lead + _EARLY:
            self._warned = True
            # Obeying a warning that comes as the job starts would requeue it for ever. `on_tick` stops it later.
            return None if self._left() > self._allocation() / 2 else Notice(Ending(Cause.TIME_LIMIT), self._deadline())
        return Notice(Ending(Cause.SIGNALLED, signal.Signals(number).name), self._deadline())

    def on_tick(self, attempt: Attempt) -> Notice | None:
        lead = lead_for(self._profile.signal_delay, attempt.stop_seconds, self._allocation())
        if self._left() <= lead or time.time() - self._asked > _ASK_EVERY:
            self._ask()
        # Notice of preemption may have come before there was a supervisor to hear it.
        if self._job and self._job.preempted:
            return Notice(Ending(Cause.PREEMPTED), self._deadline())
        return Notice(Ending(Cause.TIME_LIMIT), self._deadline()) if self._left() <= lead else None

    def on_ending(self, ending: Ending) -> Ending:
        """Ranks may die of a signal before it reaches the leader, and a cancellation may follow any notice."""
        is_script = self._settings.entry is None
        if ending.cause is Cause.COMPLETED and not is_script:
            return ending
        job = self._ask()
        notice = self._explain(job) if job else None
        if notice and (
            notice.ending.cause is Cause.CANCELLED
            or ending.cause not in (Cause.NODE_LOST, Cause.BAD_GPU, Cause.TIME_LIMIT)
        ):
            return notice.ending
        if self._warned and is_script and ending.cause not in INTERRUPTIONS and ending.cause is not Cause.CANCELLED:
            return Ending(Cause.TIME_LIMIT)
        if ending.cause is Cause.NODE_LOST and not ending.node and ending.rank is not None:
            return dataclasses.replace(ending, node=self._nodes[ending.rank // self._settings.num_gpus])
        return ending

    def leave(self, move: Move) -> None:
        if move is Move.REQUEUE:
            try:
                self._come_back()
            except SlurmError as error:
                print(f"Leaving the requeue to the job's script: {error}")
                return
        self._submission.unsettled(self.job_id).unlink(missing_ok=True)
        if move is Move.STOP:
            jobs.cancel([self.job_id, *filter(None, [self._successor])])

    def _ask(self) -> Job | None:
        self._asked = time.time()
        try:
            job = next(iter(jobs.find(self.job_id)), None)
        except SlurmError:
            return None
        if job and job.is_running:
            self._job = job
        return job

    def _left(self) -> float:
        return self._deadline() + _TO_REQUEUE - time.time()

    def _allocation(self) -> float:
        return self._deadline() + _TO_REQUEUE - self.began

    def _deadline(self) -> float:
        return ((self._job and self._job.end) or self.began + (self._profile.time_limit or 1e9)) - _TO_REQUEUE

    def _cause(self, job: Job) -> Cause | None:
        """Every cause sends the same signals. Only the job's record tells them apart."""
        self.history.refresh()
        if self.history.cancelled:
            return Cause.CANCELLED
        if job.is_running:
            return Cause.PREEMPTED if job.preempted else None
        if job.restarts > self._restarts:
            return Cause.PREEMPTED if job.preempted or (self._job and self._job.preempted) else Cause.REQUEUED
        if job.reason == "TimeLimit":
            return Cause.TIME_LIMIT
        if job.reason == "NodeDown" or job.state == "NODE_FAIL":
            return Cause.NODE_LOST
        # A preempted job that ends before its grace is up was cancelled by somebody.
        in_grace = self._job and self._job.preempted and (job.end or 0) < (self._job.end or 0)
        return Cause.PREEMPTED if job.preempted and not in_grace else Cause.CANCELLED

    def _explain(self, job: Job) -> Notice | None:
        if (cause := self._cause(job)) is None:
            return None
        if job.is_running:
            return Notice(Ending(cause), self._deadline())
        if job.restarts > self._restarts:
            jobs.hurry(job, _KILL_WAIT)  # after the save, it may be too late
        lost = self._lost_node(self._nodes) if cause in (Cause.REQUEUED, Cause.NODE_LOST) else None
        if cause is not Cause.CANCELLED and job.restarts == self._restarts:
            # Slurm is ending the job for good, and its KILL may come before the save is done.
            with contextlib.suppress(SlurmError):
                self._come_back()
        return Notice(lost, deadline=0) if lost else Notice(Ending(cause))

    def _lost_node(self, nodes: Sequence[str]) -> Ending | None:
        with contextlib.suppress(SlurmError):
            for node in cluster.down(nodes) if nodes else ():
                return Ending(Cause.NODE_LOST, "Slurm has marked it down", node=node)
        return None

    def _come_back(self) -> None:
        """Requeues the job, or submits one successor. Safe to call again, and does nothing for a cancelled job."""
        if self._successor:
            return
        job, hurried = self._ask(), False
        if job is None or job.is_running or (job.reason == "TimeLimit" and job.restarts == self._restarts):
            try:
                jobs.requeue(self.job_id, even_if_ending=job is not None and not job.is_running)
                hurried = True
            except SlurmError as error:
                print(f"Slurm did not requeue the job: {error}")
            job = next(iter(jobs.find(self.job_id)))
        if job.restarts > self._restarts:
            if not hurried:
                jobs.hurry(job)
            with contextlib.suppress(SlurmError):
                if excluded := self._exclusions():
                    jobs.exclude(self.job_id, excluded)
        elif self._cause(job) is not Cause.CANCELLED:
            self._submit_successor(job)

    def _submit_successor(self, job: Job) -> None:
        script, excluded = self._submission.script, self._exclusions()
        others = [other for other in jobs.queue() if (other.script, other.index) == (str(script), job.index)]
        waiting = [other.id for other in others if other.state == "PENDING" and other.id != job.id]
        options = [
            *self._element(),
            f"--dependency=afterany:{job.id}",
            *([f"--exclude={excluded}"] if excluded else []),
        ]
        self._successor = (
            waiting[0] if waiting else jobs.submit(script, *options, index=job.index, besides=[o.id for o in others])
        )
        print(f"Job {self._successor} continues this run.")

    def _element(self) -> list[str]:
        return [f"--array={index}" for index in self.job_id.split("_")[1:]]

    def _exclusions(self) -> str | None:
        """The user's own, and as many of the latest bad nodes as leave the job schedulable."""
        endings = (attempt.ending for attempt in self.history.recent if attempt.ending)
        bad = list(dict.fromkeys(e.node for e in endings if e.node and e.cause in (Cause.BAD_GPU, Cause.NODE_LOST)))
        own = [str(nodes)] if (nodes := self._profile.option("exclude")) else []
        for first in range(len(bad)):
            excluded = ",".join([*own, *bad[first:]])
            words = jobs.objection(self._submission.script, *self._element(), f"--exclude={excluded}")
            if not words or jobs.is_submit_limit(words):
                return excluded
        return None
