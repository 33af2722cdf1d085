"""`run.loader`"""

import random

import torch

from support.loaders import Augmented, batches, loaders


def test_workers_change_nothing_and_the_global_generators_are_left_alone():
    state = torch.get_rng_state(), random.getstate()
    plain = batches(loaders(Augmented(9), 4, 1, drop_last=True))
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == random.getstate()
    persistent = loaders(Augmented(9), 4, 1, drop_last=True, num_workers=2, persistent_workers=True)
    assert batches(persistent, seed=1) != batches(persistent) == plain
    assert [len(batch) for batch in plain] == [4, 4]
