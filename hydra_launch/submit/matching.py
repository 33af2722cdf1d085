"""Compares the points of a command with the runs that exist already."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hydra_launch.config import keys
from hydra_launch.config.names import folder_name
from hydra_launch.config.points import Point
from hydra_launch.config.secrets import has_secret
from hydra_launch.config.yaml_files import read_plain
from hydra_launch.runs.folder import RunFolder, SweepFolder


def folders_of(points: Sequence[Point], sweep: SweepFolder) -> list[RunFolder]:
    """A point is named by what is swept. One that ran under another name, before a key was swept, keeps its folder."""
    named = [RunFolder(sweep.path / folder_name(point.swept)) for point in points]
    if not (others := set(sweep.runs()) - set(named)):
        return named
    # Resources tell points apart only where they are swept.
    sweeps = [*(point.swept for point in points), *(run.record.swept for run in others)]
    swept = {line.partition("=")[0].lstrip("+") for lines in sweeps for line in lines}

    def identity(values: dict[str, Any]) -> str:
        return repr(
            sorted(
                (key, repr(value))
                for key, value in values.items()
                if not keys.is_resource(key) or {key, key.partition(".")[0]} & swept
            )
        )

    known = {identity(_as_written(read_plain(run.config), run.record.expressions)): run for run in others}
    return [
        folder if folder.exists() else known.pop(identity(_as_written(point.config, point.expressions)), folder)
        for point, folder in zip(points, named, strict=True)
    ]


def _as_written(config: dict[str, Any], expressions: dict[str, str]) -> dict[str, Any]:
    """A flat config with `${now:...}` and the like in place of what they gave."""
    values = dict(keys.flatten(config))
    for key, text in expressions.items():
        values = {name: value for name, value in values.items() if not name.startswith(f"{key}.")} | {key: text}
    # These follow from the others, or say where the run is.
    return {key: value for key, value in values.items() if key.partition(".")[0] not in ("opts", "output_dir")}


def differences(run: RunFolder, point: Point) -> dict[str, str]:
    old, new = _as_written(read_plain(run.config), run.record.expressions), _as_written(point.config, point.expressions)
    pairs = {key: (repr(old.get(key)), repr(new.get(key))) for key in old | new if old.get(key) != new.get(key)}
    return {
        key: f"{key}: another value"
        if has_secret([{key: old.get(key)}, {key: new.get(key)}])
        else f"{key}: {was} -> {now}"
        for key, (was, now) in pairs.items()
        if was != now
    }


def as_first_frozen(point: Point, run: RunFolder) -> Point:
    """A run that continues takes new resources, and keeps what its resolvers first gave."""
    config = read_plain(run.config)
    resources = {key: value for key, value in point.config.items() if keys.is_resource(key)}
    expressions = {key: text for key, text in run.record.expressions.items() if not keys.is_resource(key)}
    expressions |= {key: text for key, text in point.expressions.items() if keys.is_resource(key)}
    return dataclasses.replace(point, config=config | resources, expressions=expressions)
