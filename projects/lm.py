"""A language model on a stream of text, under a budget of steps: a small transformer, or LoRA on a pretrained one."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn
from torch.nn import functional as F

from hydra_launch.errors import UsageError
from projects.loop import Batch, Task, train
from projects.text import Windows, passages_of


def main(cfg: DictConfig) -> dict[str, float]:
    if not cfg.steps:
        raise UsageError("lm trains under a budget of steps, not of epochs. Set steps=N.")
    net, encode = with_lora(cfg) if cfg.model.pretrained else from_scratch(cfg)
    train_text, test_text = streamed(cfg.data) if cfg.data.stream else passages_of(cfg.data.path, cfg.seed or 0)
    test_data = list(itertools.islice(Windows(test_text, encode, cfg.data.context), cfg.data.test_windows))
    if not test_data:
        raise UsageError(f"the text that is held out is shorter than one window of data.context={cfg.data.context}.")

    def losses(model: nn.Module, batch: Batch) -> Tensor:
        """The mean over each window's tokens."""
        output = model(batch[0])
        logits = getattr(output, "logits", output).flatten(0, 1)
        return F.cross_entropy(logits, batch[1].flatten(), reduction="none").view_as(batch[1]).mean(1)

    layers = max((part for part in net.modules() if isinstance(part, nn.ModuleList)), key=len)
    task = Task(
        net,
        Windows(train_text, encode, cfg.data.context),
        test_data,
        loss=lambda model, batch: losses(model, batch).mean(),
        scores=lambda model, batch: {"val_loss": losses(model, batch)},
        blocks=list(layers),
        best="min",
    )
    return train(cfg, task)


def from_scratch(cfg: DictConfig) -> tuple[nn.Module, Callable[[str], list[int]]]:
    return Net(cfg.data.context, cfg.model.width, cfg.model.heads, cfg.model.depth), lambda text: list(text.encode())


def with_lora(cfg: DictConfig) -> tuple[nn.Module, Callable[[str], list[int]]]:
    peft, transformers, name = extra("peft"), extra("transformers"), cfg.model.pretrained
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load model.pretrained={name}: {error}") from error
    lora: Any = OmegaConf.to_object(cfg.lora)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=lora["targets"],
    )
    return peft.get_peft_model(base, config), lambda text: tokenizer.encode(text, verbose=False)


def streamed(data: DictConfig) -> tuple[Any, Any]:
    """Its first 200 rows are held out."""
    try:
        rows = extra("datasets").load_dataset(data.stream, split="train", streaming=True)
        columns = list(next(iter(rows)))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load data.stream={data.stream}: {error}") from error
    if data.column not in columns:
        raise UsageError(
            f"{data.stream} has no column '{data.column}'. Set data.column to one of: {', '.join(columns)}."
        )
    rows = rows.map(lambda text: {"text": f"{text}\n"}, input_columns=data.column)
    return rows.skip(200), rows.take(200)


def extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"this needs {name}, which the `lm` extra installs.") from error


class Net(nn.Module):
    def __init__(self, context: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        for embedding in (self.bytes, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.bytes(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        future = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return self.head(x)
