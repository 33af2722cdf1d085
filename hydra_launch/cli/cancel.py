"""`hydra-launch cancel`"""

import argparse

from hydra_launch.cli.text import counted, say
from hydra_launch.errors import UsageError
from hydra_launch.results.lookup import lookup, runs_of
from hydra_launch.results.status import statuses, tally
from hydra_launch.slurm import jobs


def cancel(args: argparse.Namespace) -> int:
    folders = lookup(args.run)
    if len(folders) > 1 and not args.run.isdecimal():
        raise UsageError(f"{args.run} holds {len(folders)} runs and sweeps. Name one, such as {folders[-1].path}.")
    found = statuses([run for folder in folders for run in runs_of(folder)])
    live = [status for status in found if status.is_live]
    # On record first: a local run reads it, and a job that is requeueing at this moment stops when it sees it.
    for status in live:
        status.history.record("cancelled")
    if job_ids := [job_id for status in live for job_id in status.queued]:
        jobs.cancel(job_ids)
    say(
        f"Cancelled {counted(len(live), 'run')}. Any that is training saves first."
        if live
        else f"Nothing to cancel: {tally(found)}."
    )
    return 0
