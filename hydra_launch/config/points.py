"""Expands overrides into the configs of a sweep's points. A single run is a sweep of one.

Hydra needs tens of milliseconds to compose a config. So it is asked once for each set of choices that shapes the
config, and plain values are then set on the result.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override, OverrideType, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from hydra_launch.config.compose import Composer, is_option
from hydra_launch.config.freeze import dotted, freeze, replaced, resolver_calls
from hydra_launch.config.overrides import apply_overrides, plain, spelled
from hydra_launch.config.private_hydra import value_as_parsed, with_value
from hydra_launch.config.references import check_references
from hydra_launch.config.secrets import has_secret
from hydra_launch.config.settings import Settings, resolving, settings_of
from hydra_launch.config.value_types import types_in
from hydra_launch.errors import UsageError

MAX_POINTS = 10_000

# Other keys are derived from these while composing.
_SHAPING = {"entry", "script", "config_file", "eval_only", "opts", "output_dir", "slurm.setup", "slurm.gres"}

_HYDRA_DEFAULT_DIRS = ("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}")


@dataclass(frozen=True)
class Point:
    overrides: tuple[str, ...]
    swept: tuple[str, ...]  # the overrides that tell it from the other points
    config: dict[str, Any]
    expressions: dict[str, str]  # what each frozen value was written as
    settings: Settings
    output_dir: str | None
    hydra: dict[str, Any]
    types: dict[str, str]  # the dataclass behind each structured node, and the enum behind a value
    has_secret: bool = False


def expand(
    composer: Composer, overrides: Sequence[Override], swept_keys: Sequence[str] = (), sweep: bool = False
) -> list[Point]:
    """Every point, in Hydra's order. `swept_keys` count as swept even with a single value."""
    overrides = list({override.get_key_element(): override for override in overrides}.values())
    total = math.prod(map(_length, overrides))
    if total > MAX_POINTS:
        raise UsageError(f"this sweep has {total:,} points, and the limit is {MAX_POINTS:,}. Check its ranges.")
    if not total:
        raise UsageError("this sweep has no points: one of its ranges or globs is empty.")
    axes = [list(_values(override)) for override in overrides]
    swept = [i for i, o in enumerate(overrides) if o.is_sweep_override() or o.key_or_group in swept_keys]
    shaping = [i for i in swept if _shapes_config(composer, axes[i], overrides)]
    bases: dict[tuple[str, ...], _Base] = {}
    points: dict[tuple[str, ...], Point] = {}
    for chosen in itertools.product(*axes):
        shape = tuple(str(chosen[i].input_line) for i in shaping)
        if shape not in bases:
            bases[shape] = _Base(composer.compose(chosen), chosen, sweep or bool(swept))
        point = bases[shape].point(chosen, swept, [chosen[i] for i in swept if i not in shaping])
        points.setdefault(point.swept, point)
    return list(points.values())


def sweep_settings(composer: Composer, overrides: Sequence[Override]) -> DictConfig:
    """A config that is right about Hydra's own node, from the first of each choice that can affect it."""

    def matters(single: Override) -> bool:
        return (
            single.is_hydra_override() or composer.is_choice(single) or single.key_or_group in ("entry", "config_file")
        )

    listed = (o for o in overrides if o.is_choice_sweep() or not o.is_sweep_override())
    firsts = (next(_values(o), None) if o.is_choice_sweep() else o for o in listed)
    return composer.compose([first for first in firsts if first and matters(first)])


def _length(override: Override) -> int:
    if not override.is_sweep_override():
        return 1
    if override.is_hydra_override():
        raise UsageError(f"{override.input_line}: Hydra's own settings cannot be swept.")
    if not override.is_discrete_sweep():
        raise UsageError(f"{override.input_line} needs a sweeper that samples, such as hydra/sweeper=optuna.")
    if isinstance(sweep := override.value(), RangeSweep):
        if not sweep.step:
            raise UsageError(f"{override.input_line} has a step of zero.")
        return max(0, math.ceil(((sweep.stop or 0) - (sweep.start or 0)) / sweep.step))
    return sum(1 for _ in _values(override))


def _values(override: Override) -> Iterator[Override]:
    try:
        values = list(override.sweep_iterator()) if override.is_sweep_override() else [value_as_parsed(override)]
    except HydraException as error:
        raise UsageError(f"{override.input_line}: {error}") from error
    for value in values:
        single = with_value(override, value)
        single.input_line = spelled(single)
        yield single


def _shapes_config(composer: Composer, axis: list[Override], overrides: Sequence[Override]) -> bool:
    key = axis[0].key_or_group
    related = sum(
        f"{key}.".startswith(f"{o.key_or_group}.") or o.key_or_group.startswith(f"{key}.")
        for o in overrides
        if o.key_or_group != "slurm"
    )
    if related > 1 or key in _SHAPING or axis[0].is_delete() or composer.is_choice(axis[0]):
        return True
    # Dicts merge, lists may be appended to, and an interpolation may call a resolver or stand for a whole node.
    values = [override.value() for override in axis]
    appends = any(isinstance(value, list) for value in values) and (
        axis[0].is_add() or axis[0].type.name == "EXTEND_LIST"
    )
    return appends or any(isinstance(value, dict) or "${" in str(value) or value == "???" for value in values)


class _Base:
    """A composed config, on which the plain values of one point after another are set."""

    def __init__(self, config: DictConfig, overrides: Sequence[Override], sweep: bool) -> None:
        self.output_dir = _output_dir(config, sweep)
        self.plain = plain(config)
        self.hydra = _hydra_node(self.plain.pop("hydra"))
        self.types = dict(types_in(config))
        self.has_secret = has_secret([self.plain, self.hydra["job"]["env_set"]])
        check_references(self.plain)
        self.config = config
        self.overrides = overrides
        # The folder is not known yet, so whatever is computed from it is left for the node.
        config.output_dir = "${oc.env:HYDRA_LAUNCH_RUN_DIR}"
        self.calls = resolver_calls(self.plain | {"output_dir": None, "opts": None})
        self.set_values: dict[str, Any] = {}
        self.current: dict[str, Override] = {}

    def point(self, chosen: Sequence[Override], swept: list[int], values: list[Override]) -> Point:
        config, calls = self.plain, self.calls
        for override in values:
            key = override.key_or_group
            config = replaced(config, self._path(key), self._set(override))
            calls = {path: text for path, text in calls.items() if not f"{dotted(path)}.".startswith(f"{key}.")}
        if any(map(is_option, values)):
            config = config | {"opts": self._options(chosen)}
        frozen = freeze(self.config, calls)
        for path, value in frozen.items():
            config = replaced(config, path, value)
        return Point(
            overrides=tuple(str(override.input_line) for override in chosen),
            swept=tuple(str(chosen[i].input_line) for i in swept),
            config=config,
            expressions={dotted(path): calls[path] for path in frozen},
            settings=settings_of(config, lambda: self.config),
            output_dir=self.output_dir,
            hydra=self.hydra,
            types=self.types,
            has_secret=self.has_secret or has_secret([str(override.input_line) for override in values]),
        )

    def _set(self, override: Override) -> Any:
        """Sets a value through OmegaConf, which checks and converts it where the config is typed."""
        key, line = override.key_or_group, str(override.input_line)
        if self.current.get(key) is not override:
            apply_overrides(self.config, [dataclasses.replace(override, type=OverrideType.CHANGE)])
            self.current[key] = override
        if line not in self.set_values:
            value = OmegaConf.select(self.config, key)
            self.set_values[line] = plain(OmegaConf.create({key: value}))[key]
        return self.set_values[line]

    def _path(self, key: str) -> list[Any]:
        path: list[Any] = []
        node: Any = self.plain
        for part in key.split("."):
            path.append(part if isinstance(node, dict) and part in node else int(part))
            node = node[path[-1]]
        return path

    def _options(self, chosen: Sequence[Override]) -> list[str]:
        renamed = {
            str(old.input_line).lstrip("+"): str(new.input_line).lstrip("+")
            for old, new in zip(self.overrides, chosen, strict=True)
        }
        return [renamed.get(option, option) for option in self.plain["opts"]]


def _output_dir(config: DictConfig, sweep: bool) -> str | None:
    """The folder that the user named, with `output_dir` or in Hydra's way."""
    written = plain(config)
    hydra_key = "sweep" if sweep else "run"
    with resolving():
        if written["output_dir"] and "${hydra:" not in str(written["output_dir"]):
            return str(config.output_dir)
        if not written["hydra"][hydra_key]["dir"].endswith(_HYDRA_DEFAULT_DIRS):
            return str(config.hydra[hydra_key].dir)
    return None


def _hydra_node(hydra: dict[str, Any]) -> dict[str, Any]:
    """What a rank needs for `HydraConfig`, without the values of variables that Hydra copied."""
    job = hydra["job"]
    env_set = {name: value for name, value in job["env_set"].items() if name not in job["env_copy"]}
    unused = ("help", "hydra_help", "hydra_logging", "sweeper", "launcher")
    return {key: value for key, value in hydra.items() if key not in unused} | {"job": job | {"env_set": env_set}}
