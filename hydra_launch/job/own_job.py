"""The Slurm job that this process is part of, and what Slurm says of it. Nothing here changes anything."""

import os
import threading
import time
from dataclasses import dataclass

from hydra_launch.runs.attempt import Cause
from hydra_launch.slurm import jobs
from hydra_launch.slurm.commands import NoAnswer, SlurmError
from hydra_launch.slurm.jobs import Job


@dataclass(frozen=True)
class Answer:
    job: Job | None = None
    unreachable: bool = False  # the controller kept silent. In a container, Slurm's commands may merely be missing.


class OwnJob:
    """One allocation of a job. After a requeue the id lives on, with more `restarts`, and is no longer ours."""

    def __init__(self, job_id: str, restarts: int) -> None:
        self.id, self.restarts = job_id, restarts
        self.running: Job | None = None  # as last seen while it ran
        self.asked_at = 0.0

    @staticmethod
    def from_environment() -> "OwnJob":
        job_id = os.environ["SLURM_JOB_ID"]
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            job_id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        return OwnJob(job_id, int(os.environ.get("SLURM_RESTART_COUNT", 0)))

    @property
    def array_index(self) -> int | None:
        _, _, index = self.id.partition("_")
        return int(index) if index else None

    def look_up(self) -> Job | None:
        """Takes as long as Slurm does, and raises its errors."""
        job = next(iter(jobs.find(self.id)), None)
        if job and self.is_running_here(job):
            self.running = job
        return job

    def ask(self, patience: float) -> Answer:
        """Gives up after so many seconds, since a controller that is down takes minutes to fail.

        An answer that comes later still brings `running` up to date.
        """
        answers: list[Answer] = []

        def find_out() -> None:
            try:
                answers.append(Answer(self.look_up()))
            except SlurmError as error:
                answers.append(Answer(unreachable=isinstance(error, NoAnswer)))

        self.asked_at = time.time()
        asking = threading.Thread(target=find_out, daemon=True)
        asking.start()
        asking.join(patience)
        return answers[0] if answers else Answer(unreachable=True)

    def is_running_here(self, job: Job) -> bool:
        return job.is_running and not self.was_requeued(job)

    def was_requeued(self, job: Job) -> bool:
        return job.restarts > self.restarts

    def why_it_ends(self, job: Job) -> Cause | None:
        """Every cause sends the same signals. Only the job's record tells them apart."""
        was_preempted = bool(self.running and self.running.preempted)
        if self.was_requeued(job):
            return Cause.PREEMPTED if job.preempted or was_preempted else Cause.REQUEUED
        if job.is_running:
            return Cause.PREEMPTED if job.preempted else None
        if job.reason == "TimeLimit":
            return Cause.TIME_LIMIT
        if job.reason == "NodeDown" or job.state == "NODE_FAIL":
            return Cause.NODE_LOST
        # A preempted job that ends before its grace is up was cancelled by somebody.
        cut_short = self.running and was_preempted and (job.end or 0) < (self.running.end or 0)
        return Cause.PREEMPTED if job.preempted and not cut_short else Cause.CANCELLED
