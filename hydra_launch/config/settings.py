"""The launcher's part of a config, validated."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlsplit

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_launch.config import keys, setup_lines, units
from hydra_launch.config.profile import Profile, parse_profile
from hydra_launch.errors import UsageError, suggestion

DEFAULT_RESTARTS = 5


@dataclass(frozen=True)
class Interval:
    """How often to save. With neither field set, the measured cost of a save decides."""

    steps: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Settings:
    num_gpus: int
    num_machines: int
    machine_rank: int
    meeting_point: tuple[str, int] | None  # from dist_url
    is_script: bool
    may_be_wrapper: bool  # a script that is not Python
    entry: str | None
    eval_only: bool
    device: str
    checkpoint_every: Interval
    keep_checkpoints: int
    max_restarts: int | None  # None for `auto`, as below
    max_requeues: int | None
    hang_timeout: float | None
    start_timeout: float
    objective: str | None
    wandb: str | None
    profile: Profile | None

    @property
    def world_size(self) -> int:
        return self.num_gpus * self.num_machines


# These may name variables that exist only on the node, so they are read there.
_LATE = {"script", "opts", "output_dir", "config_file", "resume", "seed", "launch.env", "launch.init_from"}


@contextlib.contextmanager
def resolving() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        words = "output_dir is not known this early." if "HYDRA_LAUNCH_RUN_DIR" in str(error) else str(error)
        raise UsageError(f"{error.full_key}: {words.splitlines()[0]}") from error


def read_settings(config: DictConfig) -> Settings:
    with resolving():
        values = {key: resolved(config, key) for key in keys.TOP if key not in _LATE}
        if values["slurm"]:
            lines = cast(list[str], OmegaConf.to_container(config.slurm.setup))
            values["slurm"]["setup"] = [setup_lines.for_the_shell(line, config) for line in lines]
    return parse_settings(
        values | {"script": _program(OmegaConf.to_container(OmegaConf.masked_copy(config, "script")))}
    )


def _program(values: Any) -> str | None:
    """A script's first word, as it is written."""
    script = values["script"]
    return str(script[0] if script and isinstance(script, list) else script) if script is not None else None


def read_environment(config: DictConfig) -> dict[str, str]:
    with resolving():
        return {str(name): str(value) for name, value in config.launch.env.items() if value is not None}


_known: dict[str, Settings] = {}


def settings_of(values: Mapping[str, Any], config: Callable[[], DictConfig]) -> Settings:
    """For the many points of a sweep, which mostly share theirs. `values` is the plain form of `config()`."""
    written = repr([_program(values), *(values[key] for key in keys.TOP if key not in _LATE)])
    if re.search(r"(?<!\\)\$\{(?!num_gpus\}|num_machines\})", written):  # they may depend on any other key
        return read_settings(config())
    if written not in _known:
        _known[written] = read_settings(config())
    return _known[written]


def resolved(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key, throw_on_missing=True)
    if isinstance(value, DictConfig):
        return {name: resolved(config, f"{key}.{name!s}") for name in value if f"{key}.{name!s}" not in _LATE}
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_list(value) else value


def parse_settings(values: Mapping[str, Any]) -> Settings:
    if unknown := [key for key in values["launch"] if key not in keys.LAUNCH]:
        raise UsageError(f"there is no key 'launch.{unknown[0]}'.{suggestion(unknown[0], keys.LAUNCH)}")
    top, launch = keys.Section(values), keys.Section(keys.LAUNCH | values["launch"], "launch.")
    num_gpus, num_machines = top.count("num_gpus"), top.count("num_machines")
    profile = parse_profile(values["slurm"], num_gpus, num_machines) if values["slurm"] else None
    machine_rank = top.count("machine_rank", least=0)
    if machine_rank >= num_machines:
        raise UsageError(f"machine_rank={machine_rank} must be less than num_machines={num_machines}.")
    script = bool(values["script"])
    return Settings(
        num_gpus=num_gpus,
        num_machines=num_machines,
        machine_rank=machine_rank,
        meeting_point=_meeting_point(values["dist_url"]) if num_machines > 1 and not profile else None,
        is_script=script,
        may_be_wrapper=script and not str(values["script"]).endswith((".py", "-m")),
        entry=None if script else top.text("entry"),
        eval_only=top.flag("eval_only"),
        device=launch.choice("device", ("auto", "cuda", "cpu")),
        checkpoint_every=_interval(launch),
        keep_checkpoints=launch.count("keep_checkpoints"),
        max_restarts=launch.optional_count("max_restarts", least=0),
        max_requeues=launch.optional_count("max_requeues", least=0),
        hang_timeout=_hang_timeout(launch.values["hang_timeout"], script),
        start_timeout=units.seconds(launch.values["start_timeout"], "launch.start_timeout"),
        objective=launch.text("objective"),
        wandb=launch.text("wandb"),
        profile=profile,
    )


def _meeting_point(dist_url: object) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url = urlsplit(str(dist_url))
        if url.scheme == "tcp" and url.hostname and url.port:
            return url.hostname, url.port
    raise UsageError(
        "several machines need +slurm=PROFILE, or else dist_url=tcp://HOST:PORT naming machine 0,\n"
        "and this command on each machine with its own machine_rank."
    )


def _interval(launch: keys.Section) -> Interval:
    value = launch.values["checkpoint_every"]
    if value == "auto":
        return Interval()
    if isinstance(value, int | float) or str(value).isdecimal():
        return Interval(steps=launch.count("checkpoint_every"))
    return Interval(seconds=units.seconds(value, "launch.checkpoint_every"))


def _hang_timeout(value: object, script: bool) -> float | None:
    if value == "auto":
        return None if script else 1800
    return None if value in (None, False, "off") else units.seconds(value, "launch.hang_timeout")
