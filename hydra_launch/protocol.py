"""Everything that one process says to another.

The leader's orders go down to all supervisors, and their reports come up. Each supervisor has a forkserver, and hears
each of its ranks through a pipe. On the wire a message is one line of JSON.
"""

import bisect
import itertools
import json
import mmap
import signal
from dataclasses import dataclass
from typing import Any, get_args

from hydra_launch.runs.attempt import Cause, Move

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT)
DUMP_SIGNAL = signal.SIGQUIT  # a rank answers with its stacks
LOOPBACK = "127.0.0.1"

# Variables in a rank's environment.
RUN_DIR_VARIABLE = "HYDRA_LAUNCH_RUN_DIR"
ATTEMPT_VARIABLE = "HYDRA_LAUNCH_ATTEMPT"
CHANNEL_VARIABLE = "HYDRA_LAUNCH_CHANNEL"  # its pipe and its page, as descriptors
DRILL_VARIABLE = "HYDRA_LAUNCH_DRILL"


# From a rank to the leader


@dataclass(frozen=True)
class Alive:
    """The rank does not hang."""


@dataclass(frozen=True)
class Arrived:
    """Its imports are done, and the user's function is about to be called."""


@dataclass(frozen=True)
class Connected:
    """It has exchanged data with the other ranks."""


@dataclass(frozen=True)
class UsesRun:
    """The code uses `Run` or a callback, so it can resume."""


@dataclass(frozen=True)
class TrainingBegan:
    step: int
    at: float


@dataclass(frozen=True)
class Progress:
    metrics: dict[str, Any]
    total_steps: int | None
    save_seconds: float  # for which training has stood still
    stop_seconds: float  # that a stop would need


@dataclass(frozen=True)
class Saved:
    name: str
    step: int
    taken_at: float
    stall: float
    write: float


@dataclass(frozen=True)
class SaveFailed:
    name: str
    error: str


@dataclass(frozen=True)
class NotExact:
    """The resume has not brought back all that the undisturbed run would have had."""

    reason: str


@dataclass(frozen=True)
class LoopsEnded:
    """The training is through, and no notice to stop had a part in that."""


@dataclass(frozen=True)
class Returned:
    """The entry has returned, or has exited with status 0."""

    result: Any


@dataclass(frozen=True)
class Stopped:
    """The rank has saved, and is on its way out."""


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    traceback: str = ""
    is_victim: bool = False  # of another rank's failure

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", Cause(self.cause))  # it is text on the wire


@dataclass(frozen=True)
class Signalled:
    """A rank or a supervisor has received one of the stop signals."""

    number: int
    code_may_act: bool = False  # whether the user's code may have a handler for it


RankReport = (
    Alive
    | Arrived
    | Connected
    | UsesRun
    | TrainingBegan
    | Progress
    | Saved
    | SaveFailed
    | NotExact
    | LoopsEnded
    | Returned
    | Stopped
    | Failure
    | Signalled
)


# From a supervisor to the leader


@dataclass(frozen=True)
class FromRank:
    rank: int
    attempt: int
    report: RankReport


@dataclass(frozen=True)
class Hello:
    supervisor: int
    node: str


@dataclass(frozen=True)
class Lost:
    """Sent for a supervisor by the one above it."""

    supervisor: int


@dataclass(frozen=True)
class Exited:
    rank: int
    code: int
    failure: Failure  # how it looks, should the rank not have been done


@dataclass(frozen=True)
class Stuck:
    rank: int
    failure: Failure


@dataclass(frozen=True)
class StacksDumped:
    supervisor: int
    ranks: list[Stuck]


@dataclass(frozen=True)
class Cleared:
    """All its ranks are gone, with whatever they started."""

    supervisor: int
    step: int | None  # the furthest that one of them had come


Report = FromRank | Hello | Lost | Signalled | Exited | StacksDumped | Cleared


# From the leader to all supervisors


@dataclass(frozen=True)
class Membership:
    """Who has which ranks in one attempt."""

    rank_counts: list[int]  # by supervisor
    machines: int

    @property
    def world_size(self) -> int:
        return sum(self.rank_counts)

    def ranks_of(self, supervisor: int) -> range:
        first = sum(self.rank_counts[:supervisor])
        return range(first, first + self.rank_counts[supervisor])

    def supervisor_of(self, rank: int) -> int:
        return bisect.bisect_right(list(itertools.accumulate(self.rank_counts)), rank)


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    url: str


@dataclass(frozen=True)
class Start:
    run: str
    attempt: int
    job_id: str | None
    membership: Membership
    rendezvous: Rendezvous
    store_socket: int  # a descriptor in the leader's own process, bound to the port


@dataclass(frozen=True)
class Stop:
    """Have the ranks save and stop."""


@dataclass(frozen=True)
class DumpStacks:
    """Answered by `StacksDumped`."""


@dataclass(frozen=True)
class Kill:
    """Answered by `Cleared`. A supervisor passes it on to its forkserver, which answers `AllKilled`."""


@dataclass(frozen=True)
class Exit:
    move: Move | None  # None if the leader could make none

    def __post_init__(self) -> None:
        object.__setattr__(self, "move", self.move and Move(self.move))


@dataclass(frozen=True)
class Orphaned:
    """No more orders will come, because a supervisor above this one is lost."""

    lost: int
    fell_silent: bool  # as when its node froze. A process that is killed closes its connections.


Order = Start | Stop | DumpStacks | Kill | Exit | Orphaned


@dataclass(frozen=True)
class Beat:
    """Goes both ways between neighbouring supervisors, and no further."""


# Between a supervisor and its forkserver

FRAME = 4096  # bytes to which each request is padded, so that its descriptors arrive with it


@dataclass(frozen=True)
class ForkRank:
    """Comes with three descriptors: the rank's pipe, its page and its log."""

    run: str
    attempt: int
    job_id: str | None
    rendezvous: Rendezvous
    rank: int
    local_rank: int
    world_size: int
    machine: int
    machines: int
    gpus: list[str] | None
    launcher_path: str  # a folder from which this very package is imported, and nothing else


@dataclass(frozen=True)
class ForkStore:
    """Comes with the store's socket."""

    port: int
    lazy: bool


@dataclass(frozen=True)
class ForkRunHeartbeat:
    run: str
    attempt: int


@dataclass(frozen=True)
class Forked:
    rank: int
    pid: int


@dataclass(frozen=True)
class Reaped:
    pid: int
    code: int


@dataclass(frozen=True)
class AllKilled:
    """Nothing is left below the forkserver."""


@dataclass(frozen=True)
class ServerGone:
    """The forkserver itself has died."""


Fork = ForkRank | ForkStore | ForkRunHeartbeat
ServerNews = Forked | Reaped | AllKilled | ServerGone


# From `hydra-launch drill` to the ranks


@dataclass(frozen=True)
class DrillCues:
    """When to end, and the steps after which to stop, to save and to be killed."""

    steps: int
    seconds: float | None = None
    stop: int | None = None
    save: int | None = None
    kill: int | None = None


Message = RankReport | Report | Order | Beat | Fork | ServerNews | DrillCues

_TAG = "hydra_launch.message"
_TYPES = {kind.__name__: kind for kind in (*get_args(Message), Membership, Rendezvous, Stuck)}


def encode(message: Message) -> bytes:
    return json.dumps(message, default=_as_json).encode() + b"\n"


def decode(line: bytes | str) -> Any:
    """Raises ValueError for a line that was cut short."""
    return json.loads(line, object_hook=_from_json)


def _as_json(value: Any) -> Any:
    if _TYPES.get(type(value).__name__) is type(value):
        return {_TAG: type(value).__name__, **vars(value)}
    # A user's result may hold anything.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _from_json(fields: dict[str, Any]) -> Any:
    return _TYPES[fields.pop(_TAG)](**fields) if _TAG in fields else fields


class Page:
    """Memory shared by a rank and its supervisor. It costs a step nothing, and outlives a rank that is killed."""

    _IS_TRAINING, _STEP, _MUST_STOP = range(3)
    SIZE = 3 * 8

    def __init__(self, descriptor: int = -1) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("q")

    @property
    def step(self) -> int | None:
        """The steps completed, or None while the rank has not begun to train."""
        return self._cells[self._STEP] if self._cells[self._IS_TRAINING] else None

    @step.setter
    def step(self, step: int) -> None:
        self._cells[self._STEP] = step
        self._cells[self._IS_TRAINING] = 1

    @property
    def must_stop(self) -> bool:
        return bool(self._cells[self._MUST_STOP])

    def ask_to_stop(self) -> None:
        self._cells[self._MUST_STOP] = 1
