"""Hosts an attempt's `env://` rendezvous on a socket that the supervisor bound, as torchrun's agent does.

So the port is never raced for, a local run listens on loopback only, and the store outlives any one rank.
"""

import select
import signal

from hydra_launch.training.supervisor_channel import Message


def main(task: Message, listener: int) -> None:
    if task["lazy"]:  # a script on one GPU may never connect
        select.select([listener], [], [])
    from torch.distributed import TCPStore

    _store = TCPStore("127.0.0.1", task["port"], is_master=True, wait_for_workers=False, master_listen_fd=listener)
    while True:
        signal.pause()
