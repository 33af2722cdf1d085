"""Super-resolution from a folder of images, measured beside bicubic interpolation."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from hydra_launch.errors import UsageError
from projects.loop import Batch, Task, train


def main(cfg: DictConfig) -> dict[str, float]:
    scale = cfg.model.scale
    sources: Sequence[Path | int] = (
        image_files(Path(cfg.data.path).expanduser()) if cfg.data.path else range(cfg.data.drawn)
    )
    size = cfg.data.patch // scale * scale
    train_data = Patches([source for index, source in enumerate(sources) if index % 10], size, scale, augment=True)
    test_data = Patches(sources[::10], size, scale, augment=False)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch[0]), batch[1])

    def scores(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"psnr": psnr(model(batch[0]), batch[1]), "bicubic_psnr": psnr(bicubic(batch[0], scale), batch[1])}

    return train(cfg, Task(Net(scale, cfg.model.width, cfg.model.depth), train_data, test_data, loss, scores))


def psnr(images: Tensor, truth: Tensor) -> Tensor:
    return -10 * (images.float().clamp(0, 1) - truth).square().mean((1, 2, 3)).clamp(min=1e-10).log10()


def bicubic(images: Tensor, scale: int) -> Tensor:
    return F.interpolate(images, scale_factor=scale, mode="bicubic")


def image_files(folder: Path) -> list[Path]:
    kinds = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
    files = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in kinds)
    if len(files) < 2:
        raise UsageError(
            f"data.path={folder} holds {len(files)} images. It needs some to train on, and one to hold out."
        )
    return files


def drawing(number: int) -> Image.Image:
    """Shapes and lines: the same picture for the same number."""
    chance = random.Random(number)
    image = Image.new("RGB", (128, 128), tuple(chance.randbytes(3)))
    pen = ImageDraw.Draw(image)
    for _ in range(12):
        x, y, width, height = (chance.randrange(size) for size in (110, 110, 60, 60))
        chance.choice([pen.ellipse, pen.rectangle])((x, y, x + width, y + height), fill=tuple(chance.randbytes(3)))
        pen.line([chance.randrange(128) for _ in range(4)], fill=tuple(chance.randbytes(3)), width=chance.randint(2, 4))
    return image.reduce(2)


class Patches(Dataset[tuple[Tensor, Tensor]]):
    """A small and a large version of one patch of each image: a random one to train on, or the middle."""

    def __init__(self, sources: Sequence[Path | int], size: int, scale: int, augment: bool) -> None:
        self.sources, self.size, self.scale, self.augment = sources, size, scale, augment

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        source = self.sources[index]
        image = drawing(source) if isinstance(source, int) else Image.open(source).convert("RGB")
        if min(image.size) < self.size:
            raise UsageError(f"{source} is smaller than data.patch={self.size}.")
        x, y = (random.randint(0, side - self.size) if self.augment else (side - self.size) // 2 for side in image.size)
        large = image.crop((x, y, x + self.size, y + self.size))
        if self.augment:
            large = large.transpose(random.choice(list(Image.Transpose)))
        small = large.resize((self.size // self.scale,) * 2, Image.Resampling.BICUBIC)
        return to_tensor(small), to_tensor(large)


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class Net(nn.Module):
    """Learns what bicubic interpolation misses."""

    def __init__(self, scale: int, width: int, depth: int) -> None:
        super().__init__()
        self.scale = scale
        self.head = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))
            for _ in range(depth)
        )
        self.tail = nn.Conv2d(width, 3 * scale**2, 3, padding=1)
        nn.init.zeros_(self.tail.weight)

    def forward(self, small: Tensor) -> Tensor:
        features = self.head(small - 0.5)
        for block in self.blocks:
            features = features + block(features)
        return bicubic(small, self.scale) + F.pixel_shuffle(self.tail(features), self.scale)
