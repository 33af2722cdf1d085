"""Keeps a run's tracked state: restores it from the newest whole checkpoint, and saves it into new ones."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hydra_launch.checkpoint import tracked
from hydra_launch.checkpoint.manifest import BestScore, Manifest, ResumePoint
from hydra_launch.checkpoint.optimizers import parameters_of
from hydra_launch.checkpoint.reader import Checkpoint
from hydra_launch.checkpoint.weights import InitialWeights
from hydra_launch.checkpoint.writer import Destination, PendingSave, Writer
from hydra_launch.errors import UsageError
from hydra_launch.pytorch import ddp, rng
from hydra_launch.pytorch.peers import Peers
from hydra_launch.runs import checkpoints
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.lease import Lease
from hydra_launch.training import cursor
from hydra_launch.training.accumulation import Accumulation, gradients_of, restore_gradients
from hydra_launch.training.cursor import Cursor, Position
from hydra_launch.training.resumption import Resumption
from hydra_launch.training.revision import Revision
from hydra_launch.training.supervisor_channel import channel


class TrackedState:
    def __init__(
        self,
        run: RunFolder,
        lease: Lease | None,
        rank: int,
        world_size: int,
        device: torch.device,
        init_from: Path | None = None,
        eval_only: bool = False,
    ) -> None:
        """Rank 0 alone needs the `lease`."""
        self._run = run
        self.peers = Peers(rank, world_size)
        self.writer = Writer(Peers(rank, world_size), lease, channel().send)
        self.accumulation = Accumulation()
        self.state: dict[str, Any] = {}
        self._wrappers: ddp.Wrappers | None = None
        self.resumption = Resumption(run, self.peers, device)
        self._best = self.resumption.cursor.best if self.resumption.cursor else math.nan
        self._revision = Revision(run)
        self._groups: dict[Optimizer, int] = {}
        self.initial_weights: InitialWeights | None = None
        if init_from and not self.resumption.checkpoint:
            self.initial_weights = InitialWeights(init_from, self.peers, device, eval_only)

    def track(self, state: dict[str, Any]) -> None:
        resumption, checkpoint = self.resumption, self.resumption.checkpoint
        for name, value in state.items():
            tracked.check(name, value)
            if checkpoint and resumption.is_catching_up and name not in checkpoint.trees:
                raise UsageError(f"'{name}' is tracked, but {checkpoint.path} was saved without it.")
            for index, part in enumerate(tracked.stateful_parts(value)):
                self._revision.note(f"{name}/{index}", part)
                if isinstance(part, Optimizer):
                    self.accumulation.watch(part)
                    self._groups[part] = len(part.param_groups)
        self.state |= state
        self._wrappers = None
        if self.initial_weights:
            self.initial_weights.fill(state)
        if not resumption.is_catching_up:
            self._restore([name for name in state if name in resumption.unrestored])
            return
        # On the way to the checkpoint, what the code draws must be what it drew the first time.
        fresh = [(generator, rng.state_of(generator)) for generator in self.generators]
        self._restore(list(state))
        for generator, before in fresh:
            rng.restore(generator, before)

    @property
    def generators(self) -> list[Any]:
        return list(self.parts(rng.GENERATORS).values())

    def parts(self, kind: Any) -> dict[str, Any]:
        """The tracked objects of a kind, each under a name that is the same on every attempt."""
        return {
            f"{name}/{index}": part
            for name, value in self.state.items()
            for index, part in enumerate(tracked.stateful_parts(value))
            if isinstance(part, kind)
        }

    @property
    def _ddps(self) -> ddp.Wrappers:
        self._wrappers = self._wrappers or ddp.Wrappers(self.parts(nn.Module), self.peers.world_size)
        return self._wrappers

    def arrive(self) -> None:
        """Called where the checkpoint was taken. Restoring once more undoes what the code on the way here changed."""
        resumption, checkpoint = self.resumption, self.resumption.checkpoint
        assert resumption.cursor and checkpoint
        resumption.arrive()
        if doubt := self._ddps.teach(resumption.cursor.bucket_orders):
            resumption.doubt(doubt)
        self._restore(list(self.state))
        self._restore_gradients(checkpoint)
        self._revision.apply(resumption.cursor.revision)
        if frozen := checkpoint.frozen_file:
            self.writer.frozen.adopt(frozen)

    def undo_replay(self, data_parts: Sequence[Any]) -> None:
        """Restores what a replay of the data may have changed, except the data's own parts."""
        trained = {name.rpartition("/")[0] for name in self.parts(nn.Module | Optimizer | LRScheduler)}
        self._restore([name for name in self.state if name not in trained], spared=set(map(id, data_parts)))

    def _restore_gradients(self, checkpoint: Checkpoint) -> None:
        optimizers = self.parts(Optimizer)
        if tree := checkpoint.trees.get(cursor.GRADIENTS):
            like = {name: {"unused": dict(enumerate(parameters_of(part)))} for name, part in optimizers.items()}
            saved = tracked.Restorer(checkpoint.read).value(tree, like)
            for name in optimizers.keys() & saved.keys():
                restore_gradients(optimizers[name], saved[name])

    def begin_training(self) -> None:
        self.check_initial_weights()
        if not self.writer.frozen.file:
            encoder = tracked.StateEncoder()
            encoder.encode_each(self.state)
            self.writer.frozen.look_at(encoder.resting())

    def check_initial_weights(self) -> None:
        if self.initial_weights and not self.initial_weights.used:
            source = self.initial_weights.source
            raise UsageError(f"nothing took the weights of {source}. Give run.track the model before the loop.")
        self.initial_weights = None

    def _restore(self, names: list[str], spared: Collection[int] = ()) -> None:
        checkpoint = self.resumption.checkpoint
        if not (checkpoint and names):
            return
        restorer = tracked.Restorer(checkpoint.read, spared)
        for name in sorted(names, key=lambda name: not isinstance(self.state[name], nn.Module)):
            try:
                restorer.restore(name, self.state[name], checkpoint.trees[name])
            except UsageError:
                # On the way to the checkpoint, the code may yet give an optimizer more groups, or replace it.
                if not (self.resumption.is_catching_up and isinstance(self.state[name], Optimizer)):
                    raise
        self.resumption.unrestored -= set(names)

    def take(self, position: Position, copy: bool, final: bool = False) -> PendingSave:
        if missing := self.resumption.unrestored:
            raise UsageError(
                f"the checkpoint holds {', '.join(sorted(missing))}, which this attempt has not tracked.\n"
                "Call run.track on every attempt, before the loop."
            )
        self.resumption.let_go()
        self._check_groups()
        # After the loop, one rank alone may have loaded other weights.
        replicated = set() if final else self._ddps.replicated()
        here = Cursor(position, self._best, self._revision.record, self._ddps.orders())
        gradients = {name: gradients_of(optimizer) for name, optimizer in self.parts(Optimizer).items()}
        return self.writer.take(
            self.state | {cursor.NAME: here.to_state(), cursor.GRADIENTS: gradients}, replicated, copy
        )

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
        self, pending: PendingSave, step: int, purpose: Callable[[], ResumePoint], keep: int, urgent: bool
    ) -> None:
        self.writer.write(pending, Destination(self._run.checkpoints / f"step-{step}", purpose, keep), urgent)

    def keep_best(self, step: int, score: float, sign: int) -> bool:
        """The answer is the undisturbed run's, although an attempt that crashed may have saved a better one."""
        if self.resumption.is_catching_up:  # this call was made before the checkpoint
            return False
        self.writer.wait()
        beats_the_saved = self.peers.rank == 0 and all(sign * score > sign * best for best in self._saved_scores())
        score, beats_the_saved = self.peers.gather([score, beats_the_saved])[0]
        if math.isnan(score) or sign * score <= sign * self._best:
            return False
        self._best = score
        if beats_the_saved:
            pending = self.writer.take(self.state, set(), copy=True)  # one rank may hold an average of the weights
            destination = Destination(self._run.checkpoints / f"best-{step}", lambda: BestScore(score), keep=1)
            self.writer.write(pending, destination, urgent=False)
        return True

    def _saved_scores(self) -> list[float]:
        manifests = filter(None, map(Manifest.of, checkpoints.saved(self._run.checkpoints, "best")))
        return [manifest.purpose.score for manifest in manifests if isinstance(manifest.purpose, BestScore)]
