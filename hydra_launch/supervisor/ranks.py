"""One supervisor's ranks: carries out the leader's orders on them, and reports what they do."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hydra_launch import protocol
from hydra_launch.config.settings import Settings
from hydra_launch.protocol import DUMP_SIGNAL, FromRank, Order, Page, Report, ServerNews, Start
from hydra_launch.runs.attempt import Cause
from hydra_launch.runs.files import tail
from hydra_launch.runs.folder import RunFolder
from hydra_launch.supervisor import diagnosis
from hydra_launch.supervisor.connections import Member, background
from hydra_launch.supervisor.forkserver import Forkserver
from hydra_launch.supervisor.wrapped import Wrapped, handles, wrapped_by

_SAVE_WAIT = 600  # seconds for the programs of a shell that has died of a stop, unless the notice ends sooner


@dataclass
class _Rank:
    number: int
    attempt: int
    page: Page
    log: Path
    log_start: int
    log_size: int = 0
    pid: int | None = None
    exited: bool = False
    told: bool = False  # to stop
    wrapped: Wrapped | None = None  # what its shell script had started, when it was told or died
    shell_exit: tuple[int, float] | None = None  # its status, and until when those programs are waited for
    heard_out: threading.Event = field(default_factory=threading.Event)


class Ranks:
    """Its methods run on the supervisor's one thread; `post` hands that thread what other threads hear."""

    def __init__(
        self, settings: Settings, member: Member, server: Callable[[], Forkserver], gpus: list[str] | None = None
    ) -> None:
        self._settings, self._member, self._get_server, self._gpus = settings, member, server, gpus
        self._ranks: dict[int, _Rank] = {}
        self._oom_kills = 0
        self._has_started = self._clearing = False
        self._forked_by = 0.0

    def attach(self, post: Callable[[ServerNews], None], report: Callable[[Report], None]) -> None:
        self._post, self._report = post, report
        self._connect()

    def detach(self) -> None:
        """Ranks that no order has cleared go with their forkserver. Otherwise it stays warm for the next run."""
        if self._has_started:
            self._server.close()

    def _connect(self) -> None:
        self._server = self._get_server()
        self._server.on_news = self._post

    def handle(self, message: Order | ServerNews) -> None:
        match message:
            case Start():
                self._start(message)
            case protocol.Stop():
                for rank in self._ranks.values():
                    rank.page.ask_to_stop()
                    self._interrupt(rank)
            case protocol.DumpStacks():
                self._dump_stacks()
            case protocol.Kill() if not self._has_started:
                self._cleared()
            case protocol.Kill():
                self._clearing = True
                self._server.kill_all()
            case protocol.Forked(number, pid):
                self._ranks[number].pid = pid
                self._interrupt(self._ranks[number])
            case protocol.Reaped(pid, code):
                for rank in self._ranks.values():
                    if rank.pid == pid:
                        self._exited(rank, code)
            case protocol.AllKilled():
                self._cleared()
            case protocol.ServerGone():
                for rank in self._ranks.values():
                    self._exited(rank, -signal.SIGKILL)
                self._connect()
                if self._clearing:
                    self._cleared()

    def tick(self) -> None:
        """Sees to what shells have left, and speaks for ranks with no heartbeat: scripts, and the unforked."""
        for rank in self._ranks.values():
            if (
                rank.shell_exit
                and rank.wrapped
                and (not rank.wrapped.is_running or time.monotonic() > rank.shell_exit[1])
            ):
                self._report_exit(rank, rank.shell_exit[0])
        if not self._settings.hang_timeout:
            return
        for rank in self._ranks.values():
            before = rank.log_size
            if self._settings.is_script:
                rank.log_size = _size(rank.log)
            awaits_fork = not rank.pid and time.monotonic() < self._forked_by
            if rank.log_size != before or awaits_fork:
                self._report(FromRank(rank.number, rank.attempt, protocol.Alive()))

    @property
    def step(self) -> int | None:
        return next((rank.page.step for rank in list(self._ranks.values())), None)

    def may_act_on(self, number: int) -> bool:
        """Whether the user's code may have a handler for a signal. In a script, any child may."""
        untrained = [rank.pid for rank in self._ranks.values() if rank.pid and rank.page.step is None]
        return any(self._settings.is_script or handles(pid, number) for pid in untrained)

    def _start(self, order: Start) -> None:
        self._has_started, self._oom_kills = True, diagnosis.oom_kills()
        self._forked_by = time.monotonic() + self._settings.start_timeout
        is_leader = self._member.index == 0
        if is_leader:
            # A script on one GPU may never connect.
            lazy = self._settings.is_script and order.membership.world_size == 1
            self._server.fork(protocol.ForkStore(order.rendezvous.port, lazy), [order.store_socket])
            os.close(order.store_socket)
        for offset, number in enumerate(order.membership.ranks_of(self._member.index)):
            try:
                self._start_rank(order, number, self._member.first_local_rank + offset)
            except OSError as error:
                self._report(FromRank(number, order.attempt, protocol.Failure(Cause.SUPERVISOR_ERROR, str(error))))
        if is_leader:
            self._server.fork(protocol.ForkRunHeartbeat(order.run, order.attempt), [])

    def _start_rank(self, order: Start, number: int, local_rank: int) -> None:
        task = protocol.ForkRank(
            run=order.run,
            attempt=order.attempt,
            job_id=order.job_id,
            rendezvous=order.rendezvous,
            rank=number,
            local_rank=local_rank,
            world_size=order.membership.world_size,
            machine=self._member.machine,
            machines=order.membership.machines,
            gpus=self._gpus,
            launcher_path=self._server.launcher_path,
        )
        log = RunFolder(Path(order.run)).rank_log(number)
        log.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryFile() as shared, log.open("ab") as output:
            shared.truncate(Page.SIZE)
            rank = self._ranks[number] = _Rank(number, order.attempt, Page(shared.fileno()), log, output.tell())
            ours, theirs = os.pipe()
            self._server.fork(task, [theirs, shared.fileno(), output.fileno()])
            os.close(theirs)
            background(self._listen, rank, ours)

    def _listen(self, rank: _Rank, pipe: int) -> None:
        with open(pipe, "rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # it was killed in mid-sentence
                    self._report(FromRank(rank.number, rank.attempt, protocol.decode(line)))
        rank.heard_out.set()

    def _exited(self, rank: _Rank, code: int) -> None:
        if rank.exited:
            return
        rank.exited = True
        was_stopped = rank.page.must_stop or code in (-signal.SIGTERM, 128 + signal.SIGTERM)
        if was_stopped and self._wrapped(rank).is_running:
            rank.shell_exit = code, time.monotonic() + _SAVE_WAIT
        else:
            self._report_exit(rank, code)

    def _wrapped(self, rank: _Rank) -> Wrapped:
        if not self._settings.may_be_wrapper:
            return Wrapped([], [])
        rank.wrapped = rank.wrapped or wrapped_by(self._server.pid, rank.number)
        return rank.wrapped

    def _report_exit(self, rank: _Rank, code: int) -> None:
        rank.shell_exit = None
        # Its last words go first. A child that it left behind may keep the pipe open.
        rank.heard_out.wait(0.25)
        oom_killed = diagnosis.oom_kills() > self._oom_kills
        failure = diagnosis.of_exit(code, tail(rank.log, rank.log_start), oom_killed)
        self._report(protocol.Exited(rank.number, code, failure))

    def _cleared(self) -> None:
        steps = [rank.page.step for rank in self._ranks.values() if rank.page.step is not None]
        self._ranks, self._has_started, self._clearing = {}, False, False
        self._report(protocol.Cleared(self._member.index, max(steps, default=None)))

    def _interrupt(self, rank: _Rank) -> None:
        """A rank that is training reads its page. Any other is sent a signal that it handles, or else TERM."""
        if not (rank.pid and rank.page.must_stop) or rank.told:
            return
        wrapped = self._wrapped(rank)
        targets = {shell.pid for shell in wrapped.shells}  # or it would go on to its next command
        if rank.page.step is None:
            rank.told = True
            targets |= {program.pid for program in wrapped.programs} | (set() if rank.exited else {rank.pid})
        for pid in targets:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR2 if handles(pid, signal.SIGUSR2) else signal.SIGTERM)

    def _dump_stacks(self) -> None:
        ranks = [rank for rank in self._ranks.values() if not rank.exited]
        starts = {rank.number: _size(rank.log) for rank in ranks}
        for rank in ranks:
            self._signal(rank, signal.SIGABRT if self._settings.is_script else DUMP_SIGNAL)
        deadline = time.monotonic() + 2
        for rank in ranks:
            while "Current thread" not in tail(rank.log, starts[rank.number]) and time.monotonic() < deadline:
                time.sleep(0.05)
        time.sleep(0.05)
        stuck = [protocol.Stuck(rank.number, diagnosis.of_hang(tail(rank.log, starts[rank.number]))) for rank in ranks]
        self._report(protocol.StacksDumped(self._member.index, stuck))

    def _signal(self, rank: _Rank, number: int) -> None:
        if rank.pid and not rank.exited:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, number)


def _size(log: Path) -> int:
    try:
        return log.stat().st_size
    except OSError:
        return 0
