"""What a supervisor does when the leader has fallen silent. Its node's batch script is no more likely to act."""

import time

from hydra_launch.config.settings import Settings
from hydra_launch.job.own_job import OwnJob
from hydra_launch.job.requeue import WayBack
from hydra_launch.runs.attempt import Cause, Ending
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import jobs
from hydra_launch.supervisor.conclusion import concluded, put_on_record
from hydra_launch.supervisor.connections import Member
from hydra_launch.supervisor.judge import Evidence, JobRecord, judge

_TURN = 4  # seconds. A leader that lives has lost us at about the same moment, and goes first.
_PATIENCE = 30


def turn_of(member: Member, machines: int) -> int | None:
    """A job has two deputies at most, on different nodes where it can, in case one is cut off too."""
    if machines > 1 and member.first_local_rank > 0:
        return None
    turn = member.machine if machines > 1 else member.index
    return turn if turn in (1, 2) else None


def stand_in(
    turn: int, leaders_node: str, job: OwnJob, submission: Submission, settings: Settings, history: History
) -> None:
    assert settings.profile
    time.sleep(turn * _TURN)
    history.refresh()
    attempt, latest = history.open_attempt, len(history.attempts)
    # Whoever cannot reach the controller may be the one that is cut off.
    shown = job.ask(_PATIENCE).job
    if not (shown and job.is_running_here(shown) and submission.made(history.launch)):
        return
    if attempt and attempt.job_id == job.id:
        loss = Ending(Cause.NODE_LOST, "its supervisor stopped answering", 0, leaders_node)
        ending = judge(Evidence(attempt.ranks, notice=attempt.ending, losses=[loss]), JobRecord(), earlier=())
        put_on_record(history, concluded(history, attempt, ending, settings, can_requeue=True))
    if history.outcome or history.cancelled:
        jobs.cancel([job.id])  # or it would hold its GPUs until Slurm misses the node
    else:
        WayBack(job, submission, settings.profile, history).take(latest, bad_nodes=[leaders_node])
