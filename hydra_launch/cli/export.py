"""`hydra-launch export`"""

import argparse
from pathlib import Path

from hydra_launch.cli.text import say
from hydra_launch.errors import UsageError
from hydra_launch.results.lookup import lookup_one
from hydra_launch.runs.checkpoints import locate_weights
from hydra_launch.runs.folder import SweepFolder


def export(args: argparse.Namespace) -> int:
    source, file = Path(args.run).expanduser(), Path(args.file).expanduser()
    if not source.exists() and source.name not in ("best", "latest"):
        source = lookup_one(args.run).path
    if SweepFolder(source).exists():
        raise UsageError(f"{args.run} is a sweep. Name one of its runs.")
    if file.suffix in (".pt", ".pth", ".ckpt", ".bin"):
        raise UsageError(f"export writes one safetensors file. In place of {file}, name one like model.safetensors.")
    locate_weights(source)  # a mistake is told before torch takes its seconds to load
    from hydra_launch.checkpoint import weights

    say(f"Wrote {weights.export(source, file, args.model)} to {file}")
    return 0
