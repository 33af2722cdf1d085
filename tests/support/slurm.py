"""Slurm's commands, answered from a list of jobs. For logic alone: tests/cluster has the real thing."""

import dataclasses
import time

from hydra_launch.slurm import cluster, commands, jobs
from hydra_launch.slurm.commands import NoAnswer


class CannedSlurm:
    def __init__(self, monkeypatch):
        self.jobs, self.changes, self.private = [], [], "none"
        self.refuses_requeue, self.silent_for = False, 0
        for module in (commands, jobs, cluster):
            monkeypatch.setattr(module, "run_once", self._answer)
        monkeypatch.setattr(commands, "_PAUSES", ())

    def update(self, **fields):
        self.jobs[0] = dataclasses.replace(self.jobs[0], **fields)

    def _answer(self, *words):
        if self.silent_for == float("inf"):
            time.sleep(60)
        if self.silent_for:
            self.silent_for -= 1
            raise NoAnswer("Unable to contact slurm controller")
        match words:
            case ("squeue", *_, selection):
                return "".join(
                    _row(job) for job in self.jobs if selection in (f"--jobs={job.id}", "--me") or "--user" in selection
                )
            case ("scontrol", "show", "config"):
                return f"PrivateData = {self.private}\n"
            case ("sinfo" | "sacct", *_) | ("sbatch", "--test-only", *_):
                return ""
            case ("scontrol", "requeue", *_) if self.refuses_requeue:
                raise commands.SlurmError("Requested operation is presently disabled")
            case ("scontrol", "requeue", *_):
                self.update(state="COMPLETING", restarts=self.jobs[0].restarts + 1)
        self.changes.append(" ".join(words))
        return "99\n"


def _row(job):
    start, end = (int(moment) if moment else "N/A" for moment in (job.start, job.end))
    return f"{job.id}|{job.state}|{start}|{end}|{1 if job.preempted else 'N/A'}|{job.restarts}|{job.reason}|{job.script}|\n"
