"""Starts a plan's runs, waits for them if asked to, and says how they ended."""

import json
import signal

from hydra_launch.cli.display import Display, wait_for
from hydra_launch.cli.text import counted, say, shown
from hydra_launch.config.secrets import masked_config, masked_text
from hydra_launch.config.units import spoken
from hydra_launch.config.yaml_files import YamlWriter
from hydra_launch.results.status import State, Status, statuses, tally
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import Launch
from hydra_launch.submit import cluster, folders
from hydra_launch.submit.plan import Plan


def dry_run(plan: Plan) -> int:
    _say_skipped(plan)
    if plan.is_sweep:
        say(
            f"# {counted(len(plan.runs), 'point')}\n"
            + "".join(f"#   {planned.run.path.name}\n" for planned in plan.runs[:100])
        )
    for first in plan.runs[:1]:
        config = masked_config(first.point.config) | {"output_dir": str(first.run.path)}
        say(f"# {first.run.config}\n{YamlWriter()(config)}")
    for batch in cluster.batches(plan, dry=True):
        say(f"# {batch.submission.script}\n{masked_text(batch.script)}")
    return 0


def start(plan: Plan, wait: bool) -> int:
    """Returns the command's exit status."""
    _say_skipped(plan)
    here = [planned for planned in plan.runs if not planned.point.settings.profile]
    if here:
        from hydra_launch.submit import local  # with the supervisor, which submitting has no need to load
    for planned in here:
        local.check(planned.point)
    batches = cluster.batches(plan)
    # A lone job in a new folder needs no rehearsal: if it is refused, the folder is removed again.
    if len(batches) > 1 or plan.root.exists():
        for batch in {batch.profile: batch for batch in batches}.values():
            cluster.check(batch.script)
    if plan.runs or RunFolder(plan.root).unfinished_launch.exists():
        with folders.created(plan):
            job_ids, limit = cluster.submit(batches)
            for planned in here:
                folders.claim(planned, Launch.by_this_process())
        if batches:
            _say_submitted(plan, batches, job_ids, limit)

        if plan.has_secret:
            say(f"The config holds a secret, so only you can open {shown(plan.root)}.")

    awaited = [planned.run for planned in (plan.runs if wait else here)]
    awaited += [status.run for status in plan.skipped if wait and status.is_live]
    if not awaited:
        return 0
    stopped_by = None
    with Display(awaited) as display:
        if here:
            say(f"{'Sweep' if plan.is_sweep else 'Run'} folder: {shown(plan.root)}")
            stopped_by = local.run_here(here, display.update)
        if wait and not stopped_by:
            wait_for(list(set(awaited) - {planned.run for planned in here}), display)
    return _conclude(plan, statuses(awaited, must_know=False), stopped_by)


def _say_skipped(plan: Plan) -> None:
    if plan.skipped and not plan.is_sweep:
        say(f"{shown(plan.root)} has already completed, so there is nothing to do.{_result(plan.skipped[0])}")
    elif plan.skipped:
        say(f"Left as they are: {tally(plan.skipped)}.")
    if any(planned.code and not planned.is_new for planned in plan.runs):
        say("Continuing with the code as it was submitted. --new-code takes the current code instead.")
    if any(not planned.code and not planned.is_new for planned in plan.runs):
        say("Continuing with the current code.")


def _say_submitted(plan: Plan, batches: list[cluster.Batch], job_ids: list[str], limit: str | None) -> None:
    arrays = list(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))
    settings, seconds = batches[0].runs[0].point.settings, batches[0].profile.time_limit
    size = f"{counted(settings.num_machines, 'machine')} x {counted(settings.num_gpus, 'GPU')}"
    time_limit = (
        f"time limit {spoken(seconds)}"
        if seconds
        else f"time limit {batches[0].profile.option('time') or 'left to the partition'}"
    )
    if arrays:
        what = f"{counted(len(job_ids), 'point')} as " if plan.is_sweep else ""
        alike = len({batch.profile for batch in batches}) == 1
        say(
            f"Submitted {what}job{'s' * (len(arrays) > 1)} {', '.join(arrays)}"
            + (f" ({size}, {time_limit})" if alike else "")
        )
    say(f"{'Sweep' if plan.is_sweep else 'Run'} folder: {shown(plan.root)}")
    if any(batch.profile.leaves_cores_to_slurm for batch in batches):
        say("Slurm's default is one CPU core for each GPU, which is too few to load data. See slurm.cpus_per_task.")
    if limit:
        left = sum(len(batch.runs) for batch in batches) - len(job_ids)
        say(f"A submit limit ({limit}) kept {counted(left, 'run')} out. Later: hydra-launch resume {shown(plan.root)}")


def _conclude(plan: Plan, found: list[Status], stopped_by: int | None) -> int:
    failed = [status for status in found if status.state is State.FAILED]
    if plan.is_sweep:
        say(f"{tally(found)}. See: hydra-launch status {shown(plan.root)}")
    elif failed:
        ending = failed[0].history.outcome and failed[0].history.outcome.ending
        already_shown = ending and ending.rank == 0
        say(
            ("" if already_shown else failed[0].traceback)
            + f"Failed: {failed[0].error}\nLogs: hydra-launch logs {shown(plan.root)}"
        )
    elif found[0].state is State.COMPLETED:
        say(f"Completed.{_result(found[0])}")
        if found[0].history.not_exact:
            say(f"Not exact: {found[0].history.not_exact}.")
    else:
        say(f"Stopped at step {found[0].history.step}. To continue: hydra-launch resume {shown(plan.root)}")
    if all(status.state is State.COMPLETED for status in found):
        return 0
    return 1 if failed and not stopped_by else 128 + (stopped_by or signal.SIGTERM)


def _result(status: Status) -> str:
    return "" if status.result is None else f" Result: {json.dumps(status.result)[:500]}"
