"""Describes a PEFT adapter in a checkpoint, so that it can be exported without the model."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def adapter_in(module: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any] | None:
    """The active adapter's config, and for each key of its file the key of that tensor among `weights`."""
    peft = sys.modules.get("peft")
    model: Any = next((part for part in module.modules() if isinstance(part, peft.PeftModel)), None) if peft else None
    if peft is None or model is None or not isinstance(name := model.active_adapter, str):
        return None
    config = model.peft_config[name]
    if config.is_prompt_learning:  # what PEFT saves of those is computed, and is none of the weights
        return None
    state = model.state_dict(keep_vars=True)
    # Left to decide about the embeddings, PEFT would ask the hub.
    chosen = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
    ours = {id(tensor): key for key, tensor in weights.items()}
    if not all(id(tensor) in ours for tensor in chosen.values()):
        return None
    return {
        "config": json.loads(json.dumps(config.to_dict() | {"inference_mode": True}, default=_plain)),
        "keys": {key: ours[id(tensor)] for key, tensor in chosen.items()},
    }


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
