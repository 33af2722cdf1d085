"""A run's events, one numbered file each, and what they add up to."""

import getpass
import os
import socket
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import psutil

from hydra_launch.runs.attempt import Attempt, Move
from hydra_launch.runs.files import names_in, read_json, write_json
from hydra_launch.runs.folder import RunFolder


@dataclass(frozen=True)
class Launch:
    """A command that started the run here, or handed it to Slurm."""

    user: str
    host: str
    pid: int
    born: float
    submission: str | None = None
    index: int = 0  # among the submission's runs

    @staticmethod
    def by_this_process(submission: str | None = None, index: int = 0) -> "Launch":
        return Launch(*_identity(), submission, index)

    def process_is_running(self) -> bool | None:
        """The kernel's word on the command. None if it was typed on another machine, or its process is hidden."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return None if _belongs_to_another_user(self.pid) else False


def _belongs_to_another_user(pid: int) -> bool:
    """Many login nodes hide other users' processes from /proc."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


@cache
def _identity() -> tuple[str, str, int, float]:
    return getpass.getuser(), socket.gethostname(), os.getpid(), psutil.Process().create_time()


@dataclass
class History:
    run: RunFolder
    count: int = 0  # of events read
    attempts: list[Attempt] = field(default_factory=list)
    launch: Launch | None = None
    launched_at: dict[int, float] = field(default_factory=dict)  # by the number of earlier attempts
    earlier: int = 0  # attempts that precede the latest launch or change
    before_change: int = 0  # attempts that ran another config or other code
    cancelled: bool = False

    @staticmethod
    def of(run: RunFolder) -> "History":
        history = History(run)
        history.refresh()
        return history

    def refresh(self) -> None:
        events = self.run.events
        for name in names_in(events):
            number = name.removesuffix(".json")
            if number.isdecimal() and int(number) > self.count:
                if event := read_json(f"{events}/{name}"):
                    self._absorb(event)
                self.count = int(number)
        if self.attempts and self.attempts[-1].move is None:
            progress = read_json(self.run.progress)
            if progress and progress["number"] == self.attempts[-1].number:
                self.attempts[-1] = Attempt.from_json(progress)

    def record(self, kind: str, **fields: Any) -> None:
        while not self.claim(kind, **fields):
            self.refresh()

    def claim(self, kind: str, **fields: Any) -> bool:
        """Records an event only if nothing has happened since the last refresh. This is the run's lock."""
        event = {"kind": kind, "time": time.time(), **fields}
        try:
            write_json(self.run.events / f"{self.count + 1:06}.json", event, exclusive=True)
        except FileExistsError:
            return False
        self.count += 1
        self._absorb(event)
        return True

    def record_ending(self, attempt: Attempt) -> bool:
        """False if somebody else has recorded one. The claim fails for a process that froze after its check."""
        while self.is_under_way(attempt.number):
            if self.claim("ended", attempt=attempt.to_json()):
                return True
            self.refresh()
        return False

    def is_under_way(self, number: int) -> bool:
        """Whether that attempt is the newest, and has no ending on record."""
        return len(self.attempts) == number and self.attempts[-1].move is None

    @property
    def open_attempt(self) -> Attempt | None:
        """The newest attempt, if it has no ending on record."""
        return self.attempts[-1] if self.attempts and self.attempts[-1].move is None else None

    def _absorb(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "launched":
                self.launch = Launch(**event["launch"])
                self.launched_at[len(self.attempts)] = event["time"]
                self.earlier, self.cancelled = len(self.attempts), False
            case "changed":
                self.launch, self.earlier, self.cancelled = None, len(self.attempts), False
                self.before_change = len(self.attempts)
            case "cancelled":
                self.cancelled = True
            case "started" | "ended":
                attempt = Attempt.from_json(event["attempt"])
                self.attempts[attempt.number - 1 : attempt.number] = [attempt]

    @property
    def recent(self) -> list[Attempt]:
        """The attempts since the user last launched the run. Budgets count only these."""
        return self.attempts[self.earlier :]

    def alike_before(self, attempt: Attempt) -> list[Attempt]:
        """The earlier attempts that ran the same config and code."""
        return self.attempts[self.before_change : attempt.number - 1]

    @property
    def outcome(self) -> Attempt | None:
        """The attempt after which nothing follows by itself, if there is one."""
        last = self.recent[-1] if self.recent else None
        return last if last and last.move in (Move.FINISH, Move.STOP, Move.FAIL) else None

    @property
    def step(self) -> int:
        return next((attempt.step for attempt in reversed(self.attempts) if attempt.step is not None), 0)

    @property
    def not_exact(self) -> str | None:
        """Why the result may differ from an undisturbed run's, if a resume has given cause."""
        return next((f"attempt {a.number}: {a.not_exact}" for a in self.attempts if a.not_exact), None)

    @property
    def steps_redone(self) -> int | None:
        """None where code that shows no steps ran more than once."""
        if sum(attempt.arrived for attempt in self.attempts) > 1 and not any(a.uses_run for a in self.attempts):
            return None
        redone = reached = 0
        for attempt in self.attempts:
            if attempt.first_step is not None:
                redone += max(0, reached - attempt.first_step)
                reached = attempt.step or attempt.first_step
        return redone
