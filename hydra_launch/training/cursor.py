"""Where in the user's loops a checkpoint was taken. This is a permanent format: see docs/checkpoints.md."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

NAME = "@loop"  # in a checkpoint. No keyword argument of `track` can have such a name.
NEXT_BATCH = "@next"  # the fingerprint of the batch that followed
GRADIENTS = "@gradients"  # those that no optimizer had used yet

RandomState = dict[str, Any]


class LoopId(NamedTuple):
    """Which `run.steps` loop. Loops are passed in order, so a resume skips those before its own."""

    phase: int = 0  # rises at the start and the end of each `run.epochs`
    epoch: int = 0
    loop: int = 0  # how many have begun in this epoch


@dataclass(frozen=True)
class Position:
    place: LoopId = field(default_factory=LoopId)
    offset: int = 0  # steps taken in that loop
    data: dict[str, Any] | None = None  # what its `DataPosition` needs to get there again
    rng: RandomState = field(default_factory=dict)
    draws: dict[tuple[int, ...], RandomState] = field(default_factory=dict)  # what the code between loops began with
    beside: list[dict[str, Any]] = field(default_factory=list)  # the passes that were open outside `run.steps`
    doubts: list[str] = field(default_factory=list)  # why a resume from here would not be exact
    wandb: dict[str, int] = field(default_factory=dict)  # the next step of each W&B run


@dataclass(frozen=True)
class Cursor:
    position: Position
    best: float  # the best score so far, or NaN
    revision: dict[str, Any]  # how the optimizers and schedulers were built
    bucket_orders: dict[str, list[int]] | None  # what each DDP had learnt; None in format 1

    def to_state(self) -> dict[str, Any]:
        return {
            "place": list(self.position.place),
            "offset": self.position.offset,
            "feed": self.position.data,
            "rng": self.position.rng,
            "draws": self.position.draws,
            "beside": self.position.beside,
            "doubts": self.position.doubts,
            "wandb": self.position.wandb,
            "buckets": self.bucket_orders,
            "best": self.best,
            "revision": self.revision,
        }

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Cursor":
        later = {key: state[key] for key in ("beside", "doubts", "wandb") if key in state}  # than format 1
        position = Position(
            LoopId(*state["place"]), state["offset"], state["feed"], state["rng"], state["draws"], **later
        )
        return Cursor(position, state["best"], state["revision"], state.get("buckets"))
