"""Where configs are found, and how their files are read and written."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf

from hydra_launch.errors import UsageError

# YAML reads an unquoted 12:00:00 as the integer 43200, which Slurm would take as 30 days.
_CLOCK_TIME = re.compile(
    r"(\b(?:time|timeout|time[-_]min|begin|deadline|signal_delay|\w+_timeout|checkpoint_every)['\"]?\s*:\s+)"
    r"(\d+(?::\d\d?)+)(?=\s*(?:$|[#,}]))",
    re.MULTILINE,
)


def user_configs() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hydra-launch"


def read_yaml(path: Path) -> tuple[DictConfig | ListConfig, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return OmegaConf.load(io.StringIO(_CLOCK_TIME.sub(r'\1"\2"', text))), text
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {error}".replace("<file>", path.name)) from error


class _FileSource(FileConfigSource):
    """Hydra's own misses a `# @package` header that follows a byte-order mark."""

    def load_config(self, config_path: str) -> ConfigResult:
        config, text = read_yaml(Path(self.path, self._normalize_file_name(config_path)))
        header = self._get_header_dict(text[:512])
        return ConfigResult(config=config, path=f"file://{self.path}", provider=self.provider, header=header)


def config_loader(folders: Sequence[str]) -> ConfigLoaderImpl:
    """A Hydra loader that looks in `folders`, in order."""
    search_path = create_config_search_path(folders[0] if folders else None)
    for folder in folders[1:]:
        search_path.prepend(provider="hydra_launch", path=folder, anchor=SearchPathQuery(provider="schema"))
    SourcesRegistry.instance().types["file"] = _FileSource
    return ConfigLoaderImpl(search_path)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# OmegaConf reads 1e-3 as a number, so that text needs quotes.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789"))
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
