"""Calls the user's function on one rank, with its device set and its process group ready."""

import faulthandler
import importlib
import importlib.util
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from hydra_launch.config.settings import Settings
from hydra_launch.config.target import APP, is_file
from hydra_launch.errors import UsageError
from hydra_launch.protocol import DUMP_SIGNAL, Arrived, Connected, Failure, Returned
from hydra_launch.pytorch import devices, rng
from hydra_launch.rank import config as rank_config
from hydra_launch.rank import handover
from hydra_launch.rank.heartbeat import start_heartbeat
from hydra_launch.runs.attempt import Cause
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.snapshot import Snapshot
from hydra_launch.training import context
from hydra_launch.training import run as training
from hydra_launch.training.children import shield_children
from hydra_launch.training.stopping import Stopped
from hydra_launch.training.supervisor_channel import channel

_MISTAKES = (UsageError, OmegaConfBaseException, ImportError, SyntaxError)


class _BadGpu(Exception):
    pass


class _NoConnection(_BadGpu):
    """Which end of the link is at fault shows only in who fails first, and in whether a peer has died."""


def run_entry(run: RunFolder, config: DictConfig, settings: Settings, snapshot: Snapshot, dist_url: str) -> None:
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL)
    if settings.hang_timeout:
        start_heartbeat(settings.hang_timeout)
    shield_children()
    imported = False

    def call(function: Callable[[DictConfig], Any]) -> NoReturn:
        nonlocal imported
        imported = True
        rank_config.set_variables(config, run)
        device = _checked_device(settings)
        channel().send(Arrived())
        _connect(device, dist_url, settings)
        if detectron2 := sys.modules.get("detectron2.utils.comm"):
            detectron2.create_local_process_group(int(os.environ["LOCAL_WORLD_SIZE"]))
        prepared = rank_config.prepare(config, run, snapshot)
        context.of_entry = context.Context.of(run, prepared, settings)
        rng.seed(context.seed_of(prepared, run), torch.distributed.get_rank())
        _finish(function(prepared))

    try:
        assert settings.entry
        location, _, name = settings.entry.rpartition(":")
        rng.seed(context.seed_of(config, run), int(os.environ["RANK"]))
        sys.argv = [location]
        try:
            if name == APP:
                handover.call = call
                _run_app(location, snapshot)
            call(getattr(_import(location, snapshot), name))
        except SystemExit as leaving:
            if isinstance(leaving, Stopped | _Finished) or leaving.code or not imported:
                raise
            _finish(None)
    except (Stopped, _Finished):
        raise
    except BaseException as error:
        _report(error, imported)


class _Finished(SystemExit):
    pass


def _finish(result: Any) -> NoReturn:
    """Whether to return is to have completed is for the judge to say."""
    training.finish()
    result = OmegaConf.to_container(result, resolve=True) if OmegaConf.is_config(result) else result
    channel().send(Returned(_with_text_keys(result) if os.environ["RANK"] == "0" else None))
    raise _Finished(0)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _report(error: BaseException, imported: bool) -> NoReturn:
    ours = isinstance(error, UsageError | _BadGpu)
    trace = "" if ours else _traceback(error)
    print(trace or f"error: {error}", file=sys.stderr, flush=True)
    lines = str(error).strip().splitlines() or [""]
    # A DataLoader wraps its worker's traceback, which ends with the cause.
    line = lines[-1] if lines[0].startswith("Caught ") else lines[0]
    message = line if ours else f"{type(error).__name__}: {line}"
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        message += f". Add it with +{error.full_key}=..."
    training.salvage()
    channel().send(Failure(_cause(error, imported), message, trace, is_victim=isinstance(error, _NoConnection)))
    # Staying until the supervisor's KILL keeps the other ranks from failing as well, and being blamed.
    while True:
        signal.pause()


def _cause(error: BaseException, imported: bool) -> Cause:
    """How it looks from here. The judge knows whether this code has run before."""
    if isinstance(error, _BadGpu):
        return Cause.BAD_GPU
    may_pass = imported or isinstance(error, OSError | MemoryError)
    return Cause.EXCEPTION if may_pass and not isinstance(error, _MISTAKES) else Cause.MISTAKE


def _traceback(error: BaseException) -> str:
    """The frames of this file and of OmegaConf say nothing about the user's fault."""
    found = traceback.TracebackException.from_exception(error)
    found.stack[:] = [
        frame for frame in found.stack if frame.filename != __file__ and "/omegaconf/" not in frame.filename
    ]
    return "".join(found.format(chain=not isinstance(error, OmegaConfBaseException)))


def _checked_device(settings: Settings) -> torch.device:
    required = settings.device == "cuda" or (
        settings.device == "auto" and bool(settings.profile and settings.profile.wants_gpus)
    )
    if required and not torch.backends.cuda.is_built():
        raise UsageError(f"torch {torch.__version__} has no CUDA. Install one that has, or set launch.device=cpu.")
    try:
        device = devices.pick_device()
        if required and device.type != "cuda":
            raise RuntimeError("torch finds no usable GPU (to train on CPUs, set launch.device=cpu)")
        ones = torch.ones(64, 64, device=device)
        if (ones @ ones).sum().item() != 64**3:
            raise RuntimeError("a matrix product came out wrong")
    except (RuntimeError, AssertionError) as error:
        raise _BadGpu(str(error)) from error
    if device.type == "cpu" and settings.device == "auto" and os.environ["RANK"] == "0":
        ranks = int(os.environ["WORLD_SIZE"])
        print(f"No GPU found: running {ranks} CPU rank{'s' * (ranks > 1)} over gloo.")
    return device


def _connect(device: torch.device, url: str, settings: Settings) -> None:
    """NCCL connects at its first collective, where a dead link would look like a fault of the user's code."""
    try:
        devices.join_process_group(device, url)
        if settings.num_machines > 1:
            torch.distributed.all_reduce(ranks := torch.ones(1, device=device))
            if ranks.item() != torch.distributed.get_world_size():
                raise RuntimeError("an all-reduce came out wrong")
    except RuntimeError as error:
        if settings.num_machines == 1:
            raise
        raise _NoConnection(f"it cannot exchange data with the other ranks: {error}") from error
    channel().send(Connected())


def _import(location: str, snapshot: Snapshot) -> Any:
    if not is_file(location):
        return importlib.import_module(location)
    file = snapshot.copy_of(location)
    # Under its own name, so that spawned DataLoader workers can import it too.
    name = Path(location).stem if Path(location).stem not in sys.modules else "entry"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_app(location: str, snapshot: Snapshot) -> NoReturn:
    """Runs a Hydra app as the program that it is, up to its decorated function."""
    if is_file(location):
        runpy.run_path(str(snapshot.copy_of(location)), run_name="__main__")
    else:
        runpy.run_module(location, run_name="__main__", alter_sys=True)
    raise UsageError(f"{location} ended without calling its @hydra_launch.main function.")
