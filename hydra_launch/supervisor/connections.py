"""Carries reports up to the leading supervisor and its orders down, over authenticated connections.

The supervisors form a tree, so that none needs more than a few dozen sockets. Each one with children publishes its
address, with a fresh key, in a file that only the user can read.
"""

import contextlib
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from hydra_launch.runs.files import names_in, read_json, write_json
from hydra_launch.training.supervisor_channel import Message

FANOUT = 32
LOOPBACK = "127.0.0.1"

# A machine that loses power closes nothing, so the kernel probes: about 30 s of silence ends a connection.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
_BROKEN = (OSError, EOFError, AuthenticationError)


@dataclass(frozen=True)
class Member:
    """Where one supervisor stands among those of a run."""

    index: int
    count: int
    ranks: range  # that it runs
    first_local_rank: int
    machine: int
    node: str  # as Slurm names it
    host: str  # at which the others reach it
    addresses: Path  # the folder of address files
    port: int = 0


def listen(host: str, port: int = 0) -> socket.socket:
    """Listens on loopback if that is the host, and else everywhere. A port that is taken gives way to a free one."""
    try:
        return socket.create_server((host if host == LOOPBACK else "", port), backlog=4096)
    except OSError:
        if not port:
            raise
        return listen(host)


def background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Connections:
    def __init__(
        self, place: Member, on_order: Callable[[Message], None], on_report: Callable[[Message], None]
    ) -> None:
        self._place, self._on_order, self._on_report = place, on_order, on_report
        self._parent: Connection | None = None
        self._children: list[Connection] = []
        self._server: socket.socket | None = None
        self._up, self._down = threading.Lock(), threading.Lock()
        self._address = place.addresses / f"{place.index}.json"

    def join(self, timeout: float, keep_trying: Callable[[], bool] = lambda: True) -> None:
        """Connects to the parent and opens the door to children. Raises TimeoutError if the parent never appears."""
        place = self._place
        if place.index:
            self._parent = self._connect((place.index - 1) // FANOUT, time.monotonic() + timeout, keep_trying)
            self._parent.send_bytes(str(place.index).encode())
            background(self._pass_orders_on, self._parent)
        if place.index * FANOUT + 1 < place.count:
            self._server, key = listen(place.host, place.port), secrets.token_hex()
            place.addresses.mkdir(parents=True, exist_ok=True)
            write_json(self._address, [place.host, self._server.getsockname()[1], key], mode=0o600)
            background(self._accept, self._server, key.encode())

    def report(self, message: Message) -> None:
        if self._parent is None:
            return self._on_report(message)
        with self._up, contextlib.suppress(OSError):
            self._parent.send_bytes(json.dumps(message).encode())

    def order(self, message: Message) -> None:
        data = json.dumps(message).encode()
        with self._down:
            for child in self._children:
                with contextlib.suppress(OSError):
                    child.send_bytes(data)
        self._on_order(message)

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._address.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # the last to close takes the folder along
                self._place.addresses.rmdir()

    def _connect(self, parent: int, deadline: float, keep_trying: Callable[[], bool]) -> Connection:
        pause, name = 0.02, f"{parent}.json"
        while time.monotonic() < deadline and keep_trying():
            # Listing first, because NFS remembers that a name was missing. A stale file fails the handshake.
            if name in names_in(self._place.addresses) and (address := read_json(self._place.addresses / name)):
                host, port, key = address
                with contextlib.suppress(*_BROKEN):
                    connection = _wrap(socket.create_connection((host, port), timeout=10))
                    if connection.poll(10):
                        answer_challenge(connection, key.encode())
                        deliver_challenge(connection, key.encode())
                        return connection
            time.sleep(pause)
            pause = min(pause * 1.3, 2)
        raise TimeoutError(f"no word from supervisor {parent}, whose address should be in {self._place.addresses}")

    def _accept(self, server: socket.socket, key: bytes) -> None:
        with contextlib.suppress(OSError):
            while True:
                background(self._pass_reports_on, _wrap(server.accept()[0]), key)

    def _pass_reports_on(self, child: Connection, key: bytes) -> None:
        try:
            deliver_challenge(child, key)
            answer_challenge(child, key)
            index = int(child.recv_bytes())
        except _BROKEN:
            return
        with self._down:
            self._children.append(child)
        with contextlib.suppress(*_BROKEN):
            while True:
                self.report(json.loads(child.recv_bytes()))
        self.report({"kind": "lost", "index": index})

    def _pass_orders_on(self, parent: Connection) -> None:
        with contextlib.suppress(*_BROKEN):
            while True:
                self.order(json.loads(parent.recv_bytes()))
        self.order({"kind": "orphaned"})


def _wrap(stream: socket.socket) -> Connection:
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return Connection(stream.detach())
