"""The GPU's side of a save, with a stand-in for its events and allocations. tests/local/test_cuda.py has the real one."""

import contextlib
import gc
import threading
import time
import weakref

import pytest
import torch

from hydra_launch.checkpoint import memory, writer
from hydra_launch.checkpoint.manifest import ResumePoint
from hydra_launch.pytorch import devices
from hydra_launch.training.cursor import Position
from support.saving import save, tracking


class Event:
    device = torch.device("cpu")

    def __init__(self, is_done=lambda: True):
        self.query = is_done

    def synchronize(self):
        while not self.query():
            pass

    def elapsed_time(self, later):
        return 7000


@pytest.fixture
def gpu(monkeypatch):
    """Tensors of float64 count as a GPU's. Returns a function that replaces more of `devices`."""

    def replace(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(devices, name, function)

    monkeypatch.setattr(memory, "gpu_has_room", lambda size, device: True)
    replace(
        is_on_gpu=lambda tensor: tensor.dtype is torch.float64,
        record_event=lambda device, timed=False: Event(),
        beside_the_training=lambda device: contextlib.nullcontext(),
        pin=lambda memory: False,
    )
    return replace


def test_waiting_for_a_gpu_takes_too_little_of_a_core_to_pass_for_life():
    done = threading.Event()
    threading.Timer(1, done.set).start()
    before = time.thread_time()
    devices.wait_for(Event(done.is_set))
    assert done.is_set() and time.thread_time() - before < 0.05


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("allocates", [True, False])
def test_save_succeeds_where_allocating_or_pinning_fails(tmp_path, gpu, allocates, copy):
    if not allocates:
        gpu(empty_on_gpu=lambda size, device: None)
    state, restored = {"gpu": torch.rand(9, dtype=torch.float64), "host": torch.rand(3)}, {}
    tracked = tracking(tmp_path, state=state)
    save(tracked, background=copy)
    tracked.writer.wait()
    tracking(tmp_path, state=restored)
    assert all(torch.equal(restored[name], state[name]) for name in state)
    assert (tracked.writer.stall > 7) == copy  # the copy's time on the stream counts


def test_failed_save_lets_go_of_its_copy(tmp_path, gpu, monkeypatch):
    def full_disk(path, chunks):
        raise OSError("No space left on device")

    monkeypatch.setattr(writer, "_write_file", full_disk)
    tracked = tracking(tmp_path, state=torch.rand(9, dtype=torch.float64))
    pending = tracked.take(Position(), copy=True)
    on_gpu = weakref.ref(pending.staged.parts[0])
    tracked.write(pending, 1, ResumePoint, 2, urgent=False)
    tracked.writer.wait()
    del pending
    gc.collect()
    assert on_gpu() is None
