"""A character-level transformer from sources to targets: by default, sums with their working."""

import csv
import io
import random
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from hydra_launch.errors import UsageError
from projects.loop import Batch, Task, train

PAD, START, END = range(3)


def main(cfg: DictConfig) -> dict[str, float]:
    pairs = read_pairs(Path(cfg.data.path).expanduser()) if cfg.data.path else sums(cfg.data.problems, cfg.data.digits)
    letters = ["", "", "", *sorted({letter for pair in pairs for text in pair for letter in text})]
    numbers = {letter: number for number, letter in enumerate(letters)}
    sources, targets = (encode(texts, numbers) for texts in zip(*pairs, strict=True))
    held_out = torch.arange(len(pairs)) % max(20, len(pairs) // 500) == 0
    train_data, test_data = (TensorDataset(sources[part], targets[part]) for part in (~held_out, held_out))
    net = Net(len(letters), max(sources.shape[1], targets.shape[1]), **cfg.model)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        source, target = batch
        return F.cross_entropy(model(source, target[:, :-1]).transpose(1, 2), target[:, 1:], ignore_index=PAD)

    def decode(row: list[int]) -> str:
        return "".join(letters[number] for number in row[: [*row, END].index(END)])

    def scores(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        source, target = batch
        guess = target[:, :1]
        while guess.shape[1] < target.shape[1]:  # as many passes on every rank, which FSDP needs
            guess = torch.cat([guess, model(source, guess)[:, -1:].argmax(-1)], 1)
        texts = list(zip(map(decode, guess.tolist()), map(decode, target.tolist()), strict=True))
        answers = [[text.rpartition(cfg.data.answer_after)[2] for text in pair] for pair in texts]
        found = {"exact_match": texts, "answer_accuracy": answers}
        return {name: torch.tensor([a == b for a, b in both], device=source.device) for name, both in found.items()}  # type: ignore[attr-defined]

    return train(cfg, Task(net, train_data, test_data, loss, scores, blocks=[*net.encoder, *net.decoder]))


def sums(count: int, digits: int) -> list[tuple[str, str]]:
    """Distinct problems such as 478+256, whose target gives each column's total from the right: 14 13 07#0734."""
    pairs = []
    for number in random.Random(0).sample(range(100**digits), min(count, 100**digits)):
        a, b = divmod(number, 10**digits)
        columns = [(a % (10 * place) + b % (10 * place)) // place for place in (10**power for power in range(digits))]
        pairs.append(
            (f"{a:0{digits}}+{b:0{digits}}", " ".join(f"{total:02}" for total in columns) + f"#{a + b:0{digits + 1}}")
        )
    return pairs


def read_pairs(path: Path) -> list[tuple[str, str]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read data.path={path} as UTF-8 text: {error}") from error
    try:
        rows = list(csv.reader(io.StringIO(text), "excel-tab", strict=True))
    except csv.Error:
        rows = []
    if not rows or any(len(row) != 2 for row in rows if "".join(row).strip()):  # then its quotes are part of the text
        rows = [line.split("\t") for line in text.split("\n")]
    pairs = []
    for number, row in enumerate(rows, 1):
        if "".join(row).strip():
            if len(row) != 2:
                raise UsageError(f"{path}, line {number}: expected a source, one tab and a target.")
            pairs.append((row[0], row[1]))
    if len(pairs := list(dict.fromkeys(pairs))) < 2:  # a repeated pair would be both trained on and held out
        raise UsageError(f"{path} needs some pairs to train on, and one to hold out.")
    return pairs


def encode(texts: tuple[str, ...], numbers: dict[str, int]) -> Tensor:
    longest = max(map(len, texts))
    return torch.tensor(
        [[START, *map(numbers.__getitem__, text), END, *[PAD] * (longest - len(text))] for text in texts]
    )


class Net(nn.Module):
    def __init__(self, letters: int, length: int, width: int, heads: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(letters, width), nn.Embedding(length, width)
        self.encoder, self.decoder = (
            nn.ModuleList(
                layer(width, heads, 4 * width, dropout, batch_first=True, norm_first=True) for _ in range(depth)
            )
            for layer in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, letters))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        memory, x = (
            self.letters(row) + self.places(torch.arange(row.shape[1], device=row.device)) for row in (source, target)
        )
        for layer in self.encoder:
            memory = layer(memory, src_key_padding_mask=source == PAD)
        memory, future = self.norm(memory), nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for layer in self.decoder:
            x = layer(x, memory, tgt_mask=future, memory_key_padding_mask=source == PAD, tgt_is_causal=True)
        return self.head(x)
