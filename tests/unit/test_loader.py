"""`run.loader`"""

import random
from itertools import chain

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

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


@given(st.integers(4, 40), st.integers(4, 9), st.integers(1, 4), st.data())
def test_each_sample_comes_once_and_alike_on_any_ranks_from_any_batch(size, batch_size, ranks, data):
    whole, shared = (batches(loaders(Augmented(size), batch_size, count)) for count in (1, ranks))
    assert sorted(chain(*whole)) == sorted(chain(*shared))
    assert sorted(index for index, _ in chain(*shared)) == list(range(size))
    assert whole[: len(shared) - 1] == shared[:-1]
    skipped = data.draw(st.integers(0, len(shared) - 1))
    dataset = Augmented(size)
    assert batches(loaders(dataset, batch_size, ranks), skipped * batch_size) == shared[skipped:]
    assert len(dataset.loaded) == size - skipped * batch_size
