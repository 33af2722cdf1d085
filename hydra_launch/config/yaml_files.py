"""Reads YAML as people save it, and writes YAML that OmegaConf reads back unchanged."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from hydra_launch.errors import UsageError

# YAML reads an unquoted 12:00:00 as the integer 43200, which Slurm would take as 30 days.
_CLOCK_TIME = re.compile(
    r"(\b(?:time|timeout|time[-_]min|begin|deadline|signal_delay|\w+_timeout|checkpoint_every)['\"]?\s*:\s+)"
    r"(\d+(?::\d\d?)+)(?=\s*(?:$|[#,}]))",
    re.MULTILINE,
)


def read_yaml(path: Path) -> tuple[DictConfig | ListConfig, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return OmegaConf.load(io.StringIO(_CLOCK_TIME.sub(r'\1"\2"', text))), text
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {error}".replace("<file>", path.name)) from error


def read_plain(path: Path) -> dict[str, Any]:
    """For files that YamlWriter wrote, where this is many times faster than building a DictConfig."""
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# OmegaConf reads 1e-3 as a number, so that text needs quotes.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)
_Dumper.add_multi_representer(Path, lambda dumper, path: dumper.represent_str(str(path)))


class YamlWriter:
    """Writes many configs quickly, by keeping the text of each top-level value that they share."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[object, str]] = {}

    def __call__(self, config: Mapping[str, Any]) -> str:
        for key, value in config.items():
            if key not in self._last or self._last[key][0] is not value:
                self._last[key] = value, yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        return "".join(self._last[key][1] for key in config)
