"""Training loops that are made up from parts, as people write them. Copied into a test's project.

`cfg.loop` seeds the choice of parts. With `cfg.disturbed`, the run is stopped and killed at seeded steps.
"""

import contextlib
import copy
import hashlib
import importlib
import itertools
import os
import random
import signal
import subprocess
import time
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

import hydra_launch

SIZE, BATCH, EPOCHS, STEPS = 30, 6, 3, 15


def sample(index, noise=0.0):
    return (torch.arange(32.0) * (index + 1)).sin().view(2, 4, 4) + noise


class Images:
    def __init__(self, noise=lambda: torch.rand(()) + random.random()):
        self.noise = noise

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return sample(index, 0.1 * self.noise())


class Shuffled(IterableDataset):
    """By the global generator."""

    def __iter__(self):
        return map(sample, torch.randperm(SIZE).tolist())


class Buffered(IterableDataset):
    """Shuffles through a buffer, by the global generator."""

    def __iter__(self):
        waiting = list(range(SIZE))
        while waiting:
            yield sample(waiting.pop(int(torch.randint(min(9, len(waiting)), ()))))


class CountsItsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return map(sample, random.Random(self.passes).sample(range(SIZE), SIZE))


class KnowsItsPlace(IterableDataset):
    """With a `buffer`, its state leaves out the samples that wait in it."""

    at = 0

    def __init__(self, buffer=0):
        self.buffer = buffer

    def __iter__(self):
        waiting = []
        while self.at < SIZE:
            self.at += 1
            waiting.append(sample(self.at))
            if len(waiting) > self.buffer:
                yield waiting.pop(self.at % len(waiting))
        yield from waiting
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Buckets:
    epoch = done = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(SIZE), SIZE)
        while self.done < SIZE:
            self.done += BATCH
            yield order[self.done - BATCH : self.done]
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update({"epoch": 0, "done": 0} | state)


def tracked(run, value):
    run.track(part_of_the_data=value)
    return value


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def rows():
    import datasets

    table = datasets.Dataset.from_dict({"x": [sample(index).tolist() for index in range(SIZE)]})
    return table.to_iterable_dataset(num_shards=3)


def stack_rows(batch):
    return torch.tensor([row["x"] for row in batch])


def prepared(loader):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=True)


LOADERS = {
    "ours": lambda run: run.loader(Images(), BATCH, shuffle=True),
    "ours, workers": lambda run: run.loader(Images(), BATCH, shuffle=True, num_workers=1),
    "our stream": lambda run: run.loader(Shuffled(), BATCH),
    "our stream, counting": lambda run: run.loader(CountsItsPasses(), BATCH),
    "our stream, with state": lambda run: run.loader(KnowsItsPlace(), BATCH),
    "our stream, with state, workers": lambda run: run.loader(KnowsItsPlace(), BATCH, num_workers=2),
    "our stream, with a buffer": lambda run: run.loader(KnowsItsPlace(buffer=5), BATCH),
    "our stream, datasets": lambda run: run.loader(rows(), BATCH, collate_fn=stack_rows),
    "our stream, datasets, shuffled": lambda run: run.loader(
        rows().shuffle(1, buffer_size=9), BATCH, collate_fn=stack_rows
    ),
    "plain": lambda run: DataLoader(Images(), BATCH, shuffle=True),
    "plain, workers": lambda run: DataLoader(Images(), BATCH, shuffle=True, num_workers=2),
    "plain, generator": lambda run: DataLoader(
        Images(), BATCH, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "distributed": lambda run: DataLoader(Images(), BATCH // run.world_size, sampler=DistributedSampler(Images())),
    "stream": lambda run: DataLoader(Shuffled(), BATCH),
    "counting": lambda run: DataLoader(CountsItsPasses(), BATCH),
    "with state": lambda run: DataLoader(KnowsItsPlace(), BATCH),
    "with a buffer, tracked": lambda run: DataLoader(tracked(run, KnowsItsPlace(buffer=5)), BATCH),
    "sampler, tracked": lambda run: DataLoader(Images(), batch_sampler=tracked(run, Buckets())),
    "sampler, tracked, workers": lambda run: DataLoader(Images(), batch_sampler=tracked(run, Buckets()), num_workers=1),
    "datasets": lambda run: DataLoader(rows(), BATCH, collate_fn=stack_rows),
    "torchdata": lambda run: stateful(Images(), BATCH, shuffle=True),
    "torchdata, tracked, workers": lambda run: tracked(run, stateful(Images(), BATCH, shuffle=True, num_workers=1)),
    "torchdata, datasets": lambda run: stateful(rows(), BATCH, collate_fn=stack_rows),
    "accelerate": lambda run: prepared(DataLoader(Images(lambda: 0), BATCH, shuffle=True)),
    "persistent workers": lambda run: DataLoader(Images(), BATCH, shuffle=True, num_workers=1, persistent_workers=True),
    "accelerate, augmented": lambda run: prepared(DataLoader(Images(), BATCH, shuffle=True)),
    "stream, augmented": lambda run: DataLoader(Buffered(), BATCH),
    "private generator": lambda run: run.loader(Images(random.Random(1).random), BATCH),
}
BEYOND_REACH = {"persistent workers", "accelerate, augmented", "stream, augmented", "private generator"}


def endless(loader):
    while True:
        yield from loader


def in_epochs(run, loader, wrap=lambda loader: loader):
    for epoch in run.epochs(EPOCHS):
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):
            loader.sampler.set_epoch(epoch)
        yield from run.steps(wrap(loader))


def enumerated(run, loader):
    return (batch for _, batch in in_epochs(run, loader, enumerate))


def drawn_in_the_step(run, batches):
    for _ in run.steps(range(STEPS)):
        yield next(batches)


def opened_again(run, loader):
    batches = iter(loader)
    for _ in run.steps(range(STEPS)):
        try:
            yield next(batches)
        except StopIteration:
            batches = iter(loader)
            yield next(batches)


def drawn_ahead(run, loader):
    batches = endless(loader)
    batch = next(batches)
    for _ in run.steps(range(STEPS)):
        held, batch = batch, next(batches)
        yield held


def in_slices(run, loader):
    batches = endless(loader)
    for _ in run.epochs(STEPS // 3):
        yield from run.steps(itertools.islice(batches, 3))


SHAPES = {
    "epochs": in_epochs,
    "budget": lambda run, loader: run.steps(loader, total=STEPS),
    "enumerated": enumerated,
    "endless source": lambda run, loader: run.steps(itertools.islice(endless(loader), STEPS)),
    "slices": in_slices,
    "endless beside": lambda run, loader: drawn_in_the_step(run, endless(loader)),
    "opened again": opened_again,
    "cycle source": lambda run, loader: run.steps(itertools.cycle(loader), total=STEPS),
    "cycle beside": lambda run, loader: drawn_in_the_step(run, itertools.cycle(loader)),
    "drawn ahead": drawn_ahead,
    "progress bar": lambda run, loader: in_epochs(run, loader, partial(tqdm, disable=True)),
}

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, 0.01, foreach=True),
    "ZeRO": lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01),
}
WRAPPERS = ["DDP", "DDP, bare tracked", "DDP, views", "DDP, warmed up", "DDP, static graph", "FSDP", "none"]
RHYTHMS = ["each step", "accumulating", "zeroed after", "in turns"]
HELPERS = ["none", "average", "metric", "process", "evaluation"]


def parts_of(loop):
    """Loaders and shapes are dealt in turn, so that few loops meet many of them."""
    chance = random.Random(loop)
    parts = {
        "ranks": chance.choice([1, 1, 2, 3]),
        "loader": list(LOADERS)[loop % len(LOADERS)],
        "shape": list(SHAPES)[loop % len(SHAPES)],
        "optimizer": chance.choice(list(OPTIMIZERS)),
        "format": chance.choice([torch.contiguous_format, torch.channels_last]),
        "wrapper": chance.choice(WRAPPERS),
        "rhythm": chance.choice(RHYTHMS),
        "helper": chance.choice(HELPERS),
    }
    if parts["wrapper"] == "FSDP":
        parts |= {"format": torch.contiguous_format, "optimizer": parts["optimizer"].replace("ZeRO", "SGD")}
    return parts


def must_be_exact(loop):
    parts = parts_of(loop)
    loader, shape = parts["loader"], parts["shape"]
    return not (
        loader in BEYOND_REACH
        or shape in ("cycle source", "cycle beside", "drawn ahead")
        or (shape in ("enumerated", "progress bar", "slices", "opened again") and "counting" in loader)
        or (parts["wrapper"], parts["ranks"]) == ("DDP, static graph", 3)
    )


class Net(nn.Module):
    """Its layers run in another order than they are defined in, which DDP learns."""

    def __init__(self):
        super().__init__()
        self.head, self.middle = nn.Linear(12, 1), nn.Linear(12, 12)
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(0.2), nn.Flatten())

    def forward(self, x):
        return self.head(self.middle(self.body(x)).tanh())


def wrapped(net, wrapper):
    if wrapper == "FSDP":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(net, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)), reshard_after_forward=True)
    if wrapper == "none":
        return net
    options = {"static_graph": "static" in wrapper, "gradient_as_bucket_view": "views" in wrapper}
    return DistributedDataParallel(net, bucket_cap_mb=0.0002, **options)


def disturb(run, chance_of_loop):
    """Each fault comes once. A stop signals every process of the rank, as Slurm does."""
    from hydra_launch.training.supervisor_channel import channel

    faults = dict(zip(random.Random(chance_of_loop).sample(range(1, STEPS), 3), ["stop", "kill", "kill"], strict=True))
    done = run.dir / f"fault-{run.step}"
    if run.step in faults and run.rank == run.step % run.world_size and not done.exists():
        done.touch()
        if faults[run.step] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        pids = [str(process.pid) for process in (psutil.Process(), *psutil.Process().children(recursive=True))]
        subprocess.run(["sh", "-c", 'kill -TERM "$@"', "-", *pids], check=False)
        while not channel().page.must_stop:
            time.sleep(0.01)


def main(cfg):
    parts = parts_of(cfg.loop)
    if "accelerate" in parts["loader"]:
        importlib.import_module("accelerate")  # as a program does at its top
    run = hydra_launch.current()
    net = Net().to(memory_format=parts["format"])
    model = wrapped(net, parts["wrapper"])
    if "warmed up" in parts["wrapper"]:
        model(torch.ones(2, 2, 4, 4)).sum().backward()
    halves = [list(net.body.parameters()), [*net.head.parameters(), *net.middle.parameters()]]
    groups = halves if parts["rhythm"] == "in turns" else [list(net.parameters())]
    optimizers = [OPTIMIZERS[parts["optimizer"]](group) for group in groups]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 3, 0.7)
    seen, helper = [], parts["helper"]
    run.track(model=net if "bare" in parts["wrapper"] else model, optimizers=optimizers, scheduler=scheduler, seen=seen)
    if helper == "average":
        run.track(average=(average := copy.deepcopy([p.detach() for p in net.parameters()])))
    if helper == "metric":
        import torchmetrics

        run.track(mean=(mean := torchmetrics.MeanMetric()))
    if helper == "process":
        echo = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    for batch in SHAPES[parts["shape"]](run, LOADERS[parts["loader"]](run)):
        optimizer = optimizers[run.step % 3 == 0] if parts["rhythm"] == "in turns" else optimizers[0]
        updates = parts["rhythm"] != "accumulating" or run.step % 3 == 0
        if parts["rhythm"] in ("each step", "in turns"):
            optimizer.zero_grad()
        holds = not updates and hasattr(model, "no_sync") and "static" not in parts["wrapper"]
        with model.no_sync() if holds else contextlib.nullcontext():
            loss = (model(batch) - batch.mean()).square().mean()
            loss.backward()
        if updates:
            optimizer.step()
            scheduler.step()
        if updates and parts["rhythm"] in ("accumulating", "zeroed after"):
            optimizer.zero_grad()
        if cfg.disturbed:
            disturb(run, cfg.loop)
        seen.append([batch.sum().item(), loss.item()])
        if helper == "average":
            for slow, fast in zip(average, net.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)
            seen.append(repr(average[0]))
        if helper == "metric":
            mean.update(loss.detach())
            seen.append(mean.compute().item())
        if helper == "process":
            echo.stdin.write(b"x")
            assert echo.stdout.read(1) == b"x"
        if helper == "evaluation" and run.step % 4 == 0:
            held = iter(DataLoader(range(99), 2, shuffle=True))
            seen.append([next(held).tolist(), next(held).tolist()])
    everyones = [None] * run.world_size
    dist.all_gather_object(everyones, seen)
    return {"steps": run.step, "seen": hashlib.sha256(repr(everyones).encode()).hexdigest()}
