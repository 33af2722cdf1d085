"""Follows one attempt: gathers the evidence for the judge, asks the ranks to stop when they must, and ends them."""

import contextlib
import dataclasses
import json
import math
import signal
import time
from collections.abc import Callable, Iterator

from hydra_launch import protocol
from hydra_launch.config.settings import Settings
from hydra_launch.config.units import spoken
from hydra_launch.protocol import Failure, Membership, RankReport, Report
from hydra_launch.runs.attempt import Attempt, Cause, Ending
from hydra_launch.runs.lease import Lease, Superseded
from hydra_launch.supervisor import diagnosis
from hydra_launch.supervisor.allocation import Allocation, Notice
from hydra_launch.supervisor.crew import Crew, name_ranks
from hydra_launch.supervisor.judge import Evidence, Fault

_CULPRIT_WAIT = 2.0  # after a victim's report, for the report of the rank that it fell victim to
_CLEAR_WAIT = 120.0  # for killed ranks to be gone
_EXIT_WAIT = 10.0  # for ranks that have saved and stopped to exit by themselves
_UPLOAD_WAIT = 300.0  # for ranks that have returned, which may still upload their logs


class Watch:
    def __init__(
        self,
        attempt: Attempt,
        membership: Membership,
        lease: Lease,
        settings: Settings,
        allocation: Allocation,
        crew: Crew,
        local_step: Callable[[], int | None],
    ) -> None:
        self._attempt, self._membership, self._lease = attempt, membership, lease
        self._settings, self._allocation, self._crew, self._local_step = settings, allocation, crew, local_step
        self.evidence = Evidence(membership.world_size, attempt.nodes)
        self._notice: Notice | None = None
        self._arrived: set[int] = set()
        self._connected: set[int] = set()
        self._connecting = 0.0  # seconds for which all have been there, and not yet connected
        self._stopped: set[int] = set()
        self._exited: set[int] = set()
        self._deadline = math.inf
        self._silence = 0.0
        self._ticked = self._published = time.time()
        self._ctrl_cs = 0
        self._has_lost_lease = False

    @property
    def seconds_left(self) -> float:
        """Until the allocation ends, as far as a notice has said."""
        return self._notice.deadline - time.time() if self._notice else math.inf

    def may_start_after(self, pause: float) -> bool:
        """Waits, and returns False if the attempt has ended before its ranks could start."""
        start_at = time.time() + pause
        self._look_around()
        while time.time() < start_at and not self._notice:
            self._crew.listen(min(1, start_at - time.time()))
            self._look_around()
        return not (self._notice or self._has_lost_lease or self._crew.lost or self._crew.absent)

    def follow(self) -> None:
        """Returns once there is no use in waiting for the ranks any longer."""
        while len(self._exited) < self._attempt.ranks and time.time() < self._deadline and not self._crew.lost:
            self._hear(self._crew.listen(min(1, self._deadline - time.time())))
            self._look_around()
            if self._settings.hang_timeout and self._silence > self._settings.hang_timeout:
                self._examine_hang(self._settings.hang_timeout)
                return
            if self._connecting > self._settings.start_timeout:
                self._blame_link()
                return

    def blame_supervisor(self, error: Exception) -> None:
        """An error of the leader's own explains whatever the ranks then do."""
        self.evidence.faults.insert(0, Fault(Ending(Cause.SUPERVISOR_ERROR, str(error), node=self._attempt.nodes[0])))
        self._end_within(0)

    def tear_down(self) -> None:
        """Kills whatever is left of the attempt, and completes the evidence."""
        steps = []
        # A rank that is stuck in the kernel must not keep the job from requeueing in time.
        for report in self._crew.ask(protocol.Kill(), protocol.Cleared, min(max(self.seconds_left, 2), _CLEAR_WAIT)):
            if isinstance(report, protocol.Cleared) and report.step is not None:
                steps.append(report.step)
            elif isinstance(report, protocol.FromRank) and report.attempt == self._attempt.number:
                self._note_progress(report.rank, report.report)
        self._attempt.step = max(steps, default=self._attempt.step)
        self.evidence.losses = self._losses()
        self.evidence.ended_at = time.time()
        if not self.evidence.speaks_for_itself:  # ranks may have died of a signal that has only now come in
            self._act_on_signals()

    def _hear(self, report: Report | None) -> None:
        match report:
            case protocol.FromRank(rank, attempt, said) if attempt == self._attempt.number:
                self._hear_rank(rank, said)
            case protocol.Exited(rank, code, failure):
                self._exited.add(rank)
                if rank in self._stopped or rank in self.evidence.returned_at:
                    return
                if self._settings.is_script and code == 0:
                    self.evidence.returned_at[rank] = time.time()
                else:
                    self._fail(rank, failure)

    def _hear_rank(self, rank: int, report: RankReport) -> None:
        attempt, evidence = self._attempt, self.evidence
        match report:
            case protocol.Alive():
                self._silence = 0
            case protocol.Connected():
                self._connected.add(rank)
            case protocol.LoopsEnded():
                evidence.loops_ended.add(rank)
            case protocol.Returned(result):
                evidence.returned_at[rank] = time.time()
                if rank == 0:
                    attempt.result = result
                if len(evidence.returned_at) == attempt.ranks:
                    self._end_within(min(_UPLOAD_WAIT, self._settings.hang_timeout or math.inf))
            case protocol.Stopped():
                self._stopped.add(rank)
                if len(self._stopped) == attempt.ranks:
                    self._end_within(_EXIT_WAIT)
            case Failure():
                self._fail(rank, diagnosis.of_exception(report))
            case _:
                self._note_progress(rank, report)

    def _note_progress(self, rank: int, report: RankReport) -> None:
        """What still counts when it comes after the order to kill."""
        attempt = self._attempt
        match report:
            case protocol.Arrived():
                self._arrived.add(rank)
                self._silence = 0
                # An entry is called only once all ranks have met.
                attempt.arrived = self._settings.is_script or len(self._arrived) == attempt.ranks
            case protocol.UsesRun():
                attempt.uses_run = True
            case protocol.TrainingBegan(step, at):
                attempt.uses_run, attempt.first_step, attempt.training_at = True, step, at
            case protocol.Progress():
                attempt.metrics, attempt.total_steps = report.metrics, report.total_steps
                attempt.save_seconds, attempt.stop_seconds = report.save_seconds, report.stop_seconds
            case protocol.Saved():
                if report.name.startswith("step-"):
                    attempt.saved_step, attempt.saved_at = report.step, report.taken_at
                self._log_save("saved", report)
            case protocol.NotExact(reason):
                attempt.not_exact = attempt.not_exact or reason
            case protocol.SaveFailed():
                self._log_save("save_failed", report)

    def _fail(self, rank: int, failure: Failure) -> None:
        node = self._crew.nodes.get(self._membership.supervisor_of(rank))
        ending = Ending(failure.cause, failure.message, rank, node, failure.traceback)
        self.evidence.faults.append(Fault(ending, failure.is_victim))
        # Of a script that was told to stop, one rank may still be saving while another has died of the signal.
        if not self._notice or self._attempt.training_at:
            self._end_within(_CULPRIT_WAIT if failure.is_victim else 0)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.time() + seconds)

    def _look_around(self) -> None:
        """Acts on signals at once, and on the clock once a second."""
        self._act_on_signals()
        now = time.time()
        if now - self._ticked < 1:
            return
        # A job that Slurm suspended for a day was not silent for a day.
        self._silence += min(now - self._ticked, 2)
        if self._attempt.arrived and len(self._connected) < self._attempt.ranks and self._must_connect:
            self._connecting += min(now - self._ticked, 2)
        self._ticked = self._attempt.seen = now
        if (step := self._local_step()) is not None:
            self._attempt.step = step
        if not self._notice:
            self._give(self._allocation.notice_by_the_clock(self._attempt))
        if now - self._published >= self._allocation.publish_every:
            self._published = now
            self._publish()
            self._read_events()

    def _act_on_signals(self) -> None:
        while self._crew.signals:
            signalled = self._crew.signals.pop(0)
            self._ctrl_cs += signalled.number == signal.SIGINT
            if self._ctrl_cs > 1 and not self._allocation.can_requeue:
                self._end_within(0)
            if self._notice:
                continue
            if signalled.number != signal.SIGUSR2:  # saving need not wait for Slurm to say why
                self._ask_to_stop()
            elif signalled.code_may_act:
                self.evidence.warned = True
                self.evidence.told_at = self.evidence.told_at or time.time()
            self._give(self._allocation.notice_for_signal(signalled.number))

    def _read_events(self) -> None:
        history = self._allocation.history
        with contextlib.suppress(OSError):  # a file server's hiccup is no reason to end the training
            history.refresh()
        if not self._notice and (history.cancelled or not self._allocation.is_ours()):
            self._give(Notice(Ending(Cause.CANCELLED)))

    def _give(self, notice: Notice | None) -> None:
        if notice:
            self._notice = notice
            self.evidence.notice = self._attempt.ending = notice.ending
            self._ask_to_stop()
            self._end_within(self.seconds_left)
            self._publish()  # the cause stays known even if Slurm's KILL comes first
            if not self._has_lost_lease:
                self._allocation.secure_return()

    def _ask_to_stop(self) -> None:
        self.evidence.told_at = self.evidence.told_at or time.time()
        self._crew.order(protocol.Stop())

    def _examine_hang(self, timeout: float) -> None:
        reports = self._crew.ask(protocol.DumpStacks(), protocol.StacksDumped, 30)
        stuck = [one for report in reports if isinstance(report, protocol.StacksDumped) for one in report.ranks]
        absent = [rank for rank in range(self._attempt.ranks) if rank not in self._arrived]
        detail = f"; no rank ran for {spoken(timeout)}"
        if absent:
            detail += f", and {name_ranks(absent)} never arrived"
        for one in sorted(stuck, key=lambda one: one.rank):
            is_victim = one.rank not in absent if absent else one.failure.is_victim
            message = one.failure.message + detail
            self._fail(one.rank, dataclasses.replace(one.failure, message=message, is_victim=is_victim))

    @property
    def _must_connect(self) -> bool:
        return self._membership.machines > 1 and not self._settings.is_script

    def _blame_link(self) -> None:
        """Where all ranks wait, nothing tells whose link is dead. Another allocation without one of them may do."""
        rank = max(set(range(self._attempt.ranks)) - self._connected)
        waited = spoken(self._settings.start_timeout)
        self._fail(rank, Failure(Cause.BAD_GPU, f"it could not exchange data with the other ranks within {waited}"))

    def _losses(self) -> list[Ending]:
        crew, ranks_of = self._crew, self._membership.ranks_of
        losses = [
            Ending(Cause.NODE_LOST, "its supervisor stopped answering", ranks_of(index)[0], crew.nodes.get(index))
            for index in crew.lost
        ]
        if absent := crew.absent:
            ranks = [rank for index in absent for rank in ranks_of(index)]
            node = self._allocation.node_of(absent[0])
            losses.append(Ending(Cause.NODE_LOST, f"{name_ranks(ranks)} never arrived", ranks[0], node))
        return losses

    def _publish(self) -> None:
        with self._writing():
            progress = dataclasses.replace(self._attempt, result=None)
            self._lease.write_json(self._lease.run.progress, progress.to_json())

    def _log_save(self, kind: str, report: protocol.Saved | protocol.SaveFailed) -> None:
        line = json.dumps({"kind": kind, **vars(report), "attempt": self._attempt.number}) + "\n"
        with self._writing():
            self._lease.append(self._lease.run.saves, line.encode())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Training goes on if a write fails, but not if that is because the run is another's."""
        try:
            with contextlib.suppress(OSError):
                yield
        except Superseded as error:
            self._has_lost_lease = True
            self.blame_supervisor(error)
