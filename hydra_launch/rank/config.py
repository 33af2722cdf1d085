"""Turns a run's frozen config back into what the user's function expects from Hydra."""

import contextlib
import copy
import os
from typing import Any

import torch.distributed as dist
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_launch.config.freeze import dotted, escaped, freeze, replaced, resolver_calls
from hydra_launch.config.overrides import plain
from hydra_launch.config.private_omegaconf import declare_type
from hydra_launch.config.target import APP
from hydra_launch.config.value_types import with_types
from hydra_launch.runs.files import read_json, write_json, write_text
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.snapshot import Snapshot


def prepare(config: DictConfig, run: RunFolder, snapshot: Snapshot) -> DictConfig:
    setup_globals()
    _freeze_the_rest(config, run)
    if config.config_file:
        config.config_file = escaped(str(snapshot.copy_of(config.config_file)))
        given = any(option.startswith("train.output_dir=") for option in config.opts)
        if config.config_file.endswith(".py") and not given:  # as detectron2's LazyConfig takes it
            quoted = str(run.path).replace("'", "\\'")
            config.opts.append(
                escaped(f"train.output_dir='{quoted}'" if set(quoted) & set("=, '") else f"train.output_dir={quoted}")
            )
    config = with_types(config, run.record.types)
    OmegaConf.set_struct(config, True)
    _start_hydra(config, run, snapshot)
    return config


def _freeze_the_rest(config: DictConfig, run: RunFolder) -> None:
    """Resolvers that the entry's own module registers are evaluated by rank 0, at the first attempt."""
    calls = resolver_calls(plain(config))
    if not calls:
        return
    shared: list[Any] = [None]
    if dist.get_rank() == 0:
        known = {
            path: value
            for path, text in calls.items()
            for key, was, value in read_json(run.late_values) or []
            if (key, was) == (dotted(path), text)
        }
        # These differ between ranks and attempts, so whatever uses them stays unevaluated.
        neutral = {
            key: value
            for key, value in plain(config).items()
            if key not in ("gpu", "rank", "world_size", "machine_rank")
        }
        for path, value in known.items():
            neutral = replaced(neutral, path, value)
        known |= freeze(OmegaConf.create(neutral), {path: text for path, text in calls.items() if path not in known})
        write_json(run.late_values, [[dotted(path), calls[path], value] for path, value in known.items()])
        shared = [known]
    dist.broadcast_object_list(shared)
    for path, value in shared[0].items():
        OmegaConf.update(config, dotted(path), value, merge=False)


def set_variables(config: DictConfig, run: RunFolder) -> None:
    """`hydra.job.env_set`, before CUDA starts and reads them. Those that cannot be resolved yet follow in `prepare`."""
    if names := run.record.hydra["job"]["env_set"]:
        setup_globals()
        whole = _with_hydra(config, run)
        for name in names:
            with contextlib.suppress(OmegaConfBaseException):
                os.environ[name] = str(whole.hydra.job.env_set[name])


def _with_hydra(config: DictConfig, run: RunFolder) -> DictConfig:
    """The config with Hydra's own node, which it makes the one of `HydraConfig`."""
    hydra, folder = copy.deepcopy(run.record.hydra), escaped(str(run.path))
    hydra["runtime"]["output_dir"] = hydra["run"]["dir"] = folder
    hydra["job"]["id"] = os.environ.get("SLURM_JOB_ID", str(hydra["job"]["num"]))
    if not _writes_hydras_files(config):
        handlers = hydra["job_logging"].get("handlers") or {}
        files = {name for name, handler in handlers.items() if "filename" in handler}
        hydra["job_logging"] = _without_handlers(hydra["job_logging"], files)
    whole = OmegaConf.create(plain(config) | {"hydra": hydra})
    declare_type(whole.hydra, HydraConf)  # which HydraConfig insists on; Hydra checked the values already
    HydraConfig.instance().set_config(whole)
    return whole


def _writes_hydras_files(config: DictConfig) -> bool:
    return os.environ["RANK"] == "0" and config.entry.endswith(f":{APP}")  # a file has one writer


def _start_hydra(config: DictConfig, run: RunFolder, snapshot: Snapshot) -> None:
    """`HydraConfig`, logging, `env_set`, `.hydra/`, `hydra.compose` and `chdir`, as `@hydra.main` would leave them."""
    hydra = _with_hydra(config, run).hydra
    configure_log(hydra.job_logging, hydra.verbose)
    os.environ.update({name: str(value) for name, value in hydra.job.env_set.items()})
    if config.entry.endswith(f":{APP}"):
        from hydra_launch.config.private_hydra import become_global  # which the app has loaded, and an entry need not

        sources = [source for source in hydra.runtime.config_sources if source.provider in ("main", "hydra_launch")]
        folders = [str(snapshot.copy_of(s.path)) if s.schema == "file" else f"{s.schema}://{s.path}" for s in sources]
        become_global(hydra.job.name, folders)
    if _writes_hydras_files(config) and hydra.output_subdir:
        folder, mode = run.path / hydra.output_subdir, run.config.stat().st_mode & 0o666
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in {
            "config": config,
            "hydra": {"hydra": plain(hydra)},
            "overrides": hydra.overrides.task,
        }.items():
            write_text(folder / f"{name}.yaml", OmegaConf.to_yaml(content), mode=mode)
    if hydra.job.chdir:
        os.chdir(run.path)


def _without_handlers(node: Any, names: set[str]) -> Any:
    if isinstance(node, list):
        return [item for item in node if item not in names]
    if isinstance(node, dict):
        return {key: _without_handlers(value, names) for key, value in node.items() if key not in names}
    return node
