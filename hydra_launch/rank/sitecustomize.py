"""Runs at the start of every Python that a rank starts, a script's among them. It lies first on their path."""

import os
import sys
from importlib import import_module, machinery, util


def _run_the_users_own() -> None:
    others = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    others = [entry for entry in others if not os.path.basename(entry).startswith("hydra-launch-")]  # an outer run's
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036 - a tool that the code calls may bring an older one
        import_module("hydra_launch.rank.imports").redirect()
        import_module("hydra_launch.libraries.wandb_service").shield()
    _run_the_users_own()
