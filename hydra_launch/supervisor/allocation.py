"""What the leader needs from wherever it runs. This class is a plain machine; a Slurm job refines it."""

import signal
import time
from dataclasses import dataclass

from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.history import History, Launch


@dataclass(frozen=True)
class Notice:
    """The attempt must stop: why, and by when its ranks must be gone."""

    ending: Ending
    deadline: float = float("inf")


class Allocation:
    job_id: str | None = None
    can_requeue = False
    heartbeat = 1.0  # seconds between writes of progress.json

    def __init__(self, history: History) -> None:
        self.history = history
        self.began = time.time()

    def admits(self) -> bool:
        """Whether the run is still ours to continue."""
        return not self.history.cancelled and self.history.launch == Launch.by_this_process()

    def on_start(self) -> None:
        """Called once an attempt is on record."""

    def lost_ending(self, attempt: Attempt) -> Ending:
        """What became of an earlier attempt that recorded no ending."""
        return Ending(Cause.VANISHED, "its supervisor was killed")

    def on_signal(self, number: int) -> Notice | None:
        cause = Cause.CANCELLED if number == signal.SIGINT else Cause.SIGNALLED
        return Notice(Ending(cause, signal.Signals(number).name))

    def on_tick(self, attempt: Attempt) -> Notice | None:
        self.history.refresh()
        return Notice(Ending(Cause.CANCELLED)) if self.history.cancelled else None

    def on_ending(self, ending: Ending) -> Ending:
        """The last word on why an attempt ended, before the move is chosen."""
        return ending

    def leave(self, move: Move) -> None:
        """Called once the ranks are gone for good."""
