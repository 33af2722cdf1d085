"""Plans the continuation of runs from their folders alone, with or without changes."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from hydra_launch.config import keys
from hydra_launch.config.compose import Composer, complete_profile, is_option, settle_profile
from hydra_launch.config.freeze import dotted, freeze, replaced, resolver_calls
from hydra_launch.config.overrides import apply_overrides, plain, spelled
from hydra_launch.config.points import Point
from hydra_launch.config.references import check_references
from hydra_launch.config.secrets import has_secret
from hydra_launch.config.settings import settings_of
from hydra_launch.config.yaml_files import read_plain
from hydra_launch.errors import UsageError
from hydra_launch.results.status import State, statuses
from hydra_launch.runs.folder import RunFolder, SweepFolder
from hydra_launch.submit.matching import differences
from hydra_launch.submit.plan import Plan, Planned, continued, evaluation, finished_plan


def plan_resume(
    folder: RunFolder | SweepFolder, composer: Composer, overrides: Sequence[Override], new_code: bool
) -> Plan:
    for override in overrides:
        if override.is_sweep_override() or override.key_or_group == "output_dir":
            raise UsageError(
                f"resume cannot take {override.input_line}. To add points, repeat the sweep with its output_dir."
            )
    is_sweep = isinstance(folder, SweepFolder)
    runs: list[Planned] = []
    skipped = []
    found = statuses(folder.runs() if isinstance(folder, SweepFolder) else [folder])
    cwd = Path(found[0].run.record.cwd)
    for status in found:
        if (status.is_live or status.state is State.COMPLETED) and not overrides:
            skipped.append(status)
            continue
        point = _stored(status.run)
        if overrides:
            point = _revised(point, composer, overrides)
        changes = differences(status.run, point) if overrides else {}
        if "eval_only" in changes and point.settings.eval_only:
            if is_sweep:
                raise UsageError("eval_only takes one run of a sweep at a time.")
            return evaluation(point, status.run, cwd, new_code)
        if status.is_live or (status.state is State.COMPLETED and all(map(keys.is_resource, changes))):
            skipped.append(status)
        else:
            runs.append(continued(status, point, tuple(changes.values()), new_code))
    with _working_in(cwd):
        return finished_plan(folder.path, is_sweep, runs, skipped, cwd)


def _stored(run: RunFolder) -> Point:
    config, record = read_plain(run.config), run.record
    return Point(
        overrides=tuple(record.overrides),
        swept=tuple(record.swept),
        config=config,
        expressions=record.expressions,
        settings=settings_of(config, lambda: OmegaConf.create(config)),
        output_dir=str(run.path),
        hydra=record.hydra,
        types=record.types,
    )


def _revised(point: Point, composer: Composer, overrides: Sequence[Override]) -> Point:
    config = OmegaConf.create(point.config)
    for profile in (override for override in overrides if override.key_or_group == "slurm"):
        # The run keeps its size unless told otherwise, whatever the new profile's default is.
        size = {key: config[key] for key in keys.ALIASES.values()}
        composer.choose_profile(config, profile)
        complete_profile(config)
        config.merge_with(size)
    values = [override for override in overrides if override.key_or_group != "slurm"]
    if choice := next(filter(composer.is_choice, values), None):
        raise UsageError(
            f"a run's config is already composed, so resume cannot choose {choice.input_line}. Set values."
        )
    config.launch = keys.LAUNCH | plain(config.launch)  # an earlier release had fewer
    OmegaConf.set_struct(config, True)
    apply_overrides(config, values)
    settle_profile(config)
    changed = {override.key_or_group for override in overrides}
    options = [option for option in plain(config)["opts"] if option.partition("=")[0] not in changed]
    was_option = {option.partition("=")[0] for option in plain(config)["opts"]}
    config.opts = options + [spelled(o).lstrip("+") for o in values if is_option(o) or o.key_or_group in was_option]

    revised = plain(config)
    check_references(revised, only=changed)
    calls = {path: text for path, text in resolver_calls(revised).items() if dotted(path) in changed}
    frozen = freeze(config, calls)
    for path, value in frozen.items():
        revised = replaced(revised, path, value)
    expressions = {
        key: text
        for key, text in point.expressions.items()
        if not any(f"{key}.".startswith(f"{name}.") for name in changed)
    }
    return dataclasses.replace(
        point,
        overrides=(*point.overrides, *map(spelled, overrides)),
        config=revised,
        has_secret=has_secret([revised["slurm"], list(map(spelled, overrides))]),
        expressions=expressions | {dotted(path): calls[path] for path in frozen},
        settings=settings_of(revised, lambda: config),
    )


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """New code is taken from where the run was launched, wherever `resume` is typed."""
    before = Path.cwd()
    if not folder.is_dir():
        raise UsageError(f"the run was launched in {folder}, which no longer exists. Create it again.")
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
