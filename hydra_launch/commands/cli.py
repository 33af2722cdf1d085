"""`hydra-launch init` writes this import into users' projects, so it never moves."""

from hydra_launch.cli.main import main

__all__ = ["main"]
