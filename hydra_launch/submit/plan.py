"""Decides which runs a command starts, and in which folders. Planning changes nothing on disk."""

import dataclasses
import secrets
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from hydra_launch.config import keys, target
from hydra_launch.config.freeze import escaped, replaced
from hydra_launch.config.names import folder_name
from hydra_launch.config.points import Point
from hydra_launch.config.secrets import masked_words
from hydra_launch.config.yaml_files import read_plain
from hydra_launch.errors import UsageError
from hydra_launch.results.status import State, Status, statuses
from hydra_launch.runs import checkpoints
from hydra_launch.runs.files import names_in, read_json
from hydra_launch.runs.folder import OUTPUTS, RunFolder, SweepFolder
from hydra_launch.runs.history import History, Launch
from hydra_launch.runs.snapshot import Sources
from hydra_launch.submit.matching import as_first_frozen, differences, folders_of


@dataclass(frozen=True)
class Planned:
    point: Point
    history: History
    is_new: bool = True
    changes: tuple[str, ...] = ()  # to the config of a run that exists
    code: Path | None = None  # the snapshot that it keeps, if it does not take the plan's

    @property
    def run(self) -> RunFolder:
        return self.history.run


@dataclass(frozen=True)
class Plan:
    root: Path  # the run's folder, or the sweep's
    is_sweep: bool
    runs: list[Planned]
    skipped: list[Status]  # finished, or still running
    sources: Sources | None  # for a new snapshot
    cwd: Path
    folders: Sequence[RunFolder] = ()  # of all the points asked for, in their order

    @property
    def has_secret(self) -> bool:
        return any(planned.point.has_secret for planned in self.runs)

    @property
    def code(self) -> Path:
        """Where the new snapshot goes. Earlier ones stay, since other points may be running from them."""
        names = (f"code-{number}" if number > 1 else "code" for number in range(1, sys.maxsize))
        return next(self.root / name for name in names if not (self.root / name).exists())


def plan(points: Sequence[Point], is_sweep: bool, *, new_code: bool = False, root: Path | None = None) -> Plan:
    root = (root or root_of(points)).resolve()
    _check_root(root, is_sweep)
    if points[0].settings.eval_only and not is_sweep and _is_training_run(RunFolder(root)):
        return evaluation(points[0], RunFolder(root), Path.cwd(), new_code=True)
    folders = folders_of(points, SweepFolder(root)) if is_sweep else [RunFolder(root)]
    existing = {status.run: status for status in statuses([folder for folder in folders if folder.exists()])}
    sweep_code = SweepFolder(root).code if is_sweep and not new_code else None

    runs, skipped = [], []
    for point, folder in zip(points, folders, strict=True):
        if (status := existing.get(folder)) is None:
            runs.append(Planned(point, History(folder), code=sweep_code))
            continue
        changes = differences(folder, point)
        if results := [line for key, line in changes.items() if not keys.is_resource(key)]:
            raise UsageError(
                f"{folder.path} holds a run with another config:\n  " + "\n  ".join(results[:20]) + "\n"
                f"Name another output_dir, or change that run with: hydra-launch resume {folder.path} key=value"
            )
        if status.is_live or status.state is State.COMPLETED:
            skipped.append(status)
        else:
            runs.append(continued(status, as_first_frozen(point, folder), tuple(changes.values()), new_code))
    return dataclasses.replace(finished_plan(root, is_sweep, runs, skipped, Path.cwd()), folders=folders)


def continued(status: Status, point: Point, changes: tuple[str, ...], new_code: bool) -> Planned:
    fresh = new_code or _failed_at_the_start(status)
    return Planned(point, status.history, is_new=False, changes=changes, code=None if fresh else status.run.code)


def _failed_at_the_start(status: Status) -> bool:
    """Such a run has nothing to lose, and its code has probably been mended. Without `Run`, only time can tell."""
    if status.state is not State.FAILED:
        return False
    attempts = status.history.attempts
    saved = checkpoints.saved(status.run.checkpoints) or any(attempt.saved_step for attempt in attempts)
    unseen = sum(attempt.seen - attempt.began for attempt in attempts if not attempt.uses_run)
    return not saved and unseen < 120


def evaluation(point: Point, run: RunFolder, cwd: Path, new_code: bool) -> Plan:
    """An evaluation is a run of its own inside the one it reads, whose record it leaves alone."""
    word = point.config["launch"]["init_from"]
    source = run.path / ("best" if word == "best" else "latest")
    if word not in (None, "best", "latest", read_plain(run.config)["launch"]["init_from"]):
        source = Path(word)
    point = dataclasses.replace(point, config=replaced(point.config, ("launch", "init_from"), escaped(str(source))))
    folder = RunFolder(run.evaluations / _timestamp())
    return finished_plan(
        folder.path, False, [Planned(point, History(folder), code=None if new_code else run.code)], [], cwd
    )


def finished_plan(root: Path, is_sweep: bool, runs: list[Planned], skipped: list[Status], cwd: Path) -> Plan:
    if skipped and not is_sweep and skipped[0].is_live:
        where = f"as job {skipped[0].job_id}" if skipped[0].job_id else "already"
        raise UsageError(f"{root} is {skipped[0].state.value} {where}. To stop it: hydra-launch cancel {root}")
    for source in {planned.point.config["launch"]["init_from"] for planned in runs if planned.is_new}:
        if source and "${" not in source:
            checkpoints.locate_weights(cwd / Path(source).expanduser())
    codes = {_code_of(planned.point): planned.point for planned in runs if planned.code is None}
    homes = [home for point in codes.values() if (home := _home_of(point))]
    return Plan(root, is_sweep, runs, skipped, Sources.gather(homes) if codes else None, cwd)


def root_of(points: Sequence[Point]) -> Path:
    first = points[0]
    if len({point.output_dir for point in points}) > 1:
        raise UsageError("a sweep has one output_dir, and each point gets a folder in it. It cannot be swept.")
    if first.output_dir:
        return Path(first.output_dir).expanduser()
    parent = OUTPUTS / _name(first) if first.config["auto_output_dir"] else OUTPUTS
    for name in names_in(parent)[-1:]:
        killed = read_json(RunFolder(parent / name).unfinished_launch)
        if (
            killed
            and killed["command"] == masked_words(sys.argv[1:])
            and not Launch(**killed["launch"]).process_is_running()
        ):
            return parent / name
    return parent / _timestamp()


def _name(point: Point) -> str:
    """From the overrides that say what is computed. A sweep's names the keys that it sweeps."""
    parts = [line.partition("=")[0] if line in point.swept else line for line in point.overrides]
    parts = [
        part
        for part in parts
        if not part.lstrip("+~").startswith(("slurm", "launch.", "hydra", "output_dir", "dist_url", "machine_rank"))
    ]
    public = [part for part, masked in zip(parts, masked_words(parts), strict=True) if part == masked]
    return folder_name([*public, program_of(point)] if point.config["script"] else public)


def program_of(point: Point) -> str:
    """The name of its script, or of its entry's module."""
    if script := point.config["script"]:
        return next((Path(str(word)).name.removesuffix(".py") for word in script if word != "-m"), "")
    return Path(str(point.settings.entry).rpartition(":")[0].removesuffix(".py")).name.rpartition(".")[2]


def _timestamp() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


def _check_root(root: Path, is_sweep: bool) -> None:
    run, sweep = RunFolder(root), SweepFolder(root)
    if root.exists() and not root.is_dir():
        raise UsageError(f"output_dir={root} is a file.")
    if run.exists() if is_sweep else sweep.exists():
        raise UsageError(f"{root} holds a {'single run' if is_sweep else 'sweep'}. Name another output_dir.")
    if not (run.exists() or sweep.exists() or run.unfinished_launch.exists()):
        for path in (run.config, run.metrics, run.checkpoints, run.events, run.progress):
            if path.exists():
                raise UsageError(
                    f"{root} is not a run's folder, and has a {path.name} of its own. Name another output_dir."
                )


def _is_training_run(run: RunFolder) -> bool:
    return run.exists() and not read_plain(run.config)["eval_only"]


def _code_of(point: Point) -> str:
    return repr((point.settings.entry, point.config["script"]))


def _home_of(point: Point) -> Path | None:
    try:
        if script := point.config["script"]:
            return target.locate_script(_checked_script(point, script))
        return target.locate_entry(point.settings.entry)
    except target.NotFound:
        if (profile := point.settings.profile) and (profile.python or profile.setup):
            return None
        raise


def _checked_script(point: Point, script: Any) -> list[str]:
    if not isinstance(script, list):
        raise UsageError("script must be a list of words. It is easier to give them after --.")
    config = OmegaConf.create(point.config | dict.fromkeys(("output_dir", "gpu", "rank", "world_size"), ""))
    words = []
    for index, word in enumerate(script):
        try:
            words.append(str(config.script[index]))
        except InterpolationKeyError as error:
            if "slurm.jobid" not in word:
                raise UsageError(
                    f"the script's argument {word} names no key. Add it with +key=value, or write \\${{."
                ) from error
        except OmegaConfBaseException:  # it is read on the node
            words.append(word)
    return words
