"""How much memory a save may borrow without being what runs the job out of it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# By cgroup version: where it is mounted, and its files for the limit and the use.
_CGROUPS = {
    "": ("", "memory.max", "memory.current"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def host_has_room(size: int) -> bool:
    """Whether every rank on this machine could take as much, and leave half of what is free."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 2 * size * ranks < min([psutil.virtual_memory().available, *_cgroup_room()])


def gpu_has_room(size: int, device: torch.device) -> bool:
    """Whether half of what would be free at the run's own peak is enough."""
    free, _ = torch.cuda.mem_get_info(device)
    spare = free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    return 2 * size < min(spare, free)


def _cgroup_room() -> Iterator[int]:
    """What is left under each limit above this process. Slurm enforces `--mem` with one."""
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in _CGROUPS:
                continue
            mount, limit, usage = _CGROUPS[controller]
            for group in (Path(path), *Path(path).parents):
                folder = Path("/sys/fs/cgroup", mount, group.relative_to("/"))
                with contextlib.suppress(OSError, ValueError):  # no limit here
                    prefix = "total_" if mount else ""
                    cached = re.findall(
                        rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M
                    )
                    yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + sum(map(int, cached))
