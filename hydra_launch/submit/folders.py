"""Carries a plan out on disk: the snapshot, the run folders, and the claim on each."""

import contextlib
import dataclasses
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from hydra_launch.config import yaml_files
from hydra_launch.config.freeze import escaped
from hydra_launch.config.layout import BUNDLED
from hydra_launch.config.secrets import masked_words
from hydra_launch.config.units import spoken
from hydra_launch.config.yaml_files import YamlWriter
from hydra_launch.errors import UsageError
from hydra_launch.runs import liveness
from hydra_launch.runs.files import read_json, write_json, write_text
from hydra_launch.runs.folder import FORMAT, Record, RunFolder, SweepFolder
from hydra_launch.runs.history import Launch
from hydra_launch.runs.permissions import allowed_by, allowed_by_folders, restrict
from hydra_launch.runs.snapshot import git_state
from hydra_launch.submit.plan import Plan, Planned

_LONGEST_LAUNCH = 300  # seconds


@contextlib.contextmanager
def created(plan: Plan) -> Iterator[None]:
    """If what follows is refused, a folder that did not exist before is removed again."""
    absent = [folder for folder in (plan.root, *plan.root.parents) if not folder.exists()]
    marker = RunFolder(plan.root).unfinished_launch
    try:
        plan.root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {plan.root}: {error.strerror}. Name another output_dir.") from error
    _take_turn(plan, marker)
    try:
        if plan.has_secret:  # which may also turn up in the logs, the snapshot or a checkpoint
            restrict(plan.root, 0o700)
        _write(plan)
        yield
    except Refused:
        marker.unlink(missing_ok=True)
        if absent:
            shutil.rmtree(plan.root)
        for folder in absent[1:]:
            with contextlib.suppress(OSError):  # another command has begun to use it
                folder.rmdir()
        raise
    marker.unlink(missing_ok=True)


def _take_turn(plan: Plan, marker: Path) -> None:
    """One command at a time creates runs in a folder, or each might overwrite the other's config."""
    if marker.exists():
        if other := read_json(marker):
            word = Launch(**other["launch"]).process_is_running()
            if liveness.is_alive(word, lambda: other["time"], silence=_LONGEST_LAUNCH):
                raise UsageError(
                    f"a command on {other['launch']['host']} is launching {plan.root}.\n"
                    f"If it was killed, try again there, or here after {spoken(_LONGEST_LAUNCH)}."
                )
        marker.unlink(missing_ok=True)
    ours = {"command": masked_words(sys.argv[1:]), "time": time.time(), "launch": vars(Launch.by_this_process())}
    try:
        write_json(marker, ours, exclusive=True)
    except FileExistsError:
        raise _overtaken(plan.root) from None
    for planned in plan.runs:
        if planned.is_new and planned.run.exists():
            marker.unlink()
            raise _overtaken(planned.run.path)


def _overtaken(path: Path) -> UsageError:
    return UsageError(f"another command launched {path} at the same moment.")


class Refused(UsageError):
    """Nothing of the plan was started."""


def claim(planned: Planned, launch: Launch) -> None:
    if not planned.history.claim("launched", launch=vars(launch)):
        raise _overtaken(planned.run.path)


def _write(plan: Plan) -> None:
    new_code, to_yaml, git = plan.code, YamlWriter(), git_state()
    command, mode = masked_words(sys.argv), _readable_as(yaml_files.files_read, plan.root)
    if plan.sources:
        plan.sources.write(new_code)
        if plan.is_sweep:
            write_json(SweepFolder(plan.root).marker, {"format": FORMAT, "code": new_code.name})
    for number, planned in enumerate(plan.runs):
        run, point = planned.run, planned.point
        code = os.path.relpath(planned.code or new_code, run.path)
        if planned.is_new:
            run.events.mkdir(parents=True, exist_ok=True)
            record = Record(
                format=FORMAT,
                command=command,
                cwd=str(plan.cwd),
                created=time.time(),
                overrides=masked_words(point.overrides),
                swept=masked_words(point.swept),
                objective=point.settings.objective,
                expressions=point.expressions,
                code=code,
                git=git,
                hydra=_hydra_of(planned, number),
                types=point.types,
            )
        elif planned.changes or planned.code is None:
            if not planned.history.claim("changed", changes=planned.changes, code=code, command=command):
                raise _overtaken(run.path)
            latest = {line.partition("=")[0].lstrip("+~"): line for line in point.overrides}
            record = dataclasses.replace(
                run.record,
                overrides=masked_words(latest.values()),
                expressions=point.expressions,
                code=code,
                objective=point.settings.objective,
            )
        else:
            continue
        text = to_yaml(point.config | {"output_dir": escaped(str(run.path))})
        write_text(run.config, text, mode=mode if planned.is_new else mode & run.config.stat().st_mode)
        run.write_record(record)


def _readable_as(sources: Iterable[Path], root: Path) -> int:
    mode, group = 0o666, root.stat().st_gid
    for source in sources:
        if not source.is_relative_to(BUNDLED / "configs"):
            mode &= allowed_by(source.stat(), group) & allowed_by_folders(source, root)
    return mode


def _hydra_of(planned: Planned, number: int) -> dict[str, object]:
    hydra, overrides = planned.point.hydra, masked_words(planned.point.overrides)
    ours = [line for line in overrides if not line.lstrip("+~").startswith(("hydra.", "hydra/"))]
    job = hydra["job"] | {"num": number}
    if "override_dirname" in job:
        job["override_dirname"] = escaped(",".join(sorted(ours)))
    return hydra | {"overrides": hydra["overrides"] | {"task": escaped(ours)}, "job": job}
