"""What the leader needs from wherever it runs. This class is a plain machine; a Slurm job refines it."""

import math
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.history import History, Launch
from hydra_launch.supervisor.judge import JobRecord


@dataclass(frozen=True)
class Notice:
    """The attempt must stop: why, and by when its ranks must be gone."""

    ending: Ending
    deadline: float = math.inf


class Allocation:
    """Only the last three methods change anything outside this process."""

    job_id: str | None = None
    can_requeue = False
    publish_every = 1.0  # seconds between writes of progress.json

    def __init__(self, history: History) -> None:
        self.history = history
        self.began = time.time()

    def is_ours(self) -> bool:
        """Whether the run's latest launch is the one that made this allocation."""
        return self.history.launch == Launch.by_this_process()

    def is_held_by_another(self) -> bool:
        """Whether a twin of this allocation is running the run."""
        return False

    def node_of(self, supervisor: int) -> str | None:
        """Where a supervisor that never said hello was meant to run."""
        return None

    def notice_for_signal(self, number: int) -> Notice | None:
        """None for a warning that is not yet to be obeyed."""
        cause = Cause.CANCELLED if number == signal.SIGINT else Cause.SIGNALLED
        return Notice(Ending(cause, signal.Signals(number).name))

    def notice_by_the_clock(self, attempt: Attempt) -> Notice | None:
        return None

    def job_record(self, patience: float) -> JobRecord:
        """Waits that many seconds for Slurm at most."""
        return JobRecord()

    def down_node(self, nodes: Sequence[str]) -> str | None:
        return None

    def take_charge_of(self, attempt: Attempt) -> None:
        """Called once an attempt is on record."""

    def secure_return(self) -> None:
        """Called once the ranks have been asked to stop, since the allocation may end before they have."""

    def leave(self, move: Move) -> None:
        """Called once the ranks are gone for good, unless the run has passed to another."""
