"""`hydra-launch drill`: runs the user's code undisturbed, then with a stop and a kill, and compares the two."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

from hydra_launch.cli import arguments
from hydra_launch.cli.launch import read_command
from hydra_launch.cli.text import counted, say
from hydra_launch.config.compose import App
from hydra_launch.config.overrides import parse_overrides
from hydra_launch.config.points import Point, expand
from hydra_launch.errors import UsageError
from hydra_launch.protocol import DRILL_VARIABLE, DrillCues, encode
from hydra_launch.results.status import State, statuses
from hydra_launch.results.traces import Piece, Trace
from hydra_launch.runs import checkpoints
from hydra_launch.runs.attempt import Cause
from hydra_launch.runs.files import tail
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History, Launch
from hydra_launch.submit import folders, local
from hydra_launch.submit.plan import plan

_MOST_STEPS = 5000
_FEWEST_STEPS = 6
_ON_THIS_MACHINE = ["~slurm", "num_machines=1", "launch.checkpoint_every=1000000000", "launch.max_restarts=1"]


class _Failed(Exception):
    pass


def drill(argv: list[str], app: App | None) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    options, rest = arguments.command_parser("drill").parse_known_args(argv[:split])
    _, composer, overrides = read_command(app, [*options.overrides, *rest, *argv[split:]])
    if any(override.is_sweep_override() for override in overrides):
        raise UsageError("a drill takes one run, not a sweep.")
    (point,) = expand(composer, [*overrides, *parse_overrides(_ON_THIS_MACHINE)])
    local.check(point)
    with tempfile.TemporaryDirectory(prefix="hydra-launch-drill-") as scratch:
        try:
            return _drill(point, Path(scratch), options.seconds)
        except _Failed as error:
            say(f"FAILED: {error}")
            return 1


def _drill(point: Point, scratch: Path, seconds: float) -> int:
    say(f"Training undisturbed on {counted(point.settings.num_gpus, 'rank')} of this machine...")
    calm = _train(point, scratch / "undisturbed", DrillCues(_MOST_STEPS, seconds))
    if calm.steps < _FEWEST_STEPS:
        raise UsageError(
            f"the code took {counted(calm.steps, 'step')} through run.steps, and a drill needs {_FEWEST_STEPS}."
        )

    cues = _cues(calm)
    say(f"Again, with a stop after step {cues.stop}, a save after {cues.save} and a kill after {cues.kill}...")
    stopped = _train(point, scratch / "disturbed", cues)
    if stopped.steps >= calm.steps or not checkpoints.saved(stopped.history.run.checkpoints):
        raise _Failed(f"the stop after step {cues.stop} did not take effect: the run went on, or did not save.")
    rough = _train(point, scratch / "disturbed", cues)
    _check_kill(rough.history, cues)
    if rough.steps != calm.steps:
        raise _Failed(f"after the interruptions the run ended at step {rough.steps}, not {calm.steps}.")

    unsteady: dict[Piece, int] = {}
    repeated = calm
    if calm.differences(rough):
        say("They differ. Training undisturbed once more, to see whether the resume is to blame...")
        repeated = _train(point, scratch / "repeated", DrillCues(calm.steps))
        unsteady = calm.differences(repeated)
    if broken := calm.differences(rough, ignoring=unsteady):
        resumed_at = 1 + (stopped.history.attempts[-1].saved_step or 0)
        carried = calm.carried_differently(rough, resumed_at) - calm.carried_differently(repeated, resumed_at)
        cause = _likely_cause(broken, rough.history.not_exact, sorted(carried))
        raise _Failed(f"the resume is not exact.\n{_first(broken)}\nLikely cause: {cause}")
    if any(kind in ("data", "tracked") for kind, _ in unsteady):
        raise _Failed(
            f"the code is nondeterministic: two undisturbed runs differ as well.\n{_first(unsteady)}\n"
            "All that repeats without a resume also repeats with one. Look for a generator with no seed, and for\n"
            "nondeterministic kernels: torch.use_deterministic_algorithms(True)."
        )
    if rough.history.not_exact:
        say(f"All matches here, but `status` will call a resumed run not exact: {rough.history.not_exact}.")
    if unsteady:
        say(f"Left out, as they differ between any two runs: {', '.join(name for _, name in unsteady)}.")
    crossed = any((cues.stop or 0) < step < calm.steps for step in calm.boundaries)
    reach = "across an epoch boundary" if crossed else "within one epoch (a larger --seconds may reach the next)"
    say(f"PASSED: state and metrics match at each of {calm.steps} steps, {reach}.")
    return 0


def _check_kill(history: History, cues: DrillCues) -> None:
    """It must have ended an attempt, and the next must have begun from the save before it."""
    for killed, following in itertools.pairwise(history.attempts):
        if killed.ending and killed.ending.cause is Cause.KILLED:
            if (following.first_step or 0) < (cues.save or 0):
                raise _Failed(f"the save after step {cues.save} did not take effect.")
            return
    raise _Failed(f"the kill after step {cues.kill} did not take effect.")


def _cues(calm: Trace) -> DrillCues:
    """If it can, the kill resumes in the second epoch, where what changes once an epoch has changed."""
    last, ends = calm.steps, [step for step in calm.boundaries if 2 <= step <= calm.steps - 4]
    stop, save = (ends[0] // 2, ends[0] + 1) if ends else (last // 3, last // 2)
    kill = max(save + 2, ends[1] + 1) if len(ends) > 1 else (save + last) // 2
    return DrillCues(last, stop=stop, save=save, kill=min(kill, last - 1))


def _train(point: Point, folder: Path, cues: DrillCues) -> Trace:
    os.environ[DRILL_VARIABLE] = encode(cues).decode()
    planned = plan([point], is_sweep=False, root=folder)
    with folders.created(planned):
        for run in planned.runs:
            folders.claim(run, Launch.by_this_process())
    if number := local.run_here(planned.runs, lambda: None):
        sys.exit(128 + number)
    (status,) = statuses([RunFolder(planned.root)])
    if status.state is State.FAILED:
        raise _Failed(
            f"the {folder.name} run failed: {status.error}\n{status.traceback or tail(status.run.rank_log(0))}"
        )
    return Trace.of(status.history, point.settings.world_size)


def _first(differences: dict[Piece, int]) -> str:
    step = min(differences.values())
    labels = {
        "data": "{}",
        "rng": "the {} random generator",
        "metric": "the metric {}",
        "tracked": "{}",
        "untracked": "{}",
    }
    return f"First difference, at step {step}: " + ", ".join(
        labels[kind].format(name) for (kind, name), at in differences.items() if at == step
    )


def _likely_cause(differences: dict[Piece, int], not_exact: str | None, carried: list[str]) -> str:
    step = min(differences.values())
    first = {kind for (kind, _), at in differences.items() if at == step}
    untracked = {name: at for (kind, name), at in differences.items() if kind == "untracked"}
    names = [name for name, at in untracked.items() if at == min(untracked.values())]
    not_tracked = f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} not tracked"
    # Other data makes every variable differ that follows the training.
    if "data" in first:
        aside = f" Besides, {not_tracked}." if names else ""
        return f"the data draws on a private random generator or other state. Track it, or use run.loader.{aside}"
    if not_exact:
        return f"{not_exact.partition(': ')[2]}."
    if names:
        return f"{not_tracked}. See run.track."
    if carried:
        return f"a step reads what an earlier one left in one of: {', '.join(carried)}. Keep that in a tracked dict."
    if first == {"metric"}:
        return "that metric comes from a total or a model that is not tracked. Keep totals in a tracked dict."
    return (
        "a step depends on something untracked, such as a counter or a private random generator.\n"
        "The index of enumerate(run.steps(loader)) begins at 0 again: write run.steps(enumerate(loader))."
    )
