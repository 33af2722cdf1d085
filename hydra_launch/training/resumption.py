"""The way from a checkpoint back into training, which the loop and the tracked state go together."""

import sys
from collections.abc import Iterable
from enum import Enum, auto

import torch

from hydra_launch.checkpoint.manifest import Manifest, ResumePoint
from hydra_launch.checkpoint.reader import newest_whole
from hydra_launch.checkpoint.tracked import Restorer
from hydra_launch.errors import UsageError
from hydra_launch.protocol import NotExact
from hydra_launch.pytorch.peers import Peers
from hydra_launch.runs import checkpoints
from hydra_launch.runs.attempt import Move
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History
from hydra_launch.training import cursor
from hydra_launch.training.cursor import Cursor, Position
from hydra_launch.training.supervisor_channel import channel


class Stage(Enum):
    CATCHING_UP = auto()  # the user's code runs again, up to the place where the checkpoint was taken
    ARRIVED = auto()  # it trains, and the checkpoint is still open for what it tracks late
    ON_ITS_OWN = auto()  # from the first save on, or from the start if there was no checkpoint


class Resumption:
    def __init__(self, run: RunFolder, peers: Peers, device: torch.device) -> None:
        found = newest_whole(checkpoints.saved(run.checkpoints), peers, device, lambda m: _may_resume_from(m, run))
        self.checkpoint = found
        self.stage = Stage.CATCHING_UP if found else Stage.ON_ITS_OWN
        self.cursor = Cursor.from_state(Restorer(found.read).value(found.trees[cursor.NAME])) if found else None
        self.next_batch: str | None = found.trees.get(cursor.NEXT_BATCH) if found else None
        self.unrestored = _users_names(found.trees) if found else set()  # names that have yet to be tracked
        self._doubts: set[str] = set()
        if found and found.resharded and (apart := _users_names(found.manifest.apart)):
            raise UsageError(
                f"each of the {found.manifest.world_size} ranks that saved {found.path.name} held another part of"
                f" {', '.join(sorted(apart))}.\nResume with as many GPUs as before."
            )

    @property
    def is_catching_up(self) -> bool:
        return self.stage is Stage.CATCHING_UP

    @property
    def target(self) -> Position | None:
        """Where the checkpoint was taken, until the code is there."""
        return self.cursor.position if self.cursor and self.is_catching_up else None

    def arrive(self) -> None:
        self.stage = Stage.ARRIVED

    def doubt(self, reason: str) -> None:
        """The run goes on, but is no longer known to be exact."""
        if reason not in self._doubts:
            self._doubts.add(reason)
            print(f"warning: the resume is not exact: {reason}.", file=sys.stderr)
            channel().send(NotExact(reason))

    def let_go(self) -> None:
        """Closes the checkpoint's files, which retention will delete."""
        self.stage, self.checkpoint = Stage.ON_ITS_OWN, None


def _users_names(names: Iterable[str]) -> set[str]:
    return {name for name in names if not name.startswith("@")}


def _may_resume_from(manifest: Manifest, run: RunFolder) -> bool:
    """The state after the loops serves only to extend a finished run. Code that follows them may count on them."""
    assert isinstance(manifest.purpose, ResumePoint)
    if not manifest.purpose.final:
        return True
    if not run.exists():  # no supervisor saw whether it was `sys.exit` that left the loop, in mid-step
        return manifest.purpose.ran_out
    finished = [attempt for attempt in History.of(run).attempts if attempt.move is Move.FINISH]
    return any(attempt.saved_step == manifest.step for attempt in finished)
