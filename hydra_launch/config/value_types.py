"""The classes behind a config's nodes and values, which YAML does not keep. A rank finds them again by name."""

import contextlib
import dataclasses
import enum
import hashlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from hydra_launch.config.overrides import plain
from hydra_launch.config.private_omegaconf import node_at


def types_in(node: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each by its dotted key."""
    if isinstance(node, enum.Enum | Path):
        yield path, _name_of(Path if isinstance(node, Path) else type(node))
    elif isinstance(node, DictConfig):
        if (kind := OmegaConf.get_type(node)) and kind is not dict:
            yield path, _name_of(kind)
        for key, value in node.items_ex(resolve=False):
            if path or key != "hydra":
                yield from types_in(value, _below(path, key))
    elif isinstance(node, ListConfig):
        for index, value in enumerate(OmegaConf.to_container(node) or []):
            yield from types_in(node[index] if isinstance(value, dict | list) else value, _below(path, index))


def with_types(config: DictConfig, types: dict[str, str]) -> DictConfig:
    """Gives nodes their dataclasses back, and values their enums and paths."""
    kinds = {path: kind for path, name in types.items() if (kind := _find(name))}
    typed = _typed(plain(config), "", kinds) if kinds else config
    return typed if isinstance(typed, DictConfig) else OmegaConf.create(typed)


def _below(path: str, key: Any) -> str:
    return f"{path}.{key.name if isinstance(key, enum.Enum) else key}".lstrip(".")


def _typed(value: Any, path: str, kinds: dict[str, Any]) -> Any:
    kind = kinds.get(path, object)
    if isinstance(value, list):
        return [_typed(item, _below(path, index), kinds) for index, item in enumerate(value)]
    if isinstance(value, dict):
        items = {key: _typed(item, _below(path, key), kinds) for key, item in value.items()}
        return _filled(OmegaConf.structured(kind), items) if path in kinds else items
    if isinstance(value, str) and "${" not in value:  # since the launch, it may have been given another
        return Path(value) if kind is Path else getattr(kind, "__members__", {}).get(value, value)
    return value


def _filled(node: DictConfig, values: dict[str, Any]) -> DictConfig:
    """Unlike a merge, this lets no default of a dataclass come back that an override removed."""
    OmegaConf.set_struct(node, False)
    OmegaConf.set_readonly(node, False)
    for key in set(node.keys()) - set(values):
        del node[key]
    for key, value in values.items():
        default = node_at(node, key)
        if (
            isinstance(value, dict)
            and isinstance(default, DictConfig)
            and OmegaConf.get_type(default) not in (dict, None)
        ):
            _filled(default, value)  # whose class has no record
        else:
            node[key] = value
    OmegaConf.set_struct(node, None)
    return node


def _name_of(kind: type) -> str:
    """Classes that were made at run time may share a name, and are told apart by their members."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    with contextlib.suppress(ValueError, AttributeError, ImportError):
        if pkgutil.resolve_name(name) is kind:
            return name
    if dataclasses.is_dataclass(kind):
        members = [(field.name, str(field.type)) for field in dataclasses.fields(kind)]
    else:
        members = list(getattr(kind, "__members__", ()))
    return f"{name}#{hashlib.sha256(repr(members).encode()).hexdigest()[:8]}"


def _find(name: str) -> Any:
    """None for a class made at run time that this process has not made."""
    if "#" not in name:
        return pkgutil.resolve_name(name)
    qualname, waiting, seen = name.partition(":")[2].partition("#")[0], [object], set()
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if kind.__qualname__ == qualname and _name_of(kind) == name:
                return kind
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
    return None
