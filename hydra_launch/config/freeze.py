"""Evaluates resolvers such as `${now:...}` once, so that all ranks and attempts see one value.

References to other keys stay references. Whatever reads the environment is left for the node.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_launch.config.private_omegaconf import without_resolvers

KeyPath = tuple[Any, ...]

_CALL = re.compile(r"\$\{\s*(?!oc\.|hydra\s*:)[\w.-]+\s*:")
_NOT_YET = object()


def dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


def resolver_calls(tree: Any, path: KeyPath = ()) -> dict[KeyPath, str]:
    """The values in a plain config that call a resolver."""
    if isinstance(tree, str):
        return {path: tree} if _CALL.search(tree) else {}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    return {found: text for key, value in items for found, text in resolver_calls(value, (*path, key)).items()}


def replaced(tree: Any, path: Sequence[Any], value: Any) -> Any:
    """A copy of a plain config with one value replaced. All else is shared with the original."""
    if not path:
        return value
    copy = tree.copy()
    copy[path[0]] = replaced(tree[path[0]], path[1:], value) if path[1:] else value
    return copy


def spans(text: str) -> Iterator[str]:
    """Cuts text into its outermost `${...}` parts and what lies between them."""
    start = depth = 0
    for match in re.finditer(r"\\\$\{|\$\{|[{}]", text):
        if match[0] == "${" and not depth:
            yield text[start : match.start()]
            start, depth = match.start(), 1
        elif depth:
            depth += -1 if match[0] == "}" else 1
            if not depth:
                yield text[start : match.end()]
                start = match.end()
    yield text[start:]


def escaped(value: Any) -> Any:
    """Keeps OmegaConf from reading `${` in a plain value as an interpolation."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    return [escaped(item) for item in value] if isinstance(value, list) else value


def freeze(config: DictConfig, calls: dict[KeyPath, str]) -> dict[KeyPath, Any]:
    """The new value of each call that can be evaluated here. `config` is left as it was."""
    pending, frozen = dict(calls), {}

    def settle(path: KeyPath) -> None:
        text = pending.pop(path)
        # What a value refers to goes first, or a random resolver would be drawn twice.
        for other in list(pending):
            if other in pending and re.search(rf"[{{.]{re.escape(str(other[-1]))}\s*}}", text):
                settle(other)
        value = _freeze_text(config, path, text)
        _assign(config, path, value)
        if value != text:
            frozen[path] = value

    with without_resolvers("oc.env", "hydra"):
        while pending:
            settle(next(iter(pending)))
    for path, text in calls.items():
        _assign(config, path, text)
    return frozen


def without_secrets(config: DictConfig | ListConfig) -> Any:
    """A plain copy with every value resolved, except those that read the environment."""
    copy: Any = OmegaConf.to_container(config)
    with without_resolvers("oc.env"):
        for key in copy if isinstance(copy, dict) else range(len(copy)):
            with contextlib.suppress(OmegaConfBaseException):
                value = config[key]
                copy[key] = without_secrets(value) if OmegaConf.is_config(value) else escaped(value)
    return copy


def _freeze_text(config: DictConfig, path: KeyPath, text: str) -> Any:
    parts = [part for part in spans(text) if part]
    for index, part in enumerate(parts):
        if not (part.startswith("${") and _CALL.search(part)):
            continue
        value = _evaluate(config, path, part) if _CALL.match(part) else _NOT_YET
        if value is _NOT_YET:
            parts[index] = "${" + _freeze_text(config, path, part[2:])
        elif len(parts) == 1:
            return escaped(value)
        else:
            parts[index] = escaped(str(value))
    return "".join(parts)


def _evaluate(config: DictConfig, path: KeyPath, call: str) -> Any:
    try:
        value = _assign(config, path, call)[path[-1]]
        # The detour refuses what YAML cannot hold, such as a class.
        return OmegaConf.to_container(OmegaConf.create([value]), enum_to_str=True)[0]  # type: ignore[index]
    except OmegaConfBaseException:
        return _NOT_YET


def _assign(config: DictConfig, path: KeyPath, value: Any) -> Any:
    parent: Any = config
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return parent
