"""Where Hydra finds configs."""

import os
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.plugins.config_source import ConfigResult

from hydra_launch.config.yaml_files import read_yaml


def user_configs() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hydra-launch"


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
