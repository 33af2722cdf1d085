"""Finds an interpolation that names no key, which would otherwise fail only once the job has left the queue."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from hydra_launch.config import keys
from hydra_launch.errors import UsageError, suggestion

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_FILLED_IN_LATER = ("gpu", "rank", "world_size", "hydra", "slurm.jobid")
_CHECKED_ELSEWHERE = ("script", "opts")


def check_references(config: dict[str, Any], only: Collection[str] | None = None) -> None:
    """`only` names the keys to look at. No resolver is called."""
    for key, value in keys.flatten(config):
        if not isinstance(value, str) or "${" not in value or key.partition(".")[0] in _CHECKED_ELSEWHERE:
            continue
        if only is not None and not any(f"{key}.".startswith(f"{name}.") for name in only):
            continue
        for dots, name in _REFERENCE.findall(value):
            path = [*(key.split(".")[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", name)]
            meant = ".".join(path)
            if not (f"{meant}.".startswith(tuple(f"{late}." for late in _FILLED_IN_LATER)) or _may_exist(config, path)):
                advice = suggestion(meant, dict(keys.flatten(config))) or f" Add it with +{meant}=..."
                raise UsageError(f"{key}: ${{{dots}{name}}} names no key.{advice}")


def _may_exist(node: Any, path: Sequence[str]) -> bool:
    for index, part in enumerate(path):
        if isinstance(node, dict):
            names = {str(key): key for key in node}
            if part not in names:
                return any(name.startswith(f"{part}.") for name in names) and index < len(path) - 1
            node = node[names[part]]
        elif isinstance(node, list) and part.lstrip("-").isdecimal() and -len(node) <= int(part) < len(node):
            node = node[int(part)]
        else:  # what another interpolation stands for is not known here
            return isinstance(node, str) and ("${" in node or node == "???")
    return True
