"""For Lightning: saves when the job must stop, and from time to time.

resume = Resume()
Trainer(callbacks=[resume]).fit(model, ckpt_path=resume.checkpoint)
"""

import functools
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from hydra_launch.callbacks.library_loop import LibraryLoop
from hydra_launch.protocol import NotExact
from hydra_launch.runs import checkpoints
from hydra_launch.runs.files import sync
from hydra_launch.training.supervisor_channel import channel

_FILE = "trainer.ckpt"


class Resume(Callback):
    def __init__(self) -> None:
        self._loop = LibraryLoop()

    @property
    def checkpoint(self) -> str | None:
        """The latest one, for `ckpt_path`."""
        return next((str(folder / _FILE) for folder in checkpoints.saved(self._loop.run.lightning)), None)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        io: Any = trainer.strategy.checkpoint_io
        if stage == "fit" and "load_checkpoint" not in vars(io):
            io.load_checkpoint = functools.partial(_load, io, self._loop.run.lightning)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._put_off = trainer.global_step, 0
        self._loop.begin(self._step, trainer.global_rank, trainer.world_size, total_steps=None)
        if trainer.ckpt_path and self.checkpoint:
            channel().send(
                NotExact("Lightning restores neither the random generators nor the place in an epoch's data")
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._loop.report(trainer.callback_metrics)
        # The step stands still while gradients accumulate.
        before, self._step = self._step, trainer.global_step
        if self._step != before and self._loop.wants_save(self._step):
            # A resume would skip the validation or the epoch's end that follows this batch, so the next one saves.
            self._put_off += 1
            if not (trainer.is_last_batch or _validates_after(trainer, batch_idx)):
                self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loop.has_begun and trainer.state.fn == "fit":
            self._loop.report(trainer.callback_metrics, at_once=True)
            if self._put_off > 1 and not trainer.is_last_batch:  # one follows every batch
                self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._put_off > 1:  # an epoch is one step
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._put_off = 0
        self._loop.begin_save()
        checkpoint, lease, peers = self._loop.run.lightning / f"step-{self._step}", self._loop.lease, self._loop.peers
        begun = str(checkpoints.begin_draft(checkpoint, lease)) if lease else None
        draft = Path(peers.gather(begun)[0])
        trainer.save_checkpoint(draft / _FILE)
        if lease:
            with lease.held():
                for path in draft.rglob("*"):
                    sync(path)
            checkpoints.commit(checkpoint, lease)
            checkpoints.prune(checkpoint, self._loop.settings.keep_checkpoints, lease)
        self._loop.saved(self._step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loop.report(trainer.callback_metrics, at_once=True)
        self._loop.end(ran_out=not trainer.should_stop)


def _load(io: Any, ours: Path, path: Any, *more: Any, **options: Any) -> Any:
    """Hyperparameters often hold objects that torch refuses to load. This run's own file is as trusted as its code."""
    if Path(path).is_relative_to(ours):
        options["weights_only"] = False
    return type(io).load_checkpoint(io, path, *more, **options)


def _validates_after(trainer: Trainer, batch_idx: int) -> bool:
    across_epochs = trainer.check_val_every_n_epoch is None
    batches = 1 + (trainer.fit_loop.total_batch_idx if across_epochs else batch_idx)
    return trainer.enable_validation and batches % (trainer.val_check_batch or math.inf) == 0
