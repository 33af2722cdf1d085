"""Keeps a run's tracked state: restores it from the newest whole checkpoint, and saves it into new ones."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hydra_launch.checkpoint import tracked
from hydra_launch.checkpoint.reader import newest_whole
from hydra_launch.checkpoint.weights import InitialWeights
from hydra_launch.checkpoint.writer import PendingSave, Writer
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import ddp, rng
from hydra_launch.pytorch.peers import Peers
from hydra_launch.runs import checkpoints
from hydra_launch.runs.attempt import Move
from hydra_launch.runs.files import read_json
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History
from hydra_launch.training.accumulation import Accumulation
from hydra_launch.training.revision import Revision

CURSOR = "@loop"  # no keyword argument of `track` can have this name


class TrackedState:
    def __init__(
        self, run: RunFolder, rank: int, world_size: int, device: torch.device, init_from: Path | None, eval_only: bool
    ) -> None:
        self._run = run
        self.peers = Peers(rank, world_size)
        self.writer = Writer(Peers(rank, world_size))
        self.accumulation = Accumulation()
        self.state: dict[str, Any] = {}
        self._replicated: set[int] = set()
        self.resumed = newest_whole(checkpoints.saved(run.checkpoints), self.peers, device, self._may_resume_from)
        self._unrestored = set(self.resumed.trees) - {CURSOR} if self.resumed else set()
        self._arrived = self.resumed is None
        self.cursor = tracked.Restorer(self.resumed.read).value(self.resumed.trees[CURSOR]) if self.resumed else None
        self._best: float = self.cursor["best"] if self.cursor else math.nan
        self._revision = Revision(run)
        self._groups: dict[Optimizer, int] = {}
        self.seed = InitialWeights(init_from, self.peers, device, eval_only) if init_from and not self.resumed else None

    def _may_resume_from(self, manifest: dict[str, Any]) -> bool:
        """The state after the loop serves only to extend a finished run. Code that follows the loop may count on
        the loop having run."""
        if not manifest["final"]:
            return True
        if not self._run.exists():  # no supervisor saw whether it was `sys.exit` that left the loop, in mid-step
            return bool(manifest["ran_out"])
        return any(a.move is Move.FINISH and a.saved_step == manifest["step"] for a in History.of(self._run).attempts)

    def track(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            tracked.check(name, value)
            if self.resumed and not self._arrived and name not in self.resumed.trees:
                raise UsageError(f"'{name}' is tracked, but {self.resumed.path} was saved without it.")
            for index, part in enumerate(tracked.stateful_parts(value)):
                self._revision.note(f"{name}/{index}", part)
                if isinstance(part, nn.Module):
                    ddp.settle_buckets(part)
                    self._replicated |= ddp.replicated_parameters(part)
                elif isinstance(part, Optimizer):
                    self.accumulation.watch(part)
                    self._groups[part] = len(part.param_groups)
        self.state |= state
        if self.seed:
            self.seed.fill(state)
        # Until the run has arrived, what its code draws must be what it drew the first time.
        early = [] if self._arrived else [(found, rng.state_of(found)) for found in self.generators]
        self._restore([name for name in state if name in self._unrestored or not self._arrived])
        for generator, before in early:
            rng.restore(generator, before)

    @property
    def generators(self) -> list[Any]:
        parts = (part for value in self.state.values() for part in tracked.stateful_parts(value))
        return [part for part in parts if isinstance(part, rng.GENERATORS)]

    def arrive(self) -> None:
        """Called where the checkpoint was taken. Restoring once more undoes what the code on the way here changed."""
        self._arrived = True
        self._restore(list(self.state))
        if self.cursor:
            self._revision.apply(self.cursor["revision"])

    def check_seed(self) -> None:
        if self.seed and not self.seed.used:
            raise UsageError(
                f"nothing took the weights of {self.seed.source}. Give run.track the model before the loop."
            )
        self.seed = None

    def _restore(self, names: list[str]) -> None:
        if self.resumed and names:
            restorer = tracked.Restorer(self.resumed.read)
            for name in sorted(names, key=lambda name: not isinstance(self.state[name], nn.Module)):
                try:
                    restorer.restore(name, self.state[name], self.resumed.trees[name])
                except UsageError:
                    # On the way to the checkpoint, the code may yet give an optimizer more groups, or replace it.
                    if self._arrived or not isinstance(self.state[name], Optimizer):
                        raise
            self._unrestored -= set(names)

    def take(self, cursor: dict[str, Any], copy: bool, final: bool = False) -> PendingSave:
        if self._unrestored:
            raise UsageError(
                f"the checkpoint holds {', '.join(sorted(self._unrestored))}, which this attempt has not tracked.\n"
                "Call run.track on every attempt, before the loop."
            )
        self.resumed = None  # lets go of its files, which retention will delete
        self._check_groups()
        # After the loop, one rank alone may have loaded other weights.
        replicated = set() if final else self._replicated
        cursor = cursor | {"best": self._best, "revision": self._revision.record}
        return self.writer.take(self.state | {CURSOR: cursor}, replicated, copy)

    def _check_groups(self) -> None:
        for optimizer, count in self._groups.items():
            self._groups[optimizer] = len(optimizer.param_groups)
            if count != self._groups[optimizer] and self.peers.rank == 0:
                print(
                    "warning: a tracked optimizer has gained parameter groups. A resume fails unless the code adds"
                    " them in every later epoch that lacks them. `hydra-launch drill` checks that.",
                    file=sys.stderr,
                )

    def write(
        self, pending: PendingSave, step: int, facts: Callable[[], dict[str, Any]], keep: int, urgent: bool
    ) -> None:
        self.writer.write(pending, self._run.checkpoints / f"step-{step}", facts, keep, urgent)

    def keep_best(self, step: int, score: float, sign: int) -> bool:
        """The answer is the undisturbed run's, although an attempt that crashed may have saved a better one."""
        if not self._arrived:  # this call was made before the checkpoint
            return False
        self.writer.wait()
        earlier = checkpoints.saved(self._run.checkpoints, "best") if self.peers.rank == 0 else []
        manifests = filter(None, (read_json(path / checkpoints.MANIFEST) for path in earlier))
        score, unbeaten = self.peers.gather([score, all(sign * score > sign * best["score"] for best in manifests)])[0]
        if math.isnan(score) or sign * score <= sign * self._best:
            return False
        self._best = score
        if unbeaten:
            pending = self.writer.take(self.state, set(), copy=True)  # one rank may hold an average of the weights
            self.writer.write(pending, self._run.checkpoints / f"best-{step}", lambda: {"score": score}, 1, False)
        return True
