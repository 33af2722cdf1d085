"""The first supervisor leads: it starts each attempt, has its ending judged, and makes the next move."""

import contextlib
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from hydra_launch.config.settings import Settings
from hydra_launch.protocol import Membership, Rendezvous, Start
from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.lease import Lease, Superseded, revoke
from hydra_launch.supervisor import policy
from hydra_launch.supervisor.allocation import Allocation
from hydra_launch.supervisor.conclusion import concluded, put_on_record
from hydra_launch.supervisor.connections import Member, listen
from hydra_launch.supervisor.crew import Crew
from hydra_launch.supervisor.judge import JobRecord, judge, judge_abandoned
from hydra_launch.supervisor.watch import Watch

# Seconds to wait for Slurm's account of an ending. Whether it answers at all tells which side of a cut is the bad one.
_PATIENCE, _PATIENCE_AFTER_A_LOSS = 10, 30


class Leader:
    def __init__(
        self,
        settings: Settings,
        member: Member,
        allocation: Allocation,
        crew: Crew,
        local_step: Callable[[], int | None],
    ) -> None:
        self._settings, self._member, self._allocation = settings, member, allocation
        self._crew, self._local_step = crew, local_step
        self._history, self._run = allocation.history, allocation.history.run
        self._latest: int | None = None  # the number of our own latest attempt

    def lead(self) -> Move | None:
        """Runs attempts until a move takes the run out of these supervisors' hands. None if another has taken it."""
        self._crew.gather(self._settings.start_timeout)
        move, began, pause = Move.RESTART, self._allocation.began, 0.0
        while move is Move.RESTART:
            membership = self._membership()
            attempt = self._claim(began, membership)
            if attempt is None:
                outcome = self._history.outcome
                move = outcome.move if outcome and outcome.move else Move.STOP
                break
            ending = self._carry_out(attempt, membership, pause)
            attempt.seen = time.time()
            attempt = concluded(self._history, attempt, ending, self._settings, self._allocation.can_requeue)
            if not self._record(attempt):
                return None
            assert attempt.move
            move, began, pause = attempt.move, attempt.seen, policy.pause_before_restart(self._history.recent)
        self._allocation.leave(move)
        return move

    def _membership(self) -> Membership:
        ranks_each = self._settings.world_size // self._crew.count
        return Membership([ranks_each] * self._crew.count, self._settings.num_machines)

    def _claim(self, began: float, membership: Membership) -> Attempt | None:
        """Puts a new attempt on record, unless the run is over or is another's."""
        history, allocation = self._history, self._allocation
        while True:
            history.refresh()
            overtaken = self._latest is not None and len(history.attempts) > self._latest
            if overtaken or history.outcome or history.cancelled or not allocation.is_ours():
                return None
            looked_at = history.count
            if allocation.is_held_by_another():
                return None
            if history.count != looked_at:  # finding that out may have taken a while
                continue
            if abandoned := history.open_attempt:
                ending = judge_abandoned(abandoned, JobRecord(down_node=allocation.down_node(abandoned.nodes)))
                put_on_record(history, concluded(history, abandoned, ending, self._settings, allocation.can_requeue))
                continue
            attempt = Attempt(
                number=len(history.attempts) + 1,
                job_id=allocation.job_id,
                nodes=self._crew.node_names,
                ranks=membership.world_size,
                began=began,
                seen=time.time(),
            )
            attempt.uses_run = any(earlier.uses_run for earlier in history.alike_before(attempt))
            if history.claim("started", attempt=attempt.to_json()):
                self._latest = attempt.number
                return attempt

    def _carry_out(self, attempt: Attempt, membership: Membership, pause: float) -> Ending:
        """However this is left, nothing of the attempt runs on."""
        lease, allocation = Lease(self._run, attempt.number), self._allocation
        watch = Watch(attempt, membership, lease, self._settings, allocation, self._crew, self._local_step)
        evidence = watch.evidence
        try:
            allocation.take_charge_of(attempt)
            lease.take(self._history)
            if watch.may_start_after(pause):
                self._crew.order(self._order_to_start(attempt, membership))
                watch.follow()
        except (OSError, Superseded) as error:
            watch.blame_supervisor(error)
        finally:
            watch.tear_down()
            with contextlib.suppress(OSError):  # the next attempt revokes it too
                revoke(self._run, attempt.number)
        went_wrong = any(fault.ending.cause is Cause.SUPERVISOR_ERROR for fault in evidence.faults)
        attempt.cleared = not (went_wrong or evidence.losses)

        patience = min(_PATIENCE_AFTER_A_LOSS if evidence.losses else _PATIENCE, max(watch.seconds_left, 1))
        record = JobRecord() if evidence.speaks_for_itself else allocation.job_record(patience)
        return judge(evidence, record, self._history.alike_before(attempt))

    def _record(self, attempt: Attempt) -> bool:
        """False if the attempt was given up for lost meanwhile, so that the next move is not ours to make."""
        try:
            return put_on_record(self._history, attempt)
        except OSError as error:
            print(f"cannot record the ending ({attempt.ending}): {error}", flush=True)
            if attempt.move is Move.RESTART:
                raise
            return True  # a full disk must not stand between a job and its requeue

    def _order_to_start(self, attempt: Attempt, membership: Membership) -> Start:
        """With a fresh rendezvous, so that nothing stale can be joined."""
        profile, host, url = self._settings.profile, self._member.host, "env://"
        if profile and profile.file_rendezvous:
            folder = Path(self._run.record.cwd, Path(profile.share_root or self._run.rendezvous).expanduser())
            folder.mkdir(parents=True, exist_ok=True)
            url = f"file://{folder / uuid.uuid4().hex}"
        listener = listen(host, (profile and profile.master_port) or 0)
        rendezvous = Rendezvous(host, listener.getsockname()[1], url)
        return Start(str(self._run.path), attempt.number, attempt.job_id, membership, rendezvous, listener.detach())
