"""`hydra-launch export`"""

import argparse
from pathlib import Path

from hydra_launch.commands.lookup import lookup_one
from hydra_launch.commands.text import say
from hydra_launch.errors import UsageError
from hydra_launch.runs.checkpoints import locate_weights


def export(args: argparse.Namespace) -> int:
    source, file = Path(args.run).expanduser(), Path(args.file).expanduser()
    if not source.exists() and source.name not in ("best", "latest"):
        source = lookup_one(args.run).path
    if file.is_dir():
        raise UsageError(f"{file} is a folder. Name the file to write, such as model.safetensors.")
    locate_weights(source)  # a mistake is told before torch takes its seconds to load
    from hydra_launch.training.checkpoint import weights

    say(f"Wrote {weights.export(source, file, args.model)} to {file}")
    return 0
