"""Every use of Hydra's private parts. Each has a test in test_private_hydra.py, which fails if an upgrade breaks it."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra._internal import utils
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override, ValueType
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext
from omegaconf import DictConfig

from hydra_launch.config.yaml_files import read_yaml

Loader = ConfigLoaderImpl
Repository = IConfigRepository


class _FileSource(FileConfigSource):
    """Hydra's own misses a `# @package` header that follows a byte-order mark."""

    def load_config(self, config_path: str) -> ConfigResult:
        config, text = read_yaml(Path(self.path, self._normalize_file_name(config_path)))
        header = self._get_header_dict(text[:512])
        return ConfigResult(config=config, path=f"file://{self.path}", provider=self.provider, header=header)


def config_loader(folders: Sequence[str]) -> Loader:
    """A Hydra loader that looks in `folders`, in order."""
    search_path = utils.create_config_search_path(folders[0] if folders else None)
    for folder in folders[1:]:
        search_path.prepend(provider="hydra_launch", path=folder, anchor=SearchPathQuery(provider="schema"))
    SourcesRegistry.instance().types["file"] = _FileSource
    return ConfigLoaderImpl(search_path)


def become_global(app_name: str, folders: Sequence[str]) -> None:
    """So that `hydra.compose` looks in `folders`."""
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(Hydra(app_name, config_loader(folders)))


def repository_of(loader: Loader, config_name: str | None) -> Repository:
    """With the folders that the main config's `hydra.searchpath` adds."""
    return loader._parse_overrides_and_create_caching_repo(config_name, [])[1]


def apply_override(config: DictConfig, override: Override) -> None:
    ConfigLoaderImpl._apply_overrides_to_config([override], config)


def value_as_parsed(override: Override) -> Any:
    """Unlike `value()`, this keeps quoted text apart from bare text."""
    return override._value


def with_value(override: Override, value: Any) -> Override:
    """The same override with one value in place of its sweep."""
    return dataclasses.replace(override, _value=value, value_type=override.value_type and ValueType.ELEMENT)


def locate_app(task: Callable[..., Any], config_path: str | None) -> tuple[str, str | None]:
    """An app's name and its folder of configs, as `@hydra.main` would find them."""
    file, module = utils.detect_calling_file_or_module_from_task_function(task)
    return utils.detect_task_name(file, module), utils.compute_search_path_dir(file, module, config_path)


def context_for_sweepers(loader: Loader) -> HydraContext:
    return HydraContext(config_loader=loader, callbacks=Callbacks())


def print_help(app_name: str, loader: Loader, parser: argparse.ArgumentParser) -> None:
    Hydra(app_name, loader).hydra_help(None, parser, argparse.Namespace(overrides=[]))


def print_info(app_name: str, loader: Loader, kind: str, config_name: str | None, overrides: list[str]) -> None:
    Hydra(app_name, loader).show_info(kind, config_name, overrides)
