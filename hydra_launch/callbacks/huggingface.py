"""For the Hugging Face Trainer: saves when the job must stop. Periodic saves stay the Trainer's own.

resume = Resume()
Trainer(..., callbacks=[resume]).train(resume_from_checkpoint=resume.checkpoint)
"""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from hydra_launch.callbacks.library_loop import LibraryLoop
from hydra_launch.runs.files import read_json


class Resume(TrainerCallback):
    def __init__(self) -> None:
        self._loop = LibraryLoop()
        self._latest = self._loop.run.huggingface / "latest.json"

    @property
    def checkpoint(self) -> str | None:
        """The latest one that was written to its end, for `resume_from_checkpoint`."""
        path = read_json(self._latest)
        # The Trainer deletes a checkpoint only once it has finished a newer one.
        return path if path is None or Path(path).exists() else get_last_checkpoint(Path(path).parent)

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.begin(state.global_step, args.process_index, args.world_size, state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.wants_save(state.global_step)
        if state.global_step >= state.max_steps:
            self._loop.cadence.stopping = False
        control.should_save |= self._loop.cadence.stopping

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **more: Any) -> None:
        if self._loop.has_begun:
            self._loop.report(logs or {}, at_once=True)

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.peers.barrier()  # every rank has written its part
        if lease := self._loop.lease:
            self._latest.parent.mkdir(exist_ok=True)
            lease.write_json(self._latest, str(Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()))
        self._loop.saved(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._loop.end(ran_out=state.global_step >= state.max_steps)
