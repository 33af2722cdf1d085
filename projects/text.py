"""Text as a stream of windows of tokens. Each part can say where it is, so a resume reads nothing twice."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from hydra_launch.errors import UsageError

PASSAGE = 1000  # characters, and on to the end of the line


class Passages:
    """Parts of a file, in another order on each pass."""

    def __init__(self, open_file: Callable[[], BinaryIO], spans: Sequence[tuple[int, int]], seed: int) -> None:
        self.open_file, self.spans, self.seed = open_file, spans, seed
        self.epoch = self.done = 0

    def __iter__(self) -> Iterator[dict[str, str]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.spans))
        with self.open_file() as file:
            for index in order[self.done :]:
                start, end = self.spans[index]
                file.seek(start)
                self.done += 1
                yield {"text": decode(file.read(end - start))}
        self.done = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


def passages_of(path: str | None, seed: int) -> tuple[Passages, Passages]:
    """To train on, and every twentieth to hold out."""

    def open_file() -> BinaryIO:
        return Path(path).expanduser().open("rb") if path else io.BytesIO("".join(topics.values()).encode())

    spans, start, end, length = [], 0, 0, 0
    try:
        with open_file() as file:
            for line in file:
                end, length = end + len(line), length + len(decode(line))
                if length >= PASSAGE:
                    spans.append((start, end))
                    start, length = end, 0
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read data.path={path} as UTF-8 text: {error}") from error
    spans += [(start, end)] * (length > 0)
    if len(spans) < 2:
        raise UsageError(f"data.path={path} needs several lines, and over {PASSAGE:,} characters, to hold some out.")
    kept = [span for index, span in enumerate(spans) if index % 20]
    return Passages(open_file, kept, seed), Passages(open_file, spans[::20], seed=0)


def decode(data: bytes) -> str:
    return data.decode("utf-8-sig").replace("\r\n", "\n")


class Windows(IterableDataset[tuple[Tensor, Tensor]]):
    """Packs the tokens of rows of text into windows: the tokens, and for each the one that follows it."""

    def __init__(self, dataset: Any, encode: Callable[[str], list[int]], context: int) -> None:
        self.dataset, self.encode, self.context = dataset, encode, context
        self.tokens: list[int] = []  # read, and in no window yet
        self.loaded: Any = None  # a Hugging Face stream shows a state that was loaded only once it has given a row

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._full_windows()
        for row in self.dataset:
            self.loaded = None
            self.tokens += self.encode(row["text"])
            yield from self._full_windows()
        self.tokens, self.loaded = [], None

    def _full_windows(self) -> Iterator[tuple[Tensor, Tensor]]:
        while len(self.tokens) > self.context:
            window = torch.tensor(self.tokens[: self.context + 1])
            del self.tokens[: self.context]
            yield window[:-1], window[1:]

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.loaded or self.dataset.state_dict(), "tokens": self.tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state["rows"])
        self.tokens, self.loaded = list(state["tokens"]), state["rows"]
