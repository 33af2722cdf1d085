"""`hydra-launch init`"""

import argparse
import shutil
from pathlib import Path

from hydra_launch.cli.text import say
from hydra_launch.config.layout import BUNDLED

_STARTER = Path(__file__).with_name("starter")

_FILES = {
    "launch.py": _STARTER / "launch.py.txt",
    "train.py": _STARTER / "train.py.txt",
    "configs/config.yaml": _STARTER / "configs/config.yaml",
    "configs/slurm/mycluster.yaml": BUNDLED / "configs/slurm/mycluster.yaml",
    ".gitignore": _STARTER / "gitignore.txt",
}


def init(args: argparse.Namespace) -> int:
    for name, source in _FILES.items():
        path = Path(name)
        if path.exists() or path.is_symlink():
            say(f"kept     {name}")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)
        say(f"created  {name}")
    say("\nTrain with `python launch.py`, and on Slurm with `python launch.py +slurm=mycluster`.")
    return 0
