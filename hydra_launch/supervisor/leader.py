"""The supervisor of rank 0 leads: it starts each attempt, records its ending, and makes the next move."""

import contextlib
import dataclasses
import queue
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from hydra_launch.config.settings import Settings
from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.files import write_json
from hydra_launch.supervisor import policy
from hydra_launch.supervisor.allocation import Allocation
from hydra_launch.supervisor.connections import Member, listen
from hydra_launch.supervisor.crew import Crew
from hydra_launch.supervisor.watch import Watch
from hydra_launch.training.supervisor_channel import Message

_MOVES = {
    Move.FINISH: "Done.",
    Move.STOP: "Stopped.",
    Move.RESTART: "Restarting in place.",
    Move.REQUEUE: "Requeueing.",
    Move.FAIL: "Giving up: {reason}.",
}


class Leader:
    def __init__(
        self,
        settings: Settings,
        place: Member,
        site: Allocation,
        reports: "queue.SimpleQueue[Message]",
        order: Callable[[Message], None],
        local_step: Callable[[], int | None],
    ) -> None:
        self._settings, self._place, self._site, self._local_step = settings, place, site, local_step
        self._history, self._run = site.history, site.history.run
        self._crew = Crew(place.count, len(place.ranks), reports, order)

    def lead(self) -> Move:
        """Runs attempts until a move takes the run out of these supervisors' hands."""
        self._crew.gather(self._settings.start_timeout)
        began, pause = self._site.began, 0.0
        while attempt := self._begin(began):
            watch = Watch(attempt, self._settings, self._site, self._crew, self._local_step, self._publish)
            try:
                ending = watch.run(self._rendezvous, pause)
            except OSError as error:
                ending = Ending(Cause.EXCEPTION, f"the supervisor met {error}", node=self._place.node)
            move = self._end(attempt, self._site.on_ending(ending))
            if move is not Move.RESTART:
                break
            began, pause = attempt.seen, policy.pause_before_restart(self._history.recent)
        else:
            outcome = self._history.outcome
            move = (outcome and outcome.move) or Move.STOP
        self._site.leave(move)
        return move

    def _begin(self, began: float) -> Attempt | None:
        history = self._history
        while True:
            history.refresh()
            if history.outcome or not self._site.admits():
                return None
            if history.attempts and (last := history.attempts[-1]).move is None:
                self._end(last, last.ending or self._site.lost_ending(last), ours=False)
                continue
            nodes = list(dict.fromkeys(self._crew.nodes[index] for index in sorted(self._crew.nodes)))
            attempt = Attempt(
                len(history.attempts) + 1, self._site.job_id, nodes, self._settings.world_size, began, time.time()
            )
            if history.claim("started", attempt=attempt.to_json()):
                self._site.on_start()
                return attempt

    def _rendezvous(self, attempt: Attempt) -> Message:
        """A fresh one for each attempt, so that nothing stale can be joined."""
        profile, host = self._settings.profile, self._place.host
        listener = listen(host, (profile and profile.master_port) or 0)
        port = listener.getsockname()[1]
        url = "env://"
        if profile and profile.file_rendezvous:
            folder = Path(self._run.record.cwd, Path(profile.share_root or self._run.rendezvous).expanduser())
            folder.mkdir(parents=True, exist_ok=True)
            url = f"file://{folder / uuid.uuid4().hex}"
        meeting = {"host": host, "port": port, "listener": listener.detach(), "dist_url": url}
        return meeting | {
            "kind": "start",
            "run": str(self._run.path),
            "attempt": attempt.number,
            "job_id": attempt.job_id,
        }

    def _end(self, attempt: Attempt, ending: Ending, ours: bool = True) -> Move:
        attempt.ending = ending
        if ours:
            attempt.seen = time.time()
        if attempt.number <= self._history.earlier:  # the user has launched the run again since
            attempt.move = Move.STOP
        else:
            attempts = [*self._history.recent[:-1], attempt]
            attempt.move, attempt.reason = policy.next_move(attempts, self._settings, self._site.can_requeue)
        at = "" if attempt.step is None else f" at step {attempt.step}"
        next_up = _MOVES[attempt.move].format(reason=attempt.reason) if ours or attempt.reason else ""
        # A full disk must not stand between a job and its requeue.
        try:
            self._say(f"Attempt {attempt.number} ended{at}: {ending}. {next_up}")
            self._history.record("ended", attempt=attempt.to_json())
        except OSError as error:
            print(f"cannot record the ending ({ending}): {error}", flush=True)
            if attempt.move is Move.RESTART or not ours:
                raise
        return attempt.move

    def _publish(self, attempt: Attempt) -> None:
        with contextlib.suppress(OSError):
            write_json(self._run.progress, dataclasses.replace(attempt, result=None).to_json())

    def _say(self, text: str) -> None:
        self._run.launcher_log.parent.mkdir(exist_ok=True)
        with self._run.launcher_log.open("a", encoding="utf-8") as log:
            log.write(f"[{time.strftime('%F %T')}] {text.strip()}\n")
