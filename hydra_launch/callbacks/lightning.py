"""For Lightning: saves when the job must stop, and from time to time.

resume = Resume()
Trainer(callbacks=[resume]).fit(model, ckpt_path=resume.checkpoint)
"""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from hydra_launch.callbacks.library_loop import LibraryLoop
from hydra_launch.runs import checkpoints
from hydra_launch.runs.files import sync

_FILE = "trainer.ckpt"


class Resume(Callback):
    def __init__(self) -> None:
        self._loop = LibraryLoop()

    @property
    def checkpoint(self) -> str | None:
        """The latest one, for `ckpt_path`."""
        return next((str(folder / _FILE) for folder in checkpoints.saved(self._loop.run.lightning)), None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        self._loop.begin(self._step, trainer.global_rank, trainer.world_size)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any, **more: Any) -> None:
        # The step stands still while gradients accumulate.
        before, self._step = self._step, trainer.global_step
        if self._step == before or not self._loop.wants_save(self._step):
            return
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
        self._loop.end(ran_out=not trainer.should_stop)
