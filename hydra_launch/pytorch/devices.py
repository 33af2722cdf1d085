"""A rank's device and process group, and every call to CUDA that a save or a metric makes."""

import contextlib
import os
import re
import socket
import time
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from hydra_launch.pytorch import private

# NCCL's own ten minutes would abort ranks that wait for rank 0's evaluation. Hangs are the supervisor's business.
PATIENCE = timedelta(days=14)


def pick_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def record_event(device: torch.device, timed: bool = False) -> Any:
    """Marks how far the current stream has been asked to go."""
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=timed))


def wait_for(event: Any) -> None:
    """Sleeps where CUDA would spin. The watchdog takes a busy thread for life, and would miss a hung collective."""
    if event.device.type == "cuda":  # each thread begins on GPU 0, where it would open a context of its own
        torch.cuda.set_device(event.device)
    pause = 0.0001
    while not event.query():
        time.sleep(pause)
        pause = min(1.2 * pause, 0.05)


def beside_the_training(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Within it, transfers run on a stream behind which the training's kernels do not queue."""
    return torch.cuda.stream(_transfer_stream(device))


@cache
def _transfer_stream(device: torch.device) -> torch.cuda.Stream:
    # Streams come in turn from a pool of 32 for each priority, and NCCL has taken its own from the ordinary pool.
    return torch.cuda.Stream(device, priority=-1)


def empty_on_gpu(size: int, device: torch.device) -> torch.Tensor | None:
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:  # what is free may lie in pieces
        return None


def pin(memory: torch.Tensor) -> bool:
    """Locks host memory as it is, where torch's allocator would round it up to a power of two. False if refused."""
    if not int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        return True
    with contextlib.suppress(RuntimeError):  # the next kernel's launch reports the refusal, and so clears it
        torch.zeros(1, device="cuda").add_(1)
    return False


def unpin(memory: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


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
        private.set_default_timeout(PATIENCE)
        dist.init_process_group(backend, url, PATIENCE, world_size, rank)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
        dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
