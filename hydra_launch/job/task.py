"""What each task of a Slurm job runs: one supervisor, with one rank."""

import contextlib
import os
import signal
import socket

import submitit

from hydra_launch.config.settings import read_settings
from hydra_launch.job import deputy
from hydra_launch.job.allocation import SlurmAllocation
from hydra_launch.job.own_job import OwnJob
from hydra_launch.protocol import LOOPBACK, STOP_SIGNALS, Exit
from hydra_launch.runs.attempt import Move
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.supervisor.connections import Member
from hydra_launch.supervisor.forkserver import Forkservers
from hydra_launch.supervisor.ranks import Ranks
from hydra_launch.supervisor.supervisor import Supervisor


def supervise(submission: Submission) -> int:
    """Returns the task's exit status."""
    task, job = submitit.JobEnvironment(), OwnJob.from_environment()
    run = submission.runs[job.array_index or 0]
    config = run.load_config()
    settings = read_settings(config)
    member = Member(
        index=task.global_rank,
        count=settings.world_size,
        machine=task.node,
        first_local_rank=task.local_rank,
        node=os.environ["SLURMD_NODENAME"],
        host=socket.gethostname() if task.num_nodes > 1 else LOOPBACK,
        addresses=run.rendezvous / f"{job.id}.{job.restarts}",
    )
    servers, cores = Forkservers(), int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    ranks = Ranks(settings, member, lambda: servers.suited_to(config, settings, cores))
    allocation = None
    if member.index == 0:
        allocation = SlurmAllocation(History.of(run), settings, submission, job, task.hostnames)
    supervisor = Supervisor(settings, member, ranks, allocation)

    # submitit's own handlers would requeue from inside the signal, before any rank had saved.
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: supervisor.signal(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with contextlib.closing(servers):
        last_order = supervisor.run()
    if isinstance(last_order, Exit):
        return 1 if last_order.move in (None, Move.FAIL) else 0

    # If the leader was merely killed, srun ends and the batch script acts.
    leader_is_silent = last_order.lost == 0 and last_order.fell_silent
    if leader_is_silent and (turn := deputy.turn_of(member, task.num_nodes)):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # which its own requeue will send
        deputy.stand_in(turn, task.hostnames[0], job, submission, settings, History.of(run))
    return 1
