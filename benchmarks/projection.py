"""A model, not a measurement: the useful share of GPU time at scale, from the costs in docs/benchmarks.md."""

import math

from hydra_launch.training.cadence import auto_interval

DAY = 86400
STATE_GB = 100  # about a 7B model with Adam
GPU_FAULT_EVERY = 50_000 * 3600  # seconds for each GPU; a third of the faults lose a node, the rest crash a rank
WARNED_A_DAY = 3  # a time limit and two preemptions

# Measured on the CPU: seconds for each GB, and for a start or a restart. The disk is shared, so writes do not scale.
COPY, WRITE, TORCH_SAVE, LOAD, TORCH_LOAD = 0.09, 0.29, 0.54, 0.23, 0.59
START, RESTART = 3.4, 0.2


def ours(gpus, faults):
    stall, write, load = COPY * STATE_GB / gpus, WRITE * STATE_GB, LOAD * STATE_GB
    interval = auto_interval(stall, write)
    unwarned = interval / 2 + write + load + (START + 2 * RESTART) / 3
    return stall / interval + faults * unwarned + WARNED_A_DAY / DAY * (write + START + load)


def usual(gpus, faults):
    return periodic(faults + WARNED_A_DAY / DAY)


def saving_when_warned(gpus, faults):
    return periodic(faults) + WARNED_A_DAY / DAY * (START + (TORCH_SAVE + TORCH_LOAD) * STATE_GB)


def periodic(rate):
    """torch.save at Young's optimal interval, resubmitted at once whenever it dies."""
    save = TORCH_SAVE * STATE_GB
    interval = math.sqrt(2 * save / rate)
    return save / interval + rate * (interval / 2 + START + TORCH_LOAD * STATE_GB)


if __name__ == "__main__":
    for gpus in (64, 1024):
        shares = {
            contender.__name__: 1 - contender(gpus, gpus / GPU_FAULT_EVERY)
            for contender in (ours, usual, saving_when_warned)
        }
        print(f"{gpus} GPUs: " + ", ".join(f"{name} {share:.1%} useful" for name, share in shares.items()))
