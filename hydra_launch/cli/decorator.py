"""`@hydra_launch.main`, in place of `@hydra.main`."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra import version

from hydra_launch.cli.main import run
from hydra_launch.config.compose import App
from hydra_launch.config.private_hydra import locate_app
from hydra_launch.config.target import APP
from hydra_launch.rank import handover

Task = Callable[[Any], Any]


def main(
    config_path: str | None = None, config_name: str | None = None, version_base: str | None = None
) -> Callable[[Task], Any]:
    """Gives a Hydra app the launcher's keys and commands. Each rank runs the app's program up to this function."""

    def decorate(task: Task) -> Callable[..., Any]:
        @functools.wraps(task)
        def launch(config: Any = None) -> Any:
            if config is not None:
                return task(config)
            if version_base is not None:
                version.setbase(version_base)
            if handover.call:
                return handover.call(task)
            name, folder = locate_app(task, config_path)
            app = App(name, (folder,) if folder else (), config_name, f"{_program()}:{APP}")
            if status := run(sys.argv[1:], app):
                sys.exit(status)
            return None

        return launch

    return decorate


def _program() -> str:
    """The module or file that was started."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec.name if spec else os.path.relpath(Path(sys.argv[0]).resolve())
