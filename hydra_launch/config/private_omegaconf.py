"""Every use of OmegaConf's private parts, with tests in test_private_hydra.py. A supervisor does not load Hydra."""

import contextlib
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig
from omegaconf.basecontainer import BaseContainer


@contextlib.contextmanager
def without_resolvers(*names: str) -> Iterator[None]:
    registered = BaseContainer._resolvers
    hidden = {name: registered.pop(name) for name in names if name in registered}
    try:
        yield
    finally:
        registered.update(hidden)


def node_at(config: DictConfig, key: str) -> Any:
    """Neither resolved nor required to exist."""
    return config._get_node(key, validate_access=False)


def declare_type(config: DictConfig, kind: type) -> None:
    """Without the checks of a merge."""
    config._metadata.object_type = kind
