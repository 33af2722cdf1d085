"""`run.loader` on every rank at once, without a run."""

import random

import numpy as np
import torch

from hydra_launch.training.data.loader import Loader, Sharing


class Augmented:
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, random.random() + np.random.rand() + torch.rand(()).item()


def loaders(dataset, batch_size, ranks, **options):
    options = {"shuffle": True, "drop_last": False, "collate_fn": list} | options
    return [Loader(dataset, batch_size, Sharing(rank, ranks, tuple, iter), **options) for rank in range(ranks)]


def batches(found, sample=0, seed=0):
    shares = list(zip(*(loader.from_sample(sample, seed) for loader in found), strict=True))
    assert all(share for batch in shares for share in batch)
    return [sorted(sample for share in batch for sample in share) for batch in shares]
