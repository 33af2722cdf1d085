"""What this process knows of its run, taken before the user's code can change the config."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from hydra_launch.config import keys
from hydra_launch.config.names import folder_name
from hydra_launch.config.settings import Settings, read_settings
from hydra_launch.protocol import RUN_DIR_VARIABLE
from hydra_launch.runs.folder import OUTPUTS, RunFolder


@dataclass(frozen=True)
class Context:
    folder: RunFolder
    settings: Settings
    seed: int
    init_from: Path | None

    @staticmethod
    def of(folder: RunFolder, config: DictConfig, settings: Settings) -> "Context":
        source = config.launch.init_from
        return Context(
            folder,
            settings,
            seed_of(config, folder),
            Path(folder.record.cwd, Path(source).expanduser()) if source else None,
        )


of_entry: Context | None = None  # set by the launcher, which also sees for itself when an entry ends


def current() -> Context:
    """A script started by plain `python` or torchrun has the defaults, and a folder named after its command."""
    if of_entry:
        return of_entry
    command = folder_name([" ".join([Path(sys.argv[0]).stem, *sys.argv[1:]])])
    folder = RunFolder(Path(os.environ.get(RUN_DIR_VARIABLE) or OUTPUTS / command).absolute())
    config = folder.load_config() if folder.exists() else OmegaConf.create(keys.TOP)
    return Context.of(folder, config, read_settings(config))


def seed_of(config: DictConfig, run: RunFolder) -> int:
    seed = OmegaConf.select(config, "seed", default=0, throw_on_resolution_failure=False)
    if seed is None:  # unseeded, yet every attempt of one run must draw what the first did
        return int(run.id[:8], 16)
    # An app's own `seed` may be anything, and one from the environment is text.
    return int(seed) if isinstance(seed, int) or str(seed).isdecimal() else 0
