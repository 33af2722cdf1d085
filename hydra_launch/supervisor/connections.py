"""Carries reports up to the leader and its orders down, over authenticated connections.

The supervisors form a tree, so that none needs more than a few dozen sockets. Each one with children publishes its
address, with a fresh key, in a file that only the user can read.

Neighbours send each other beats. The kernel's own keepalive would not do, since it answers for a frozen process.
"""

import contextlib
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from hydra_launch.protocol import LOOPBACK, Beat, Hello, Lost, Message, Order, Orphaned, Report, decode, encode
from hydra_launch.runs.files import names_in, read_json, write_json

FANOUT = 32
BEAT_EVERY = 2.0  # seconds
MISSED_BEATS = 15  # after which a neighbour is lost

_BROKEN = (OSError, EOFError, AuthenticationError)


@dataclass(frozen=True)
class Member:
    """Who and where one supervisor is. Which ranks it runs comes with each order to start."""

    index: int
    count: int  # of supervisors
    machine: int
    first_local_rank: int
    node: str  # as Slurm names it
    host: str  # at which the others reach it
    addresses: Path  # the folder of address files
    port: int = 0


def parent_of(index: int) -> int:
    return (index - 1) // FANOUT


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


class _Neighbour:
    def __init__(self, stream: socket.socket) -> None:
        stream.settimeout(None)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # For one that freezes in the middle of a handshake or a message.
        limit = struct.pack("ll", max(1, int(BEAT_EVERY * MISSED_BEATS)), 0)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        self.connection = Connection(stream.detach())
        self.fell_silent = False
        self._sending = threading.Lock()

    def send(self, data: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # whoever reads from it finds out
            self.connection.send_bytes(data)

    def messages(self) -> Iterator[Any]:
        """Ends when the neighbour is lost.

        Waits are counted, not timed, so that a job which Slurm suspended as a whole loses nobody when it wakes.
        """
        with contextlib.suppress(*_BROKEN):
            while any(self.connection.poll(BEAT_EVERY) for _ in range(MISSED_BEATS)):
                if not isinstance(message := decode(self.connection.recv_bytes()), Beat):
                    yield message
            self.fell_silent = True
        with self._sending:
            self.connection.close()  # should it ever wake, it learns at once that it is alone


class Connections:
    def __init__(self, member: Member, on_order: Callable[[Order], None], on_report: Callable[[Report], None]) -> None:
        self._member, self._on_order, self._on_report = member, on_order, on_report
        self._parent: _Neighbour | None = None
        self._children: list[_Neighbour] = []
        self._server: socket.socket | None = None
        self._closed = threading.Event()
        self._address = member.addresses / f"{member.index}.json"

    def join(self, timeout: float, keep_trying: Callable[[], bool] = lambda: True) -> None:
        """Connects to the parent and opens the door to children. Raises TimeoutError if the parent never appears."""
        member = self._member
        if member.index:
            self._parent = self._connect(parent_of(member.index), time.monotonic() + timeout, keep_trying)
            background(self._pass_orders_on, self._parent)
        self.report(Hello(member.index, member.node))
        if member.count > 1:
            background(self._beat)  # before any file is touched: a file server that stalls is no lost node
        if member.index * FANOUT + 1 < member.count:
            self._server, key = listen(member.host, member.port), secrets.token_hex()
            member.addresses.mkdir(parents=True, exist_ok=True)
            write_json(self._address, [member.host, self._server.getsockname()[1], key], mode=0o600)
            background(self._accept, self._server, key.encode())

    def report(self, report: Report) -> None:
        if self._parent is None:
            self._on_report(report)
        else:
            self._parent.send(encode(report))

    def order(self, order: Order) -> None:
        self._send_to_children(order)
        self._on_order(order)

    def close(self) -> None:
        self._closed.set()
        if self._server:
            self._server.close()
            with contextlib.suppress(OSError):  # the last to close takes the folder along
                self._address.unlink(missing_ok=True)
                self._member.addresses.rmdir()

    def _send_to_children(self, message: Message) -> None:
        if children := list(self._children):
            data = encode(message)
            for child in children:
                child.send(data)

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_EVERY):
            self._send_to_children(Beat())
            if self._parent:
                self._parent.send(encode(Beat()))

    def _connect(self, parent: int, deadline: float, keep_trying: Callable[[], bool]) -> _Neighbour:
        pause, name, folder = 0.02, f"{parent}.json", self._member.addresses
        while time.monotonic() < deadline and keep_trying():
            # Listing first, because NFS remembers that a name was missing. A stale file fails the handshake.
            if name in names_in(folder) and (address := read_json(folder / name)):
                host, port, key = address
                with contextlib.suppress(*_BROKEN):
                    neighbour = _Neighbour(socket.create_connection((host, port), timeout=10))
                    if neighbour.connection.poll(10):
                        answer_challenge(neighbour.connection, key.encode())
                        deliver_challenge(neighbour.connection, key.encode())
                        return neighbour
            time.sleep(pause)
            pause = min(pause * 1.3, 2)
        raise TimeoutError(f"no word from supervisor {parent}, whose address should be in {folder}")

    def _accept(self, server: socket.socket, key: bytes) -> None:
        with contextlib.suppress(OSError):
            while True:
                background(self._pass_reports_on, _Neighbour(server.accept()[0]), key)

    def _pass_reports_on(self, child: _Neighbour, key: bytes) -> None:
        try:
            deliver_challenge(child.connection, key)
            answer_challenge(child.connection, key)
            hello: Hello = decode(child.connection.recv_bytes())
        except _BROKEN:
            return
        self._children.append(child)
        self.report(hello)
        for report in child.messages():
            self.report(report)
        self.report(Lost(hello.supervisor))

    def _pass_orders_on(self, parent: _Neighbour) -> None:
        for order in parent.messages():
            self.order(order)
        self.order(Orphaned(parent_of(self._member.index), parent.fell_silent))
