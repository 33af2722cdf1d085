"""Finding a place in the data again, without a loop."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from hydra_launch.errors import UsageError
from hydra_launch.training.data import replay, stream
from hydra_launch.training.data.fingerprint import fingerprint
from hydra_launch.training.data.loader import Sharing
from hydra_launch.training.data.passes import END, Surroundings
from hydra_launch.training.data.position import DataPosition
from hydra_launch.training.data.side_passes import SidePasses
from hydra_launch.training.data.stream import StreamLoader
from hydra_launch.training.variables import stray_iterators


@dataclasses.dataclass
class Graph:
    nodes: object
    callback: object = dataclasses.field(default_factory=lambda: lambda: None)
    handle: object = dataclasses.field(default_factory=object)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.full((300, 300), n, dtype=torch.bfloat16).T,
        lambda n: collections.UserDict(ids=[np.array([n])], text=["a"]),
        lambda n: Graph(torch.tensor(n)),
        lambda n: Image.new("L", (2, 2), n),
        lambda n: {f"word{n}", "other"},
        lambda n: np.array([str(n)], dtype=object),
    ],
)
def test_fingerprint_sees_the_content_and_not_the_addresses(make):
    batches = [make(1), make(1), make(2)]
    assert fingerprint(batches[0]) == fingerprint(batches[1]) != fingerprint(batches[2])


class Numbers(IterableDataset):
    """Its state leaves out its buffer."""

    def __init__(self, size, buffer=0):
        self.size, self.buffer, self.at, self.read = size, buffer, 0, 0

    def __iter__(self):
        waiting = []
        while self.at < self.size:
            self.at, self.read = self.at + 1, self.read + 1
            waiting.append(self.at - 1)
            if len(waiting) > self.buffer:
                yield waiting.pop(self.at % len(waiting))
        yield from waiting
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def position(source, total=None, is_resized=False):
    side = SidePasses(Surroundings(torch.device("cpu"), list), lambda: 0, pytest.fail)
    side.is_resized = is_resized
    return DataPosition(source, 0, total, side)


def shared(numbers, batch_size, rank=0, ranks=1):
    sharing = Sharing(rank, ranks, tuple, iter)
    return StreamLoader(numbers, batch_size, sharing, shuffle=False, drop_last=False, collate_fn=list)


def stopped(data, steps):
    """The batches so far, and the arguments for a resume."""
    data.begin()
    seen = [data.fetch() for _ in range(steps)]
    state, here = data.state(), data.current.capture_random()
    return seen, (state, steps, data.fetch_with_fingerprint()[1], lambda: data.current.rewind_random(here), list, bool)


def rest(data):
    return list(itertools.takewhile(lambda batch: batch is not END, iter(data.fetch, None)))


@pytest.fixture(autouse=True, scope="module")
def marks_at_every_batch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "_MARK_SHARE", float("inf"))
        yield


@given(
    st.integers(20, 40), st.integers(0, 3), st.integers(1, 4), st.integers(1, 4), st.integers(4, 7), st.integers(0, 3)
)
def test_stream_gives_each_sample_once_on_any_ranks_and_batch_size(size, buffer, before, after, batch_size, steps):
    stops = [stopped(position(shared(Numbers(size, buffer), 4, rank, before)), steps) for rank in range(before)]
    seen = [batch for batches, _ in stops for batch in batches]
    for rank in range(after):
        data = position(shared(Numbers(size, buffer), batch_size, rank, after), is_resized=True)
        assert data.resume(*stops[0][1]) is None
        seen += rest(data)
    assert all(seen) and sorted(itertools.chain(*seen)) == list(range(size))


@pytest.mark.parametrize("loader", [shared, DataLoader])
def test_deep_in_a_stream_that_knows_its_place_little_is_read_again(loader):
    _, saved = stopped(position(loader(Numbers(10_000), 10)), 500)
    data = position(loader(numbers := Numbers(10_000), 10))
    assert data.resume(*saved) is None
    assert list(data.fetch()) == list(range(5000, 5010)) and numbers.read <= 30


@pytest.mark.parametrize("loader", [shared, DataLoader])
def test_replay_that_would_take_too_long_gives_way_to_the_streams_own_state(loader, monkeypatch):
    monkeypatch.setattr(replay, "PATIENCE", 0)
    _, saved = stopped(position(loader(Numbers(10_000, buffer=50), 10)), 500)
    data = position(loader(numbers := Numbers(10_000, buffer=50), 10))
    assert "would take over ten minutes" in data.resume(*saved)
    assert min(data.fetch()) > 4000 and numbers.read < 1000


def test_data_that_is_random_beyond_reach_goes_on_at_the_same_step_with_a_reason():
    def batches():
        return ((index, random.SystemRandom().random()) for index in range(9))

    _, saved = stopped(position(batches()), 4)
    data = position(batches())
    assert "not what it was" in data.resume(*saved)
    assert [index for index, _ in rest(data)] == [4, 5, 6, 7, 8]


def test_source_that_reads_its_place_from_tracked_state_is_not_moved_on():
    def counting(state):
        while state["at"] < 9:
            state["at"] += 1
            yield state["at"]

    _, saved = stopped(position(counting({"at": 0})), 4)
    data = position(counting({"at": 4}))
    assert data.resume(*saved) is None and rest(data) == [5, 6, 7, 8, 9]


def test_own_stream_is_refused_on_another_number_of_ranks():
    _, saved = stopped(position(DataLoader(Numbers(99), 3)), 4)
    with pytest.raises(UsageError, match="would skip and repeat samples"):
        position(DataLoader(Numbers(99), 3), is_resized=True).resume(*saved)


def test_budget_tells_each_pass_its_epoch_and_refuses_data_that_runs_dry():
    class Epochs(list):
        def set_epoch(self, epoch):
            self[:] = [epoch] * 2

    assert stopped(position(Epochs(), total=9), 5)[0] == [0, 0, 1, 1, 2]
    with pytest.raises(UsageError, match="ran out after 2 of"):
        stopped(position(iter([1, 2]), total=9), 3)


def test_iterators_that_a_resume_would_begin_afresh_are_found():
    fed, stray, unstarted, ended = ((number for number in range(3)) for _ in range(4))
    next(fed), next(stray), list(ended)
    assert set(stray_iterators(enumerate(fed))) & set(locals()) == {"stray"} and unstarted
