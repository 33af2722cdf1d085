"""Turns a run's frozen config back into what the user's function expects from Hydra."""

import copy
import os
import pkgutil
from typing import Any

import torch.distributed as dist
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from omegaconf import DictConfig, OmegaConf

from hydra_launch.config.freeze import dotted, escaped, freeze, replaced, resolver_calls
from hydra_launch.config.overrides import plain
from hydra_launch.config.private_omegaconf import declare_type, node_at
from hydra_launch.config.target import APP
from hydra_launch.runs.files import read_json, write_json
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
    config = _with_types(config, run.record.types)
    OmegaConf.set_struct(config, True)
    _start_hydra(config, run)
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


def _with_types(config: DictConfig, types: dict[str, str]) -> DictConfig:
    """Gives nodes their dataclasses back, so that enums, paths and `to_object` work."""
    typed = OmegaConf.create()
    for path, name in types.items():
        node = OmegaConf.structured(pkgutil.resolve_name(name))
        OmegaConf.set_struct(node, False)
        OmegaConf.set_readonly(node, False)
        if path:
            OmegaConf.update(typed, path, node, merge=False, force_add=True)
        else:
            typed = node
    if not types:
        return config
    _overwrite(typed, plain(config))
    return typed


def _overwrite(node: DictConfig, values: dict[str, Any]) -> None:
    """Unlike a merge, this lets no default of a dataclass come back that an override removed."""
    for key in set(node.keys()) - set(values):
        del node[key]
    for key, value in values.items():
        child = node_at(node, key)
        if isinstance(child, DictConfig) and isinstance(value, dict) and OmegaConf.get_type(child) not in (dict, None):
            OmegaConf.set_struct(child, False)
            _overwrite(child, value)
            OmegaConf.set_struct(child, None)
        elif isinstance(child, DictConfig) and isinstance(value, dict) and OmegaConf.get_type(child) is dict:
            _overwrite(child, value)
        else:
            node[key] = value


def _start_hydra(config: DictConfig, run: RunFolder) -> None:
    """`HydraConfig`, logging, `env_set` and `chdir`, as `@hydra.main` would leave them."""
    hydra, folder = copy.deepcopy(run.record.hydra), escaped(str(run.path))
    hydra["runtime"]["output_dir"] = hydra["run"]["dir"] = folder
    hydra["job"]["id"] = os.environ.get("SLURM_JOB_ID", str(hydra["job"]["num"]))
    if dist.get_rank() or not config.entry.endswith(f":{APP}"):  # a file has one writer
        handlers = hydra["job_logging"].get("handlers") or {}
        files = {name for name, handler in handlers.items() if "filename" in handler}
        hydra["job_logging"] = _without_handlers(hydra["job_logging"], files)
    whole = OmegaConf.create(plain(config) | {"hydra": hydra})
    declare_type(whole.hydra, HydraConf)  # which HydraConfig insists on; Hydra checked the values already
    HydraConfig.instance().set_config(whole)
    configure_log(whole.hydra.job_logging, whole.hydra.verbose)
    os.environ.update(whole.hydra.job.env_set)
    if whole.hydra.job.chdir:
        os.chdir(run.path)


def _without_handlers(node: Any, names: set[str]) -> Any:
    if isinstance(node, list):
        return [item for item in node if item not in names]
    if isinstance(node, dict):
        return {key: _without_handlers(value, names) for key, value in node.items() if key not in names}
    return node
