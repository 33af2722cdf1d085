"""A rank's device and process group, from torchrun's environment variables."""

import os
import re
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

# NCCL's own ten minutes would abort ranks that wait for rank 0's evaluation. Hangs are the supervisor's business.
PATIENCE = timedelta(days=14)


def pick_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def wait_for(event: torch.cuda.Event) -> None:
    """For background threads. Each begins on GPU 0, where it would open a context of several hundred megabytes."""
    torch.cuda.set_device(event.device)
    event.synchronize()


def is_device_error(error: BaseException) -> bool:
    """`load_state_dict` wraps whatever a copy raises in a plain RuntimeError, so the words count too."""
    is_typed = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | dist.DistError)
    return is_typed or bool(re.search(r"CUDA (driver )?error|out of memory|can't allocate memory", str(error)))


def join_process_group(device: torch.device, url: str = "env://") -> None:
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group(backend, url, PATIENCE, world_size, rank)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
        dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
