"""Why an attempt ended. Nothing else decides that, and `policy` then says what follows."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hydra_launch.runs.attempt import INTERRUPTIONS, Attempt, Cause, Ending

# Slurm signals a rank and its supervisor together, and the rank's answer may reach the leader first.
_SIGNAL_LAG = 1.0  # seconds
# Not an assertion or an illegal access, which a bug would bring on any node.
_GPU_ERROR = re.compile(
    r"CUDA (driver )?error: (unspecified launch failure|unknown error|uncorrectable|.*(ECC|NVLink|busy or unavailable))"
    r"|NCCL.*(unhandled (system|cuda) error|ncclSystemError|ncclUnhandledCudaError)"
)


@dataclass(frozen=True)
class Fault:
    ending: Ending
    is_victim: bool = False  # of another rank's fault


@dataclass
class Evidence:
    """What the leader heard during an attempt. Times are on its own clock."""

    world_size: int
    nodes: Sequence[str] = ()  # the leader's first
    returned_at: dict[int, float] = field(default_factory=dict)  # by rank; a script returns by exiting with 0
    loops_ended: set[int] = field(default_factory=set)  # the ranks that know their training to be through
    faults: list[Fault] = field(default_factory=list)  # in the order in which they came
    losses: list[Ending] = field(default_factory=list)  # of supervisors, likewise
    notice: Ending | None = None  # why the ranks were asked to stop
    warned: bool = False  # Slurm's warning came before any notice was due, and the code may have acted on it
    told_at: float | None = None  # when the code may first have learnt that it should stop
    ended_at: float = 0.0

    @property
    def speaks_for_itself(self) -> bool:
        """Whether the attempt has completed, whatever became of the job."""
        return len(self.returned_at) == len(self.loops_ended) == self.world_size


@dataclass(frozen=True)
class JobRecord:
    """What Slurm says. On a plain machine that is nothing."""

    ending: Ending | None = None  # why it is ending the job
    down_node: str | None = None
    unreachable: bool = False  # the controller did not answer


def judge(evidence: Evidence, record: JobRecord, earlier: Sequence[Attempt]) -> Ending:
    """`earlier` holds the attempts before this one that ran the same code and config."""
    if _has_completed(evidence, record):
        return Ending(Cause.COMPLETED)
    seen = evidence.notice or _lost_node(evidence, record) or _first_fault(evidence, earlier)
    if record.ending and not _is_more_telling(seen, record.ending):
        return record.ending  # ranks may die of Slurm's signal before it reaches the leader
    if evidence.warned and not (evidence.notice or evidence.losses):
        return Ending(Cause.TIME_LIMIT)
    return seen or Ending(Cause.SIGNALLED)


def judge_abandoned(attempt: Attempt, record: JobRecord) -> Ending:
    """For an attempt whose leader recorded no ending. A notice that it had published still holds."""
    if attempt.ending:
        return attempt.ending
    if record.down_node:
        return Ending(Cause.NODE_LOST, "Slurm has marked it down", node=record.down_node)
    return Ending(Cause.VANISHED, "its supervisor was killed")


def _has_completed(evidence: Evidence, record: JobRecord) -> bool:
    """Code that returns after it was told to stop may have returned for that reason, unless it knows better."""
    if len(evidence.returned_at) < evidence.world_size:
        return False
    if evidence.told_at is None and record.ending is None:
        return True
    told_at = evidence.ended_at if evidence.told_at is None else evidence.told_at
    return all(rank in evidence.loops_ended or at < told_at - _SIGNAL_LAG for rank, at in evidence.returned_at.items())


def _is_more_telling(seen: Ending | None, slurms: Ending) -> bool:
    """A cancellation beats everything. Otherwise Slurm may only be carrying out what the leader saw first."""
    if seen is None or slurms.cause is Cause.CANCELLED:
        return False
    return seen.cause in (Cause.CANCELLED, Cause.NODE_LOST, Cause.BAD_GPU, Cause.TIME_LIMIT)


def _lost_node(evidence: Evidence, record: JobRecord) -> Ending | None:
    if not evidence.losses:
        return None
    # To a leader that is cut off, it is all the others who have gone.
    others = set(evidence.nodes[1:])
    all_gone = bool(others) and others <= {loss.node for loss in evidence.losses}
    if all_gone and (record.unreachable or len(others) > 1):
        return Ending(Cause.NODE_LOST, "it was cut off from the other nodes", 0, evidence.nodes[0])
    return evidence.losses[0]


def _first_fault(evidence: Evidence, earlier: Sequence[Attempt]) -> Ending | None:
    if not evidence.faults:
        return None
    culprits = [fault for fault in evidence.faults if not fault.is_victim]
    ending = (culprits or evidence.faults)[0].ending
    if ending.cause is Cause.MISTAKE and any(map(ran_well, earlier)):
        return dataclasses.replace(ending, cause=Cause.EXCEPTION)  # say, an ImportError from a file server
    if _is_gpu_error(ending) and any(a.job_id and _is_gpu_error(a.ending, on=ending.node) for a in earlier):
        return dataclasses.replace(ending, cause=Cause.BAD_GPU)
    return ending


def _is_gpu_error(ending: Ending | None, on: str | None = None) -> bool:
    return ending is not None and on in (None, ending.node) and bool(_GPU_ERROR.search(ending.message))


def ran_well(attempt: Attempt) -> bool:
    """Whether it shows that the imports and the config are sound."""
    cause = attempt.ending.cause if attempt.ending else None
    if cause is Cause.MISTAKE:
        return False
    cut_short = cause in (*INTERRUPTIONS, Cause.CANCELLED, Cause.NODE_LOST, Cause.VANISHED)
    return attempt.training_at is not None or (attempt.arrived and cut_short)
