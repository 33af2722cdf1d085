"""One supervisor's ranks: carries out the leader's orders on them, and reports what they do."""

import contextlib
import json
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra_launch.config.settings import Settings
from hydra_launch.runs.files import tail
from hydra_launch.runs.folder import RunFolder
from hydra_launch.supervisor import diagnosis
from hydra_launch.supervisor.connections import Member, background
from hydra_launch.supervisor.forkserver import Forkserver
from hydra_launch.training.supervisor_channel import Message, Page

DUMP_SIGNAL = signal.SIGQUIT


@dataclass
class _Rank:
    number: int
    page: Page
    log: Path
    log_start: int
    log_size: int = 0
    pid: int | None = None
    exited: bool = False
    told: bool = False  # to stop
    heard_out: threading.Event = field(default_factory=threading.Event)


class Ranks:
    """Its methods run on the supervisor's one thread; `post` hands that thread what other threads hear."""

    def __init__(
        self,
        settings: Settings,
        place: Member,
        server: Callable[[], Forkserver],
        gpus: Sequence[str] | None = None,
    ) -> None:
        self._settings, self._place, self._get_server, self._gpus = settings, place, server, gpus
        self._ranks: dict[int, _Rank] = {}
        self._oom_kills = 0
        self._clearing = False
        self._forked_by = 0.0

    def attach(self, post: Callable[[Message], None], report: Callable[[Message], None]) -> None:
        self._post, self._report = post, report
        self._connect()

    def _connect(self) -> None:
        self._server = self._get_server()
        self._server.on_message = self._post

    def handle(self, message: Message) -> None:
        match message["kind"]:
            case "start":
                self._start(message)
            case "stop":
                for rank in self._ranks.values():
                    rank.page.ask_to_stop()
                    self._interrupt(rank)
            case "dump":
                self._dump()
            case "kill":
                self._clearing = True
                self._server.clear()
            case "forked" if message["rank"] is not None:
                self._ranks[message["rank"]].pid = message["pid"]
                self._interrupt(self._ranks[message["rank"]])
            case "exited":
                for rank in self._ranks.values():
                    if rank.pid == message["pid"]:
                        self._exited(rank, message["code"])
            case "cleared":
                steps = [rank.page.step for rank in self._ranks.values()]
                self._ranks, self._clearing = {}, False
                self._report({"kind": "cleared", "index": self._place.index, "steps": steps})
            case "gone":
                for rank in self._ranks.values():
                    self._exited(rank, -signal.SIGKILL)
                self._connect()
                if self._clearing:
                    self._server.clear()

    def tick(self) -> None:
        """Speaks for ranks that have no probe: one that waits for the forkserver's imports, and a script."""
        for rank in self._ranks.values() if self._settings.hang_timeout else ():
            before = rank.log_size
            if self._settings.entry is None:
                rank.log_size = rank.log.stat().st_size
            if rank.log_size != before or (not rank.pid and time.monotonic() < self._forked_by):
                self._report({"kind": "alive"})

    @property
    def step(self) -> int | None:
        return next((rank.page.step for rank in list(self._ranks.values())), None)

    def _start(self, order: Message) -> None:
        self._oom_kills = diagnosis.oom_kills()
        self._forked_by = time.monotonic() + self._settings.start_timeout
        if listener := order.get("listener") if self._place.index == 0 else None:
            lazy = self._settings.entry is None and self._settings.world_size == 1
            store = {"kind": "fork", "module": "hydra_launch.supervisor.store", "port": order["port"], "lazy": lazy}
            self._server.fork(store, [listener])
            os.close(listener)
        for offset, number in enumerate(self._place.ranks):
            task = order | {
                "module": "hydra_launch.rank.start",
                "rank": number,
                "local_rank": self._place.first_local_rank + offset,
                "machine": self._place.machine,
                "gpus": self._gpus,
            }
            log = RunFolder(Path(order["run"])).rank_log(number)
            log.parent.mkdir(exist_ok=True)
            ours, theirs = os.pipe()
            with tempfile.TemporaryFile() as shared, log.open("ab") as output:
                shared.truncate(Page.SIZE)
                rank = self._ranks[number] = _Rank(number, Page(shared.fileno()), log, output.tell())
                self._server.fork(task, [theirs, shared.fileno(), output.fileno()])
            os.close(theirs)
            background(self._listen, rank, ours, order["attempt"])

    def _listen(self, rank: _Rank, pipe: int, attempt: int) -> None:
        with open(pipe, "rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # it was killed in mid-sentence
                    self._report(json.loads(line) | {"rank": rank.number, "attempt": attempt})
        rank.heard_out.set()

    def _exited(self, rank: _Rank, code: int) -> None:
        if rank.exited:
            return
        rank.exited = True
        # Its last words go first. A child that it left behind may keep the pipe open.
        rank.heard_out.wait(0.25)
        oom_killed = diagnosis.oom_kills() > self._oom_kills
        failure = diagnosis.of_exit(code, tail(rank.log, rank.log_start), oom_killed)
        self._report({"kind": "exited", "rank": rank.number, "code": code, "failure": failure})

    def _interrupt(self, rank: _Rank) -> None:
        """A rank that is training reads its page. Any other is sent a signal that it handles, or else TERM."""
        if rank.pid and rank.page.must_stop and rank.page.step is None and not rank.told:
            rank.told = True
            self._signal(rank, signal.SIGUSR2 if _handles(rank.pid, signal.SIGUSR2) else signal.SIGTERM)

    def _dump(self) -> None:
        ranks = [rank for rank in self._ranks.values() if not rank.exited]
        starts = [rank.log.stat().st_size for rank in ranks]
        for rank in ranks:
            self._signal(rank, DUMP_SIGNAL if self._settings.entry else signal.SIGABRT)
        deadline = time.monotonic() + 2
        for rank, start in zip(ranks, starts, strict=True):
            while "Current thread" not in tail(rank.log, start) and time.monotonic() < deadline:
                time.sleep(0.05)
        time.sleep(0.05)
        hangs = {
            rank.number: diagnosis.of_hang(tail(rank.log, start)) for rank, start in zip(ranks, starts, strict=True)
        }
        self._report({"kind": "dumped", "index": self._place.index, "hangs": list(hangs.items())})

    def _signal(self, rank: _Rank, number: int) -> None:
        if rank.pid and not rank.exited:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, number)


def _handles(pid: int, number: int) -> bool:
    try:
        caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[0]
    except OSError:
        return False
    return bool(int(caught, 16) >> (number - 1) & 1)
