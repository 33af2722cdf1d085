"""A training loop with all that makes exact resume hard, and faults on cue.

Copied into each test's project. Every rank appends what it does to `trace-RANK` in the run's folder.
"""

import ctypes
import hashlib
import json
import os
import random
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hydra_launch

FOLDER = Path(os.environ["HYDRA_LAUNCH_RUN_DIR"])
RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
BATCH = max(6, 2 * int(os.environ["WORLD_SIZE"]))  # BatchNorm needs two samples on each rank


def trace(**fields):
    with (FOLDER / f"trace-{RANK}").open("a") as file:
        file.write(
            json.dumps(
                {"attempt": ATTEMPT, "time": time.time(), "pid": os.getpid(), "node": socket.gethostname(), **fields}
            )
            + "\n"
        )


def reach(place):
    """Acts out the cues in $CUES for this place. Each is `action@place`, with `:rank`, and `*` for every time."""
    for cue in os.environ.get("CUES", "").split():
        action, _, where = cue.rstrip("*").partition("@")
        where, _, rank = where.partition(":")
        mark = FOLDER / f"cue-{action}-{where}-{RANK}"
        if where == str(place) and rank in ("", str(RANK)) and (cue.endswith("*") or not mark.exists()):
            mark.touch()
            ACTIONS[action]()


def fail():
    raise ValueError(f"boom on rank {RANK}")


def fail_with_a_thread_alive():
    threading.Thread(target=time.sleep, args=[1000]).start()
    fail()


def stop():
    """Signals this rank alone, and waits until its supervisor has heard."""
    from hydra_launch.training.supervisor_channel import channel

    os.kill(os.getpid(), signal.SIGTERM)
    while not channel().page.must_stop:
        time.sleep(0.01)


def hold():
    """Runs Python, as an evaluation would, until the test lets go."""
    while not (FOLDER / "go").exists():
        time.sleep(0.02)


def compute(seconds=6):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.01)


ACTIONS = {
    "raise": fail,
    "thread": fail_with_a_thread_alive,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "hang": lambda: time.sleep(1000),
    "hog": lambda: [b"x" * 2**26 for _ in range(64)],
    "stop": stop,
    "hold": hold,
    "compute": compute,
}

reach("import")
if socket.gethostname() in os.environ.get("BAD_NODES", "").split():
    torch.ones = torch.zeros  # which is how a broken GPU looks to the start-up check


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10 * BATCH

    def __getitem__(self, index):
        reach(f"sample{index}")
        noise = 0.01 * (random.random() + np.random.rand() + torch.rand(8))
        return (index * torch.arange(1, 9)).sin() + noise, index


def main(cfg):
    """Ten steps an epoch. While the file `slow` exists in the project, they take a tenth of a second each."""
    run = hydra_launch.current()
    net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3)).to(
        run.device
    )
    model = DistributedDataParallel(net, bucket_cap_mb=0.0005)
    optimizer = torch.optim.AdamW(model.parameters(), cfg.get("lr", 0.01))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2, 3, 5, 8], 0.8)
    scaler = torch.amp.GradScaler(run.device.type, growth_interval=3)
    totals = {"loss": 0.0, "prologues": 0, "epilogues": []}
    workers = {"num_workers": 1, "multiprocessing_context": cfg.workers} if cfg.get("workers") else {}
    loader = run.loader(Samples(), BATCH, shuffle=True, **workers)
    reach("restore")
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, totals=totals)
    for epoch in run.epochs(cfg.get("epochs", 3)):
        totals["prologues"] += 1
        for x, index in run.steps(loader):
            reach(run.step)
            loss = nn.functional.cross_entropy(model(x.to(run.device)), index.to(run.device) % 3)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            totals["loss"] += loss.item()
            run.log(loss=loss)
            trace(step=run.step, samples=index.tolist())
            if os.path.exists("slow"):
                time.sleep(0.1)
        scheduler.step()
        totals["epilogues"].append(epoch)
        reach(f"epoch{epoch}")
        run.log(total=totals["loss"])
        run.keep_best(-abs(epoch - 1), mode="max")
    reach("end")
    weights = b"".join(value.cpu().numpy().tobytes() for value in net.state_dict().values())
    return {"weights": hashlib.sha256(weights).hexdigest(), "scale": scaler.get_scale(), **totals}
