"""Lightning adds this callback to every Trainer by itself, through an entry point. It acts only in our ranks."""

import multiprocessing
import os
from importlib import import_module
from typing import Any

from hydra_launch.errors import UsageError
from hydra_launch.protocol import RUN_DIR_VARIABLE


def for_lightning() -> list[Any]:
    return [_guard("lightning.pytorch")] if RUN_DIR_VARIABLE in os.environ else []


def for_pytorch_lightning() -> list[Any]:
    return [_guard("pytorch_lightning")] if RUN_DIR_VARIABLE in os.environ else []


def _guard(package: str) -> Any:
    """Each of Lightning's two packages accepts only its own kind of callback."""
    members = {"setup": _check_ranks, "__reduce__": lambda self: (_guard, (package,))}
    return type("HydraLaunchGuard", (import_module(package).Callback,), members)()


def _check_ranks(self: Any, trainer: Any, pl_module: Any, stage: str) -> None:
    """Otherwise the ranks would train copies that never exchange a gradient. To test on one device is usual."""
    ranks, machines = int(os.environ["WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
    advice = f"Use Trainer(strategy='ddp', devices={ranks // machines}, num_nodes={machines}), or another num_gpus."
    if stage == "fit" and multiprocessing.parent_process() and (ranks > 1 or trainer.num_devices > 1):
        raise UsageError(
            f"this Trainer starts processes of its own, but hydra_launch starts one for each GPU. {advice}"
        )
    if stage == "fit" and trainer.num_devices * trainer.num_nodes != ranks:
        devices = trainer.num_devices * trainer.num_nodes
        raise UsageError(f"this Trainer is set up for {devices} of the run's {ranks} GPUs. {advice}")
