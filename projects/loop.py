"""The training loop that the bundled projects share. Its keys are in configs/loop.yaml."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

import hydra_launch
from hydra_launch.errors import UsageError

Batch = Sequence[Tensor]


@dataclass
class Task:
    model: nn.Module
    train_data: Any
    test_data: Any
    loss: Callable[[nn.Module, Batch], Tensor]
    scores: Callable[[nn.Module, Batch], dict[str, Tensor]]  # for each sample; the first picks the best checkpoint
    before_epoch: Callable[[int], None] = lambda epoch: None
    blocks: Sequence[nn.Module] = ()  # that FSDP gathers one at a time
    best: Literal["max", "min"] = "max"


def train(cfg: DictConfig, task: Task) -> dict[str, float]:
    run = hydra_launch.current()
    model = parallelize(task, cfg, run.device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, cfg.optim.lr, weight_decay=cfg.optim.weight_decay)
    scaler = torch.amp.GradScaler(run.device.type, enabled=cfg.amp == "fp16")
    dtype = choose("amp", cfg.amp, {None: None, "bf16": torch.bfloat16, "fp16": torch.float16})
    autocast = torch.autocast(run.device.type, dtype, enabled=dtype is not None)
    options = {"num_workers": cfg.num_workers, "pin_memory": run.device.type == "cuda"}
    loader = run.loader(
        task.train_data, cfg.batch_size, shuffle=not isinstance(task.train_data, IterableDataset), **options
    )
    test_loader = run.loader(task.test_data, max(cfg.batch_size // cfg.optim.accumulate, run.world_size), **options)
    run.track(model=model, optimizer=optimizer, scaler=scaler)

    def update(batch: Batch, lr: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = lr
        loss = torch.zeros((), device=run.device)
        for piece, share in pieces(model, [part.to(run.device, non_blocking=True) for part in batch], cfg):
            with autocast:
                piece_loss = task.loss(model, piece) * share
            scaler.scale(piece_loss).backward()
            loss += piece_loss.detach()
        if cfg.optim.clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(trained, cfg.optim.clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.log(loss=loss, lr=lr)

    def validate() -> dict[str, float]:
        with autocast:
            scores = evaluate(model, task, test_loader)
        run.log(scores)
        run.keep_best(next(iter(scores.values())), mode=task.best)
        return scores

    scores = None
    model.train()
    if cfg.get("steps"):
        for batch in run.steps(loader, total=cfg.steps):
            update(batch, learning_rate(cfg, run.step, cfg.steps, steps_per_epoch=1))
            if run.step % cfg.eval_every == 0 or run.step == cfg.steps:
                scores = validate()
    else:
        for epoch in run.epochs(cfg.epochs):
            task.before_epoch(epoch)
            for batch in run.steps(loader):
                update(batch, learning_rate(cfg, run.step, cfg.epochs * len(loader), len(loader)))
            if (epoch + 1) % cfg.eval_every == 0 or epoch + 1 == cfg.epochs:
                scores = validate()
    with autocast:
        return scores or evaluate(model, task, test_loader)


def parallelize(task: Task, cfg: DictConfig, device: torch.device) -> nn.Module:
    model = task.model.to(device)
    if choose("parallel", cfg.parallel, {"ddp": False, "fsdp": True}):
        from torch.distributed.fsdp import fully_shard

        if cfg.amp == "fp16":
            raise UsageError("parallel=fsdp takes amp=bf16, since its ranks would not agree on a loss scale.")
        for tensor in model.state_dict().values():  # each rank drew its own, and unlike DDP, FSDP leaves them so
            dist.broadcast(tensor, 0)
        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        for block in (*task.blocks, model):
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    else:
        model = DistributedDataParallel(model, find_unused_parameters=cfg.find_unused_parameters)
    if cfg.compile:
        model.compile()
    return model


def pieces(model: nn.Module, batch: Batch, cfg: DictConfig) -> Iterator[tuple[Batch, float]]:
    """A batch in pieces, each with its share of the loss. DDP exchanges gradients only after the last."""
    count = cfg.optim.accumulate
    # FSDP needs as many passes on every rank, so where samples run short, one comes again with no weight.
    for index, piece in enumerate(zip(*(part.tensor_split(count) for part in batch), strict=True)):
        hold = isinstance(model, DistributedDataParallel) and index < count - 1
        with model.no_sync() if hold else contextlib.nullcontext():  # type: ignore[operator]
            yield (piece if len(piece[0]) else [part[:1] for part in batch]), len(piece[0]) / len(batch[0])


def learning_rate(cfg: DictConfig, step: int, total: int, steps_per_epoch: int) -> float:
    """A function of the step alone, so it has no state to track and follows `resume RUN epochs=...`."""
    optim = cfg.optim
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    done = (step - 1 - optim.warmup_steps) / (total - optim.warmup_steps)
    factors = {
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "halving": 0.5 ** ((step - 1) // (optim.halve_every * steps_per_epoch)),
        "constant": 1,
    }
    return optim.lr * choose("optim.schedule", optim.schedule, factors)


@torch.no_grad()
def evaluate(model: nn.Module, task: Task, loader: Any) -> dict[str, float]:
    """The mean of each score over all ranks, with every sample counted once."""
    device = hydra_launch.current().device
    totals: dict[str, Tensor] = {}
    model.eval()
    for batch in loader:
        for name, values in task.scores(model, [part.to(device) for part in batch]).items():
            totals[name] = totals.get(name, 0) + values.double().sum()
    model.train()
    sums = torch.stack(list(totals.values()))
    dist.all_reduce(sums)
    return dict(zip(totals, (sums / len(task.test_data)).tolist(), strict=True))


def choose(key: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise UsageError(f"{key}={value} must be one of: {', '.join(map(str, choices))}.")
    return choices[value]
