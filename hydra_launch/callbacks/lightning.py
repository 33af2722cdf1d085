"""For Lightning: saves when the job must stop, and from time to time.

resume = Resume()
Trainer(callbacks=[resume]).fit(model, ckpt_path=resume.checkpoint)
"""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from hydra_launch.callbacks.library_loop import LibraryLoop
from hydra_launch.runs import checkpoints

_FILE = "trainer.ckpt"


class Resume(Callback):
    def __init__(self) -> None:
        self._loop = LibraryLoop("lightning")

    @property
    def checkpoint(self) -> str | None:
        """The latest one, for `ckpt_path`."""
        return next((str(folder / _FILE) for folder in checkpoints.saved(self._loop.folder)), None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        self._loop.begin(self._step, trainer.global_rank, trainer.world_size)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any, **more: Any) -> None:
        # The step stands still while gradients accumulate.
        before, self._step = self._step, trainer.global_step
        if self._step == before or not self._loop.wants_save(self._step):
            return
        folder = self._loop.folder / f"step-{self._step}"
        trainer.save_checkpoint(checkpoints.draft_of(folder) / _FILE)
        if trainer.is_global_zero:
            for path in checkpoints.draft_of(folder).rglob("*"):
                checkpoints.sync(path)
            checkpoints.commit(folder)
            checkpoints.prune(folder, self._loop.settings.keep_checkpoints)
        self._loop.peers.any(True)  # the next draft must not appear while rank 0 prunes
        self._loop.saved(self._step)
