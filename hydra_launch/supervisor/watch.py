"""Follows one attempt through its ranks' reports, until it is clear how it ended."""

import contextlib
import json
import signal
import time
from collections.abc import Callable

from hydra_launch.config.settings import Settings
from hydra_launch.config.units import spoken
from hydra_launch.runs.attempt import Attempt, Cause, Ending
from hydra_launch.supervisor.allocation import Allocation, Notice
from hydra_launch.supervisor.crew import Crew, name_ranks
from hydra_launch.training.supervisor_channel import Message

_CULPRIT_WAIT = 2.0  # after a victim's report, for the report of the rank that it fell victim to
_CLEAR_WAIT = 120.0  # for killed ranks to be gone
_EXIT_WAIT = 10.0  # for ranks that have saved and stopped to exit by themselves
_TEARDOWN_WAIT = 300.0  # for ranks that have returned, which may still upload their logs


class Watch:
    def __init__(
        self,
        attempt: Attempt,
        settings: Settings,
        site: Allocation,
        crew: Crew,
        local_step: Callable[[], int | None],
        publish: Callable[[Attempt], None],
    ) -> None:
        self._attempt, self._settings, self._site, self._crew = attempt, settings, site, crew
        self._local_step, self._publish = local_step, publish
        self._notice: Notice | None = None
        self._failures: list[tuple[int, Message]] = []
        self._arrived: set[int] = set()
        self._returned: set[int] = set()
        self._stopped: set[int] = set()
        self._exited: set[int] = set()
        self._deadline = float("inf")
        self._silence = 0.0
        self._ticked = self._published = time.time()
        self._interrupts = 0

    def run(self, rendezvous: Callable[[Attempt], Message], pause: float) -> Ending:
        start_at = time.time() + pause
        self._look_around()
        while time.time() < start_at and not self._notice:
            self._crew.listen(min(1, start_at - time.time()))
            self._look_around()
        if early := (self._notice and self._notice.ending) or self._crew.casualty():
            return early

        self._crew.order(rendezvous(self._attempt))
        while len(self._exited) < self._attempt.ranks and time.time() < self._deadline and not self._crew.lost:
            self._hear(self._crew.listen(min(1, self._deadline - time.time())))
            self._look_around()
            if self._settings.hang_timeout and self._silence > self._settings.hang_timeout:
                self._examine_hang()
                break
        self._clear()
        return self._ending()

    def _hear(self, report: Message) -> None:
        attempt, rank = self._attempt, report.get("rank", 0)
        if report.get("attempt", attempt.number) != attempt.number:
            return
        match report["kind"]:
            case "alive":
                self._silence = 0
            case "arrived":
                self._arrived.add(rank)
                self._silence = 0
            case "progress":
                vars(attempt).update(report["fields"])
            case "saved" | "save_failed":
                self._record_save(report)
                if report["kind"] == "saved" and report["name"].startswith("step-"):
                    attempt.saved_step, attempt.saved_at = report["step"], report["taken_at"]
            case "returned":
                self._returned.add(rank)
                if rank == 0:
                    attempt.result = report["result"]
                if len(self._returned) == attempt.ranks:
                    self._end_within(min(_TEARDOWN_WAIT, self._settings.hang_timeout or _TEARDOWN_WAIT))
            case "stopped":
                self._stopped.add(rank)
                if len(self._stopped) == attempt.ranks:
                    self._end_within(_EXIT_WAIT)
            case "failure":
                self._fail(rank, report)
            case "exited":
                self._exited.add(rank)
                if self._settings.entry is None and report["code"] == 0 and not self._notice:
                    self._returned.add(rank)
                elif rank not in self._returned | self._stopped:
                    self._fail(rank, report["failure"])

    def _fail(self, rank: int, failure: Message) -> None:
        self._failures.append((rank, failure))
        # Of a script that was told to stop, one rank may still be saving while another has died of the signal.
        if not self._notice or self._attempt.training_at:
            self._end_within(_CULPRIT_WAIT if failure["victim"] else 0)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.time() + seconds)

    def _look_around(self) -> None:
        """Acts on signals at once, and on the clock once a second."""
        while self._crew.signals:
            number = self._crew.signals.pop(0)
            self._interrupts += number == signal.SIGINT
            if self._interrupts > 1 and not self._site.can_requeue:
                self._end_within(0)
            if not self._notice:
                if number != signal.SIGUSR2:  # saving need not wait for the site to say why
                    self._crew.order({"kind": "stop"})
                self._take(self._site.on_signal(number))
        now = time.time()
        if now - self._ticked < 1:
            return
        # A job that Slurm suspended for a day was not silent for a day.
        self._silence += min(now - self._ticked, 2)
        self._ticked = self._attempt.seen = now
        if (step := self._local_step()) is not None:
            self._attempt.step = step
        if not self._notice:
            self._take(self._site.on_tick(self._attempt))
        if now - self._published >= self._site.heartbeat:
            self._published = now
            self._publish(self._attempt)

    def _take(self, notice: Notice | None) -> None:
        if notice:
            self._notice, self._attempt.ending = notice, notice.ending
            self._crew.order({"kind": "stop"})
            self._end_within(notice.deadline - time.time())
            self._publish(self._attempt)  # the cause stays known even if Slurm's KILL comes first

    def _examine_hang(self) -> None:
        assert self._settings.hang_timeout
        hangs = [tuple(hang) for report in self._crew.ask("dump", "dumped", 30) for hang in report.get("hangs", [])]
        absent = [rank for rank in range(self._attempt.ranks) if rank not in self._arrived]
        detail = f"; no rank ran for {spoken(self._settings.hang_timeout)}"
        if absent and self._settings.entry:
            detail += f", and {name_ranks(absent)} never arrived"
            hangs = [(rank, hang | {"victim": rank not in absent}) for rank, hang in hangs]
        self._failures += [(rank, hang | {"message": hang["message"] + detail}) for rank, hang in sorted(hangs)]

    def _clear(self) -> None:
        steps = []
        # A rank that is stuck in the kernel must not keep the job from requeueing in time.
        left = self._notice.deadline - time.time() if self._notice else _CLEAR_WAIT
        for report in self._crew.ask("kill", "cleared", min(max(left, 2), _CLEAR_WAIT)):
            steps += report.get("steps", [])
            if report["kind"] in ("progress", "saved", "save_failed"):
                self._hear(report)
        self._attempt.step = max((step for step in steps if step is not None), default=self._attempt.step)

    def _ending(self) -> Ending:
        if len(self._returned) == self._attempt.ranks:
            return Ending(Cause.COMPLETED)
        self._look_around()
        if ending := (self._notice and self._notice.ending) or self._crew.casualty():
            return ending
        if not self._failures:
            return Ending(Cause.SIGNALLED)
        rank, failure = min(self._failures, key=lambda found: found[1]["victim"])
        return Ending(Cause(failure["cause"]), failure["message"], rank, self._crew.node_of(rank), failure["traceback"])

    def _record_save(self, report: Message) -> None:
        fields = {key: value for key, value in report.items() if key != "rank"}
        with contextlib.suppress(OSError), self._site.history.run.saves.open("a") as saves:
            saves.write(json.dumps(fields) + "\n")
