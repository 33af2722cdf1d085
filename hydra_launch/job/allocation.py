"""A Slurm job as its leader sees it: why a signal came, when time runs out, and what to do on leaving."""

import contextlib
import signal
import time
from collections.abc import Sequence

from hydra_launch.config.settings import Settings
from hydra_launch.job.own_job import OwnJob
from hydra_launch.job.requeue import WayBack
from hydra_launch.runs import liveness
from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.files import write_text
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import cluster, jobs
from hydra_launch.slurm.commands import SlurmError
from hydra_launch.slurm.jobs import Job
from hydra_launch.supervisor.allocation import Allocation, Notice
from hydra_launch.supervisor.judge import JobRecord

# All in seconds.
_PATIENCE = 10  # with the controller, where no limit presses
_ASK_EVERY = 300  # in case an admin has changed the limit
_ASK_WHILE_UNKNOWN = 30
_EARLY = 65  # Slurm's warning comes up to a minute before it is due
_TO_REQUEUE = 4  # kept back at the end of the allocation
_KILL_WAIT = 30  # that Slurm, by default, gives a job to exit


def lead_for(signal_delay: float, stop_seconds: float, allocation: float) -> float:
    """How long before the limit to stop."""
    return min(max(signal_delay, stop_seconds + 2 * _TO_REQUEUE), allocation / 2)


class SlurmAllocation(Allocation):
    job_id: str
    can_requeue = True
    publish_every = 10.0

    def __init__(
        self, history: History, settings: Settings, submission: Submission, job: OwnJob, nodes: Sequence[str]
    ) -> None:
        super().__init__(history)
        assert settings.profile
        self.job_id, self._job, self._nodes = job.id, job, nodes
        self._settings, self._profile, self._submission = settings, settings.profile, submission
        self._way_back = WayBack(job, submission, settings.profile, history)
        self._unsettled = submission.unsettled(job.id, job.restarts)
        self._attempt = 0  # the number of the latest that ran here
        self._is_ending = False  # whether Slurm has been seen to end the job
        job.ask(_PATIENCE)
        if job.running and job.running.start:
            self.began = job.running.start

    def is_ours(self) -> bool:
        return self._submission.made(self.history.launch)

    def is_held_by_another(self) -> bool:
        """A submission whose answer was lost may have been made twice, and a frozen job may have been requeued."""
        last = self.history.attempts[-1] if self.history.attempts else None
        if not last or last.number == self._attempt or last.move not in (None, Move.RESTART) or not last.job_id:
            return False
        holder = self._job if last.job_id == self.job_id else OwnJob(last.job_id, restarts=0)
        shown = holder.ask(_PATIENCE).job
        if holder is self._job:  # an earlier allocation of this job has ended, and a later one is the better
            return shown is not None and self._job.was_requeued(shown)
        return liveness.turns_out_alive(shown.is_running if shown else None, self.history)

    def node_of(self, supervisor: int) -> str | None:
        return self._nodes[supervisor // self._settings.num_gpus]

    def notice_for_signal(self, number: int) -> Notice | None:
        if number == signal.SIGINT:
            return super().notice_for_signal(number)
        is_warning = number == signal.SIGUSR2
        job = self._job.ask(self._patience_near_the_limit() if is_warning else _PATIENCE).job
        if ending := self._ending_of(job):
            if ending.cause is Cause.NODE_LOST and ending.node:
                return Notice(ending, deadline=0)  # no save can succeed
            return Notice(ending) if self._is_ending else Notice(ending, self._deadline())
        if is_warning and self._left() <= self._profile.warning_lead + _EARLY:
            # To obey a warning that comes as the job starts would requeue it for ever. The clock stops it later.
            is_premature = self._left() > self._length() / 2
            return None if is_premature else Notice(Ending(Cause.TIME_LIMIT), self._deadline())
        # If this is the limit's own TERM, unconfirmed, there is still time to save.
        deadline = self._deadline() if job else max(self._deadline(), time.time() + _KILL_WAIT / 2)
        return Notice(Ending(Cause.SIGNALLED, signal.Signals(number).name), deadline)

    def notice_by_the_clock(self, attempt: Attempt) -> Notice | None:
        lead = lead_for(self._profile.signal_delay, attempt.stop_seconds, self._length())
        if self._left() <= lead:
            self._job.ask(self._patience_near_the_limit())  # it may have been extended
        elif time.time() - self._job.asked_at > (_ASK_EVERY if self._job.running else _ASK_WHILE_UNKNOWN):
            self._job.ask(patience=0)
        # Notice of preemption may have come before there was a supervisor to hear it.
        if self._job.running and self._job.running.preempted:
            return Notice(Ending(Cause.PREEMPTED), self._deadline())
        return Notice(Ending(Cause.TIME_LIMIT), self._deadline()) if self._left() <= lead else None

    def job_record(self, patience: float) -> JobRecord:
        answer = self._job.ask(patience)
        return JobRecord(self._ending_of(answer.job), unreachable=answer.unreachable)

    def down_node(self, nodes: Sequence[str]) -> str | None:
        try:
            return next(iter(cluster.down(nodes)), None) if nodes else None
        except SlurmError:
            return None

    def take_charge_of(self, attempt: Attempt) -> None:
        self._attempt = attempt.number
        write_text(self._unsettled, str(attempt.number))

    def secure_return(self) -> None:
        """Slurm's KILL may come before the save is done."""
        job = self._job.ask(_PATIENCE).job if self._is_ending else None
        if job and self._job.was_requeued(job):
            if not job.is_running:
                jobs.hurry(job, _KILL_WAIT)
        elif job:
            with contextlib.suppress(SlurmError):
                self._way_back.try_once(self._attempt)

    def leave(self, move: Move) -> None:
        if move is Move.REQUEUE:
            try:
                self._way_back.take(self._attempt)
            except SlurmError as error:
                print(f"Leaving the requeue to the job's script: {error}")
                return
        self._unsettled.unlink(missing_ok=True)
        if move is Move.STOP:
            self._cancel()

    def _cancel(self) -> None:
        """So that Slurm neither calls the job completed nor brings it back."""
        if not (self.history.outcome or self.history.cancelled):  # we are only giving way
            job = self._job.ask(_PATIENCE).job
            if job is None or self._job.was_requeued(job):
                return
        with contextlib.suppress(SlurmError):
            jobs.cancel([self.job_id, *filter(None, [self._way_back.successor])])

    def _ending_of(self, job: Job | None) -> Ending | None:
        self._is_ending |= job is not None and not self._job.is_running_here(job)
        with contextlib.suppress(OSError):
            self.history.refresh()
        if self.history.cancelled:
            return Ending(Cause.CANCELLED)
        cause = self._job.why_it_ends(job) if job else None
        if cause in (Cause.REQUEUED, Cause.NODE_LOST) and (node := self.down_node(self._nodes)):
            return Ending(Cause.NODE_LOST, "Slurm has marked it down", node=node)
        return Ending(cause) if cause else None

    def _patience_near_the_limit(self) -> float:
        """A controller that is down must not use up the time that a save needs."""
        return min(max(self._left() / 10, 1), _PATIENCE)

    def _limit(self) -> float:
        known = self._job.running.end if self._job.running else None
        return known or self.began + (self._profile.time_limit or 1e9)

    def _left(self) -> float:
        return self._limit() - time.time()

    def _length(self) -> float:
        return self._limit() - self.began

    def _deadline(self) -> float:
        return self._limit() - _TO_REQUEUE
