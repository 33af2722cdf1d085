"""One attempt at a run, and how it ended."""

from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any


class Cause(str, Enum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    # Interruptions: the ranks are asked to save and stop.
    TIME_LIMIT = "time limit"
    PREEMPTED = "preempted"
    REQUEUED = "requeued"
    SIGNALLED = "told to stop"
    # Faults within the allocation.
    MISTAKE = "mistake"  # in the config or the imports, so another try cannot help
    EXCEPTION = "exception"
    KILLED = "signal"
    OUT_OF_MEMORY = "out of memory"
    HANG = "hang"
    SUPERVISOR_ERROR = "supervisor's error"  # such as a file that it could not write
    # Faults of a node.
    BAD_GPU = "bad GPU"
    NODE_LOST = "node lost"
    VANISHED = "vanished"  # the supervisors themselves ended without a word


INTERRUPTIONS = (Cause.TIME_LIMIT, Cause.PREEMPTED, Cause.REQUEUED, Cause.SIGNALLED)
RANK_FAULTS = (Cause.MISTAKE, Cause.EXCEPTION, Cause.KILLED, Cause.OUT_OF_MEMORY, Cause.HANG, Cause.SUPERVISOR_ERROR)
NODE_FAULTS = (Cause.BAD_GPU, Cause.NODE_LOST, Cause.VANISHED)


STARTS_OVER = "The code uses neither Run nor a callback, so it starts over unless it resumes by its own means."


class Move(str, Enum):
    FINISH = "finish"
    STOP = "stop"
    RESTART = "restart"
    REQUEUE = "requeue"
    FAIL = "fail"


@dataclass(frozen=True)
class Ending:
    cause: Cause
    message: str = ""
    rank: int | None = None
    node: str | None = None
    traceback: str = ""

    def __str__(self) -> str:
        where = " on ".join(filter(None, [None if self.rank is None else f"rank {self.rank}", self.node]))
        return ": ".join(filter(None, [where, self.cause.value, self.message]))


@dataclass
class Attempt:
    """Kept up to date by the leading supervisor. Times are seconds since the epoch, steps are completed steps."""

    number: int
    job_id: str | None
    nodes: list[str]
    ranks: int
    began: float
    seen: float  # the last sign of life, and in the end the end
    uses_run: bool = False  # whether its progress can be seen at all
    training_at: float | None = None
    first_step: int | None = None
    step: int | None = None
    total_steps: int | None = None
    saved_step: int | None = None
    saved_at: float | None = None
    save_seconds: float = 0.0  # for which training stood still
    stop_seconds: float = 0.0  # that a stop would need, as measured
    metrics: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    ending: Ending | None = None
    move: Move | None = None
    reason: str = ""  # for giving up
    arrived: bool = False  # whether the user's function or script was reached
    cleared: bool = False  # whether all its processes were seen to be gone
    not_exact: str = ""  # why its resume was not

    @property
    def ran_blind(self) -> bool:
        """Whether the user's code ran, with neither `Run` nor a callback to show its progress or to resume it."""
        return self.arrived and not self.uses_run

    @property
    def unsaved_stop(self) -> str:
        """Says so, if it was asked to stop and did not save its last steps."""
        was_asked = self.move and self.ending and self.ending.cause in (*INTERRUPTIONS, Cause.CANCELLED)
        kept = max(self.saved_step or 0, self.first_step or 0)
        if not was_asked or self.step is None or self.step <= kept:
            return ""
        return f"The stop did not save, so the steps after {kept} are lost."

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Attempt":
        # A job keeps the release that submitted it, and may have to read what a later one wrote.
        attempt = Attempt(**{name: value for name, value in fields.items() if name in Attempt.__annotations__})
        attempt.arrived = fields.get("arrived", True)  # which 0.1.0 did not record
        if ending := fields["ending"]:
            attempt.ending = Ending(**ending | {"cause": Cause(ending["cause"])})
        attempt.move = fields["move"] and Move(fields["move"])
        return attempt
