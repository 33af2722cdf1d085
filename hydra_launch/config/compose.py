"""Composes one config. Lowest first: the launcher's defaults, the app, the profile, `config_file`, the command line."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_launch.config import keys, setup_lines
from hydra_launch.config.freeze import escaped
from hydra_launch.config.layout import BUNDLED, user_configs
from hydra_launch.config.overrides import apply_overrides, plain, spelled
from hydra_launch.config.private_hydra import Loader, Repository, config_loader, repository_of
from hydra_launch.config.profile import gpus_in_gres
from hydra_launch.config.settings import resolved, resolving
from hydra_launch.config.yaml_files import read_yaml
from hydra_launch.errors import UsageError, suggestion


@dataclass(frozen=True)
class App:
    """A program's configs. `entry` is set for a Hydra app, which brings its own function."""

    name: str
    folders: tuple[str, ...]
    config_name: str | None
    entry: str | None = None

    @staticmethod
    def default() -> "App":
        folders = dict.fromkeys(
            str(folder) for folder in (Path.cwd() / "configs", BUNDLED / "configs") if folder.is_dir()
        )
        return App("launch", tuple(folders), "config")


class Composer:
    def __init__(self, app: App, script: Sequence[str] = ()) -> None:
        setup_globals()
        JobRuntime().set("name", app.name)
        self.app, self.script = app, list(script)
        self.loader = config_loader(app.folders)
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self._profiles: dict[str, dict[str, Any]] = {}

    def is_choice(self, override: Override) -> bool:
        """Whether an override picks from a config group rather than sets a value."""
        key = override.key_or_group
        return ("/" in key or key in self._groups) and not isinstance(override.value(), dict)

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        """The config, with Hydra's own node in it."""
        given = {override.key_or_group: override for override in overrides}
        if "config_file" in given and (path := given["config_file"].value()):
            file = _read_config_file(Path(str(path)))
        else:
            file = {}
        own_code = bool(self.script or given.keys() & {"entry", "script"} or file.keys() & {"entry", "script"})
        choices = [o for o in overrides if (self.is_choice(o) or o.is_hydra_override()) and o.key_or_group != "slurm"]
        lines = []
        if own_code and self._uses_bundled_config():
            # Beside the user's own code, `+project=x` is a key of theirs.
            choices = [o for o in choices if not (o.key_or_group == "project" and o.is_add())]
            lines = [] if any(o.key_or_group == "project" for o in choices) else ["~project"]
        values = [o for o in overrides if o not in choices and o.key_or_group != "slurm"]

        with _hydra_errors():
            config = self._app_config([*lines, *map(spelled, choices)])
            own_keys = set(config) | set(file)
            with _opened(config):
                _add_launcher_keys(config)
                if "slurm" in given:
                    self.choose_profile(config, given["slurm"])
                if not file and "config_file" not in given and config.config_file:
                    file = _read_config_file(Path(config.config_file))
                config.merge_with(file)
                complete_profile(config)
            apply_overrides(config, values, self._groups)
            with _opened(config):
                self._fill_in(config, values, own_keys)
        return config

    def choose_profile(self, config: DictConfig, choice: Override) -> None:
        config.slurm = None
        if choice.is_delete() or choice.value() is None:
            return
        name = str(choice.value())
        if name not in self._profiles:
            with _hydra_errors():
                self._profiles[name] = self._read_profile(name)
        profile = self._profiles[name]
        config.merge_with(profile | {"slurm": {"nodes": None} | (profile.get("slurm") or {})})

    def profile_names(self) -> list[str]:
        return self._profile_loader.repository.get_group_options("slurm")

    def choices(self) -> dict[str, list[str]]:
        """The options of each config group, under the key that picks one."""
        groups = {
            group: self._repository.get_group_options(group)
            for group in self._groups
            if group not in ("hydra", "slurm")
        }
        return groups | {"+slurm": self.profile_names()}

    def _read_profile(self, name: str) -> dict[str, Any]:
        file = self._profile_loader.repository.load_config(f"slurm/{name}")
        if file is None:
            raise UsageError(
                f"no Slurm profile '{name}'. Found: {', '.join(self.profile_names())}.\n"
                f"Create one with: hydra-launch profile {name}"
            )
        if not OmegaConf.is_dict(file.config):
            raise UsageError(f"the profile '{name}' must hold keys and values, not a list.")
        if not (file.defaults_list or file.header["package"]):  # the usual kind, which is not worth composing
            return {"slurm": plain(file.config)}
        composed = plain(self._profile_loader.load_configuration(f"slurm/{name}", [], RunMode.RUN))
        return {key: value for key, value in composed.items() if key != "hydra"}

    @cached_property
    def _profile_loader(self) -> Loader:
        bundled = str(BUNDLED / "configs")
        local = [str(folder) for folder in (Path.cwd() / "configs", user_configs()) if folder.is_dir()]
        # A user's own `mycluster` beats the bundled one, in a checkout too.
        return config_loader(
            [*(folder for folder in dict.fromkeys([*self.app.folders, *local]) if folder != bundled), bundled]
        )

    @cached_property
    def _repository(self) -> Repository:
        with _hydra_errors():
            return repository_of(self.loader, self.app.config_name)

    @cached_property
    def _groups(self) -> list[str]:
        return [*self._repository.get_group_options("", ObjectType.GROUP), "slurm"]

    def _uses_bundled_config(self) -> bool:
        homes = (Path(folder) for folder in self.app.folders if Path(folder, f"{self.app.config_name}.yaml").exists())
        return next(homes, None) == BUNDLED / "configs"

    def _app_config(self, lines: list[str]) -> DictConfig:
        if tuple(lines) not in self._composed:
            self._composed[tuple(lines)] = self.loader.load_configuration(self.app.config_name, lines, RunMode.RUN)
        return copy.deepcopy(self._composed[tuple(lines)])

    def _fill_in(self, config: DictConfig, overrides: Sequence[Override], own_keys: set[Any]) -> None:
        given = own_keys | {override.key_or_group for override in overrides}
        if self.app.entry:
            config.entry = self.app.entry
        if self.script:
            config.script = self.script
        if "resume" not in given:
            config.resume = not config.eval_only
        if "opts" not in given:
            config.opts = [spelled(o).lstrip("+") for o in overrides if is_option(o)]
        if config.config_file:
            config.config_file = escaped(str(Path(config.config_file).expanduser().absolute()))
        settle_profile(config)


def is_option(override: Override) -> bool:
    """Whether an override belongs in `opts`."""
    added = override.is_add() or override.is_force_add()
    return added and override.key_or_group.partition(".")[0] not in (*keys.TOP, "hydra")


def complete_profile(config: DictConfig) -> None:
    """Gives the profile all its keys, in one spelling, and makes `nodes` and `ngpus` the launcher's settings."""
    if config.slurm is None:
        return
    if not OmegaConf.is_dict(config.slurm):
        raise UsageError(f"slurm is '{config.slurm}', but it must hold a profile. Choose one with +slurm=NAME.")
    written = {str(key).replace("-", "_"): value for key, value in plain(config.slurm).items()}
    profile = keys.PROFILE | dict.fromkeys(keys.COMMON_OPTIONS)
    profile |= {key: value for key, value in written.items() if value is not None or key not in profile}
    if count := gpus_in_gres(profile):
        if isinstance(profile["ngpus"], int) and profile["ngpus"] != count:
            raise UsageError(f"slurm.gres asks for {count} GPUs, and slurm.ngpus for {profile['ngpus']}. Keep one.")
        profile["ngpus"] = profile["ngpus"] or count
    for alias, key in keys.ALIASES.items():
        name = alias.removeprefix("slurm.")
        if profile[name] not in (None, f"${{{key}}}"):
            config[key] = profile[name]
        profile[name] = f"${{{key}}}"
    config.slurm = profile


def settle_profile(config: DictConfig) -> None:
    """Except in `setup` lines, a profile takes its variables from where it is submitted: a job lacks some."""
    if config.slurm is None:
        return
    written = plain(config.slurm)
    lines = written.pop("setup") or []
    config.slurm.setup = [
        setup_lines.protected(str(line), config) for line in ([lines] if isinstance(lines, str) else lines)
    ]
    with resolving():
        for key in (key for key, value in written.items() if "${oc.env:" in str(value)):
            config.slurm[key] = escaped(resolved(config, f"slurm.{key}"))


def _add_launcher_keys(config: DictConfig) -> None:
    for key, default in keys.TOP.items():
        if key not in config.keys():  # noqa: SIM118 - `in config` is false for a value that is still ???
            config[key] = default
    if not OmegaConf.is_dict(config.launch):
        raise UsageError("the key 'launch' belongs to the launcher. Rename yours.")
    config.launch = keys.LAUNCH | plain(config.launch)


def _read_config_file(path: Path) -> dict[str, Any]:
    path = path.expanduser()
    if not path.is_file():
        raise UsageError(f"config_file={path} does not exist.")
    if path.suffix.lower() not in (".yaml", ".yml"):
        return {}
    config, _ = read_yaml(path)
    if not OmegaConf.is_dict(config):
        raise UsageError(f"config_file={path} must hold keys and values, not a list.")
    return plain(config)


@contextlib.contextmanager
def _opened(config: DictConfig) -> Iterator[None]:
    OmegaConf.set_struct(config, False)
    OmegaConf.set_readonly(config, False)
    yield
    OmegaConf.set_struct(config, True)


@contextlib.contextmanager
def _hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        name = str(error.missing_cfg_file).rpartition("/")[2]
        found = f" Found: {', '.join(error.options)}.{suggestion(name, error.options)}" if error.options else ""
        raise UsageError(f"there is no config '{error.missing_cfg_file}'.{found}") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(str(error) or str(error.__cause__)) from error
