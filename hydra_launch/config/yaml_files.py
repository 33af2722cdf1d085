"""Reads YAML as people save it, and writes YAML that OmegaConf reads back unchanged."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from hydra_launch.errors import UsageError

MAX_BYTES = 2_000_000
MAX_VALUES = 100_000  # with its aliases written out
MAX_DEPTH = 50

# YAML reads an unquoted 12:00:00 as the integer 43200, which Slurm would take as 30 days.
_CLOCK_TIME = re.compile(r"\d+(:\d\d?)+")
_OUR_SECTIONS = {"slurm", "launch"}

files_read: set[Path] = set()  # by this command, whose configs may be no more readable than they


def read_yaml(path: Path) -> tuple[DictConfig | ListConfig, str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_BYTES // 10**6} MB for a config")
        text = path.read_text(encoding="utf-8-sig")
        files_read.add(path)
        quoted = text
        for start, end in reversed(_clock_times(text, is_ours=path.parent.name in _OUR_SECTIONS)):
            quoted = f'{quoted[:start]}"{quoted[start:end]}"{quoted[end:]}'
        return OmegaConf.load(io.StringIO(quoted)), text
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OmegaConfBaseException as error:
        where = f" at {error.full_key}" if error.full_key else ""
        advice = " For a plain ${, write \\${." if isinstance(error, GrammarParseError) else ""
        raise UsageError(f"cannot read {path}{where}: {str(error).splitlines()[0]}.{advice}") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(re.sub("<file>|<unicode string>", path.name, f"cannot read {path}: {error}")) from error


@dataclass
class _Open:
    """A mapping or a list that is being read."""

    anchor: str | None
    values_before: int
    is_ours: bool
    is_mapping: bool
    items: int = 0
    key: str | None = None


def _clock_times(text: str, is_ours: bool) -> list[tuple[int, int]]:
    """Where the launcher's own keys have such values. Raises ValueError for a file that could not be built."""
    found, sizes, values = [], dict[str | None, int](), 0
    stack = [_Open(None, 0, is_ours, is_mapping=False)]
    for event in yaml.parse(text, yaml.CSafeLoader):
        parent = stack[-1]
        if isinstance(event, yaml.CollectionEndEvent):
            sizes[parent.anchor] = values - stack.pop().values_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_key = parent.is_mapping and parent.items % 2 == 0
        parent.items += 1
        if isinstance(event, yaml.AliasEvent) and any(event.anchor == around.anchor for around in stack):
            raise ValueError(f"the alias *{event.anchor} stands inside itself")
        if isinstance(event, yaml.CollectionStartEvent):
            is_inside = parent.is_ours or parent.key in _OUR_SECTIONS
            stack.append(_Open(event.anchor, values, is_inside, isinstance(event, yaml.MappingStartEvent)))
        elif isinstance(event, yaml.ScalarEvent) and is_key:
            parent.key = event.value
        elif isinstance(event, yaml.ScalarEvent) and parent.is_ours and _is_clock_time(event) and event.end_mark:
            found.append((event.end_mark.index - len(event.value), event.end_mark.index))
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else not is_key
        if values > MAX_VALUES or len(stack) > MAX_DEPTH:
            raise ValueError(f"it is past the limit of {MAX_VALUES:,} values, {MAX_DEPTH} levels deep, for a config")
    return found


def _is_clock_time(event: yaml.ScalarEvent) -> bool:
    return not event.style and bool(_CLOCK_TIME.fullmatch(event.value))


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
