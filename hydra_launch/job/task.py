"""What each task of a Slurm job runs: one supervisor, with one rank."""

import contextlib
import os
import signal
import socket

import submitit

from hydra_launch.config.settings import read_settings
from hydra_launch.job.allocation import SlurmAllocation
from hydra_launch.runs.attempt import Move
from hydra_launch.runs.history import History
from hydra_launch.runs.submission import Submission
from hydra_launch.supervisor.connections import LOOPBACK, Member
from hydra_launch.supervisor.ranks import Ranks
from hydra_launch.supervisor.supervisor import Forkservers, Supervisor
from hydra_launch.training.stopping import STOP_SIGNALS


def supervise(submission: Submission) -> int:
    """Returns the task's exit status."""
    job = submitit.JobEnvironment()
    run = submission.runs[int(job.array_task_id or 0)]
    config = run.load_config()
    settings = read_settings(config)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    place = Member(
        index=job.global_rank,
        count=settings.world_size,
        ranks=range(job.global_rank, job.global_rank + 1),
        first_local_rank=job.local_rank,
        machine=job.node,
        node=os.environ["SLURMD_NODENAME"],
        host=socket.gethostname() if job.num_nodes > 1 else LOOPBACK,
        addresses=run.rendezvous / f"{job.job_id}.{restarts}",
    )
    servers, cores = Forkservers(), int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    ranks = Ranks(settings, place, lambda: servers.suited_to(config, settings, cores))
    site = None
    if job.global_rank == 0:
        site = SlurmAllocation(History.of(run), settings, submission, job.job_id, restarts, job.hostnames)
    supervisor = Supervisor(settings, place, ranks, site)

    # submitit's own handlers would requeue from inside the signal, before any rank had saved.
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: supervisor.signal(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with contextlib.closing(servers):
        move = supervisor.run()
    return 1 if move in (None, Move.FAIL) else 0
