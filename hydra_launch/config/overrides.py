"""Command-line overrides: Hydra's grammar, with errors that name the nearest key."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, GrammarParseError

from hydra_launch.config import keys, private_hydra
from hydra_launch.config.profile import gpus_in_gres
from hydra_launch.errors import UsageError, nearest


def parse_overrides(lines: Sequence[str], loader: ConfigLoader | None = None) -> list[Override]:
    parser = OverridesParser.create(config_loader=loader)
    return [_parse(parser, line) for line in lines]


def _parse(parser: OverridesParser, line: str) -> Override:
    key, equals, value = line.partition("=")
    if not equals and not line.startswith("~"):
        raise UsageError(f"'{line}' is neither a command nor key=value. A script goes after --. See --help.")
    if key.lstrip("+~").startswith("slurm."):
        key = key.replace("-", "_")
    if alias := keys.ALIASES.get(key.lstrip("+")):
        key = alias
    # Hydra's grammar wants quotes around letters of other alphabets. Nobody means anything else by them.
    if not value.isascii() and not set(value) & set("'\"\\[]{}()"):
        value = ",".join(f"'{item}'" for item in value.split(","))
    try:
        return parser.parse_overrides([key + equals + value])[0]
    except HydraException as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"cannot read {line}: {reason}\nTo pass it as text, quote it: \"{key}='{value}'\"") from error


def spelled(override: Override) -> str:
    """One spelling for equal overrides: `lr=1e-3` becomes `lr=0.001`."""
    if override.is_delete() or override.is_sweep_override():
        return str(override.input_line)
    value = override.get_value_element_as_str()
    if isinstance(private_hydra.value_as_parsed(override), str):  # Hydra escapes a colon, which needs no escape
        value = value.replace("\\:", ":")
    return f"{override.get_key_element()}={value}"


def plain(config: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, enum_to_str=True))


def apply_overrides(config: DictConfig, overrides: Sequence[Override], groups: Sequence[str] = ()) -> None:
    """Applies overrides of values, as Hydra does. `groups` are further names to suggest."""
    for override in overrides:
        key = override.key_or_group
        if key.startswith("slurm.") and config.slurm is None:
            raise UsageError(f"{key} is a key of a Slurm profile, and there is none. Add +slurm=PROFILE.")
        if override.is_add() and key not in keys.TOP and (meant := nearest(key, _NEVER_NEW, cutoff=0.8)):
            raise UsageError(f"+{key} looks like a typo of '{meant}'. If it is a key of yours, write ++{key}=...")
        if key.startswith("launch.env.") or (override.is_add() and key.partition(".")[0] in keys.TOP):
            override = override if override.is_delete() else dataclasses.replace(override, type=OverrideType.FORCE_ADD)
        try:
            private_hydra.apply_override(config, override)
        except GrammarParseError as error:
            raise UsageError(f"cannot read {override.input_line}: {str(error).splitlines()[0]}") from error
        except HydraException as error:
            if isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
                meant = nearest(key, [*dict(keys.flatten(plain(config))), *groups])
                advice = f"Did you mean '{meant}'?" if meant else f"To add it, write +{override.input_line}"
                raise UsageError(f"there is no key '{key}'. {advice}") from error
            detail = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
            raise UsageError(f"{error}{detail}") from error
    given = {override.key_or_group for override in overrides}
    if "slurm.gres" in given and "num_gpus" not in given:
        config.num_gpus = gpus_in_gres(plain(config.slurm)) or config.num_gpus


# Added as a new key, a typo of one of these would quietly train in the wrong place.
_NEVER_NEW = ("slurm", "num_gpus", "num_machines")
