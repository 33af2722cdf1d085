"""Weights from elsewhere (`launch.init_from`), and weights for elsewhere (`export`)."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hydra_launch.checkpoint.reader import Checkpoint, fitted, newest_whole
from hydra_launch.checkpoint.tracked import Restorer, load_weights, weights_of
from hydra_launch.errors import UsageError
from hydra_launch.libraries import peft
from hydra_launch.pytorch import devices
from hydra_launch.pytorch.peers import Peers
from hydra_launch.pytorch.private import COMPILED_PREFIX
from hydra_launch.runs.checkpoints import locate_weights
from hydra_launch.runs.files import write_json


class InitialWeights:
    """What a run starts from while it has no checkpoint of its own."""

    def __init__(self, source: Path, peers: Peers, device: torch.device, everything: bool) -> None:
        """From a checkpoint only models are taken, unless `everything` is asked for, as an evaluation does."""
        self.source, self._everything, self.used = source, everything, False
        paths = locate_weights(source)
        self.checkpoint = None if paths[0].is_file() else newest_whole(paths, peers, device)

    def fill(self, state: Mapping[str, Any]) -> None:
        """Each model takes the weights saved under its name. A single set goes to `model`, or else to the first."""
        models = sorted(
            (name for name, value in state.items() if isinstance(value, nn.Module)), key=lambda name: name != "model"
        )
        if self.checkpoint is None:
            if models and not self.used:
                self._fill_from_file(state[models[0]])
                self.used = True
            return
        saved, restorer = _models(self.checkpoint), Restorer(self.checkpoint.read)
        sources = {name: name for name in state if name in (self.checkpoint.trees if self._everything else saved)}
        if models and len(saved) == 1 and saved[0] not in state and not self.used:
            sources[models[0]] = saved[0]
        for name, source in sources.items():
            restorer.restore(name, state[name], self.checkpoint.trees[source])
            self.used = True

    def _fill_from_file(self, model: nn.Module) -> None:
        live, weights = weights_of(model), _read_file(self.source)
        if not weights.keys() & live.keys():
            weights = {key.removeprefix("module."): value for key, value in weights.items()}
        # safetensors files hold tied weights under one of their names.
        by_tensor = {id(live[key]): value for key, value in weights.items() if key in live}
        weights |= {
            key: by_tensor[id(value)] for key, value in live.items() if key not in weights and id(value) in by_tensor
        }
        for key, value in weights.items():
            if isinstance(live.get(key), DTensor):
                weights[key] = fitted(list(value.shape), [([0] * value.dim(), value)], live[key], value.device)
        try:
            load_weights(model, weights)
        except RuntimeError as error:
            if devices.is_device_error(error):
                raise
            raise UsageError(f"{self.source} does not fit the model: {' '.join(str(error).split())}") from error


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        content = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{path} is not a file of plain weights, and pickled code is never run. Save a state_dict() alone."
        ) from error
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a state_dict.")
    return {str(key).replace(COMPILED_PREFIX, ""): value for key, value in content.items()}


def _models(checkpoint: Checkpoint) -> list[str]:
    return [name for name, tree in checkpoint.trees.items() if isinstance(tree, dict) and "module" in tree]


def export(source: Path, target: Path, name: str | None) -> str:
    """Writes one model whole, under the keys that it has when bare, or its adapter. Returns what was written."""
    paths = locate_weights(source)
    checkpoint = None if paths[0].is_file() else newest_whole(paths, Peers(0, 1), torch.device("cpu"))
    if checkpoint is None:
        raise UsageError(f"{source} is a file, not a run or a checkpoint.")
    models = _models(checkpoint)
    name = name or (models[0] if len(models) == 1 else "model")
    if name not in models:
        raise UsageError(
            f"{checkpoint.path} has no model '{name}'. Choose with --model from: {', '.join(models) or 'none'}."
        )
    tree, restorer = checkpoint.trees[name], Restorer(checkpoint.read)
    if "adapter" in tree and target.suffix != ".safetensors":
        nodes, adapter = dict(tree["module"]["dict"]), tree["adapter"]
        _save({key: restorer.value(nodes[ours]) for key, ours in adapter["keys"].items()}, target / peft.WEIGHTS_FILE)
        write_json(target / peft.CONFIG_FILE, adapter["config"])
        return f"the adapter of '{name}' at step {checkpoint.step}"
    if target.is_dir():
        raise UsageError(f"{target} is a folder, and '{name}' has no PEFT adapter. Name a file like model.safetensors.")
    _save(restorer.value(tree["module"]), target)
    return f"'{name}' at step {checkpoint.step}"


def _save(weights: dict[str, Any], file: Path) -> None:
    if others := [key for key, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise UsageError(f"{others[0]} is not a tensor, so safetensors cannot hold it.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        ordinary = file.stat().st_mode  # safetensors would leave it readable by its owner alone
        safetensors.torch.save_file({key: value.contiguous() for key, value in weights.items()}, file, {"format": "pt"})
        file.chmod(ordinary)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot write {file}: {error}") from error
