"""`hydra-launch logs`"""

import argparse
from pathlib import Path

from hydra_launch.cli.display import Display, Log, wait_for
from hydra_launch.cli.text import say, shown
from hydra_launch.errors import UsageError
from hydra_launch.results.lookup import lookup_one
from hydra_launch.results.status import State, statuses
from hydra_launch.runs.folder import SweepFolder
from hydra_launch.runs.submission import Submission


def logs(args: argparse.Namespace) -> int:
    run = lookup_one(args.run)
    if isinstance(run, SweepFolder):
        raise UsageError(f"{args.run} is a sweep. Name one of its runs, such as {shown(run.runs()[0].path)}.")
    (status,) = statuses([run], must_know=False)
    history, rank = status.history, args.rank
    if rank is None:
        rank = (history.outcome and history.outcome.ending and history.outcome.ending.rank) or 0
    elif not 0 <= rank < (ranks := max((attempt.ranks for attempt in history.attempts), default=rank + 1)):
        raise UsageError(f"--rank {rank} is not among this run's ranks, 0 to {ranks - 1}.")
    paths = [run.rank_log(rank), run.launcher_log]
    # What went wrong before any rank started is in Slurm's own log.
    unexplained = not history.outcome and (status.error or not history.recent)
    if unexplained and status.job_id and history.launch and history.launch.submission:
        paths.append(Submission(Path(history.launch.submission)).log(status.job_id))

    with Display([run], [Log(path, from_start=True) for path in paths]) as display:
        if args.follow and status.is_live:
            display.update()
            wait_for([run], display)
            (status,) = statuses([run], must_know=False)
    if status.state is State.FAILED:
        say(f"Failed: {status.error}")
    elif not any(path.exists() for path in paths):
        say(f"There is no output yet: the run is {status.state.value}.")
    return 0
