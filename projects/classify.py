"""Image classification: the bundled handwritten digits, or an ImageNet-style folder."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from hydra_launch.errors import UsageError
from projects.loop import Batch, Task, train


def main(cfg: DictConfig) -> dict[str, float]:
    train_data, test_data, classes = image_folder(cfg.data) if cfg.data.path else digits()
    net = Net(classes, cfg.model.widths, cfg.model.depth, photographs=bool(cfg.data.path), auxiliary=cfg.aux_weight > 0)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        main, *auxiliary = (
            F.cross_entropy(out, batch[1], label_smoothing=cfg.label_smoothing) for out in model(batch[0])
        )
        return main + cfg.aux_weight * sum(auxiliary)

    def scores(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        hits = model(batch[0])[0].topk(min(5, classes)).indices == batch[1][:, None]
        return {"accuracy": hits[:, 0], "top5": hits.any(1)}

    def raise_drop_path(epoch: int) -> None:
        for block in net.modules():
            if isinstance(block, Block):
                block.drop.fill_(cfg.model.drop_path * (epoch + 1) / cfg.epochs)

    return train(cfg, Task(net, train_data, test_data, loss, scores, raise_drop_path, list(net.stages)))


def digits() -> tuple[Any, Any, int]:
    """Every fifth image is held out. See data/README.md for the source."""
    rows = torch.from_numpy(np.loadtxt(Path(__file__).parent / "data/digits.csv.gz", delimiter=",")).float()
    held_out = torch.arange(len(rows)) % 5 == 0
    train_data, test_data = (
        TensorDataset(part[:, :64].view(-1, 1, 8, 8) / 16, part[:, 64].long())
        for part in (rows[~held_out], rows[held_out])
    )
    return train_data, test_data, 10


def image_folder(data: DictConfig) -> tuple[Any, Any, int]:
    try:
        from torchvision.datasets import ImageFolder
        from torchvision.transforms import v2
    except ModuleNotFoundError as error:
        raise UsageError("data.path needs torchvision, which the `vision` extra installs.") from error

    root, size = Path(data.path).expanduser(), data.image_size
    if not ((root / "train").is_dir() and (root / "val").is_dir()):
        raise UsageError(f"data.path={root} must hold train/ and val/, each with a folder for each class.")
    to_tensor = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    augment = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4, 0.4)]
    train_data = ImageFolder(root / "train", v2.Compose([*augment, *to_tensor]))
    test_data = ImageFolder(root / "val", v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *to_tensor]))
    if odd := set(train_data.classes) ^ set(test_data.classes):
        raise UsageError(f"train/ and val/ must have the same classes. Only one has: {', '.join(sorted(odd)[:5])}.")
    return train_data, test_data, len(train_data.classes)


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Block(nn.Module):
    """A residual block, whose branch is dropped for a share of the samples."""

    drop: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(conv(width, width), conv(width, width))
        self.register_buffer("drop", torch.zeros(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        kept = (torch.rand(len(x), 1, 1, 1, device=x.device) >= self.drop) / (1 - self.drop) if self.training else 1
        return x + kept * self.branch(x)


class Net(nn.Module):
    def __init__(self, classes: int, widths: list[int], depth: int, photographs: bool, auxiliary: bool) -> None:
        super().__init__()
        stem = nn.Sequential(conv(3, widths[0], 2), nn.MaxPool2d(2)) if photographs else conv(1, widths[0])
        entries = [stem, *(conv(before, after, 2) for before, after in pairwise(widths))]
        self.stages = nn.ModuleList(
            nn.Sequential(entry, *(Block(width) for _ in range(depth)))
            for entry, width in zip(entries, widths, strict=True)
        )
        # The auxiliary head reads the stage before the last.
        self.heads = nn.ModuleList(nn.Linear(width, classes) for width in list(widths)[::-1][: 1 + auxiliary])

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [x := stage(x) for stage in self.stages]
        return [head(found.mean((2, 3))) for head, found in zip(self.heads, reversed(features), strict=False)]
