"""Hosts an attempt's `env://` rendezvous on a socket that the supervisor bound, as torchrun's agent does.

So the port is never raced for, a local run listens on loopback only, and the store outlives any one rank.
"""

import select
import signal

from hydra_launch.protocol import LOOPBACK, ForkStore


def main(task: ForkStore, listener: int) -> None:
    if task.lazy:
        select.select([listener], [], [])
    from torch.distributed import TCPStore

    _store = TCPStore(LOOPBACK, task.port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    while True:
        signal.pause()
