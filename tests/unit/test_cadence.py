"""When ranks save and stop. Each rank is a thread here, with a real gloo group."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from hydra_launch.config.settings import Interval
from hydra_launch.protocol import Page
from hydra_launch.pytorch import peers, private
from hydra_launch.training.cadence import Cadence

NEVER = Interval(seconds=1e9)


@pytest.fixture
def on_two_ranks(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(private, "default_store", lambda: store)
    monkeypatch.setattr(peers, "_groups", itertools.repeat(0))

    def run(work):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda rank: work(peers.Peers(rank, 2)), range(2), timeout=20))

    return run


def saves(group, every, pace=lambda: 1e9, told_at=None, steps=300):
    """The steps after which this rank saves, up to a stop."""
    page, found = Page(), []
    cadence = Cadence(every, group, page, pace)
    for step in range(1, steps + 1):
        if step == told_at:
            page.ask_to_stop()
        if cadence.wants_save(step):
            found.append(step)
            if cadence.stopping:
                break
            cadence.saved()
    group.barrier()
    return found


def test_lone_rank_stops_at_once_and_saves_by_its_count():
    assert saves(peers.Peers(0, 1), Interval(steps=4), told_at=10) == [4, 8, 10]


def test_notice_to_one_rank_stops_both_at_one_step_soon_after(on_two_ranks):
    first, second = on_two_ranks(lambda group: saves(group, NEVER, told_at=100 if group.rank else None))
    assert first == second and len(first) == 1 and 100 <= first[0] <= 100 + 2 * 32


def test_timed_saves_fall_on_the_same_steps(on_two_ranks):
    first, second = on_two_ranks(lambda group: saves(group, Interval(), pace=lambda: 0))
    assert first == second and len(first) > 3


@pytest.mark.parametrize("the_other", [None, 1e9], ids=["is still writing", "is not due"])
def test_timed_save_waits_for_every_rank(on_two_ranks, the_other):
    assert on_two_ranks(lambda group: saves(group, Interval(), pace=lambda: the_other if group.rank else 0)) == [[], []]


def test_slow_step_does_not_wait_for_its_own_vote(on_two_ranks):
    has_voted = threading.Event()

    def step(group):
        cadence = Cadence(NEVER, group, Page(), lambda: 1e9)
        cadence._voted_at -= 1  # as after a step of a second
        in_time = group.rank == 0 or has_voted.wait(5)
        cadence.wants_save(1)
        has_voted.set()
        group.barrier()
        return in_time

    assert on_two_ranks(step) == [True, True]
