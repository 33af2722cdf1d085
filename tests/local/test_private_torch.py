"""Each use of a private part of torch. If one of these fails after an upgrade, mend that function."""

import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from hydra_launch.pytorch import private


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    yield store
    if dist.is_initialized():
        dist.destroy_process_group()


def test_is_compiled():
    model = nn.Linear(1, 1)
    compiled = torch.compile(model, backend="eager")
    assert private.is_compiled(compiled) and not private.is_compiled(model)
    assert next(compiled.children()) is model and f"{private.COMPILED_PREFIX}bias" in compiled.state_dict()


def test_is_customised(store):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    assert not private.is_customised(ddp)
    ddp.register_comm_hook(None, noop_hook)
    assert private.is_customised(ddp)


def backwards():
    """Each parameter has a bucket of its own, and the second layer runs first."""

    class Net(nn.ModuleList):
        def forward(self, x):
            return self[0](self[1](x))

    return DistributedDataParallel(Net(nn.Linear(1, 1, bias=False) for _ in range(2)), bucket_cap_mb=1e-6)


def test_learned_order(store):
    ddp = backwards()
    assert private.learned_order(ddp) is None
    ddp(torch.ones(1)).backward()
    assert list(map(id, private.learned_order(ddp))) == list(map(id, ddp.parameters()))


@pytest.mark.parametrize("step", [1, -1])
def test_teach_order(store, step):
    ddp, heard = backwards(), []
    order = list(ddp.parameters())[::step]
    order[0].register_hook(heard.append)
    order[0].register_post_accumulate_grad_hook(heard.append)
    private.teach_order(ddp, order)
    assert not heard and order[0].grad is None
    ddp(torch.ones(1)).backward()
    assert len(heard) == 2 and list(map(id, private.learned_order(ddp))) == list(map(id, order))


def test_version_of():
    tensor = torch.ones(1)
    assert private.version_of(tensor) < private.version_of(tensor.add_(1))


def test_set_default_timeout(store, monkeypatch):
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        monkeypatch.setattr(dist.distributed_c10d, name, getattr(dist.distributed_c10d, name))
    private.set_default_timeout(timedelta(days=3))
    assert dist.new_group([0])._get_backend(torch.device("cpu")).options._timeout > timedelta(days=2)
    assert dist.distributed_c10d._get_default_timeout("nccl") == timedelta(days=3)


def test_default_store(store):
    private.default_store().set("key", "value")
    assert private.default_store().get("key") == b"value" and any(key.endswith("key") for key in store.list_keys())


def test_lone_gloo_group(store):
    group = private.lone_gloo_group(dist.PrefixStore("ours", store), 0, 1, timedelta(seconds=60))
    dist.destroy_process_group()
    assert group.allreduce(torch.ones(1), dist.ReduceOp.MIN).wait()


def test_has_started_workers():
    loader = DataLoader(range(1), num_workers=1, persistent_workers=True)
    assert not private.has_started_workers(loader)
    list(loader)
    assert private.has_started_workers(loader)


def test_awaits_loader_worker():
    class Stuck:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            signal.pause()

    def look(number, frame):
        if private.awaits_loader_worker(frame):
            raise LookupError("seen")

    assert not private.awaits_loader_worker(None)
    batches = iter(DataLoader(Stuck(), num_workers=1, timeout=20))
    before = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        with pytest.raises(Exception, match="seen"):
            next(batches)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_copy_all():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.int64)]
    private.copy_all(targets, [torch.ones(2), torch.tensor([7])])
    assert [target.tolist() for target in targets] == [[1, 1], [7]]


def test_indices_and_values():
    twice = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [4], check_invariants=True)
    assert [part.tolist() for part in private.indices_and_values(twice)] == [[[1, 1]], [2, 3]]


def test_shard_offset(store):
    # Offsets other than 0 are covered by the resume on another number of ranks, in test_continuing.py.
    tensor = DTensor.from_local(torch.ones(2, 3), dist.init_device_mesh("cpu", (1,)), [Shard(0)])
    assert private.shard_offset(tensor) == [0, 0]
