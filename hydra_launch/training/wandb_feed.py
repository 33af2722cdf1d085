"""`launch.wandb`: sends W&B the rows of metrics.jsonl that it lacks, behind the training."""

import json
import os
import sys
import threading
from typing import Any

from hydra_launch.config.secrets import masked_config
from hydra_launch.config.yaml_files import read_plain
from hydra_launch.errors import UsageError
from hydra_launch.libraries import private_wandb
from hydra_launch.runs.folder import RunFolder


class Feed:
    """It reads the file from its start, so what an attempt that was killed had not sent is sent by the next."""

    def __init__(self, project: str, run: RunFolder) -> None:
        try:
            import wandb
        except ModuleNotFoundError as error:
            raise UsageError("launch.wandb needs W&B, which the `wandb` extra installs.") from error
        private_wandb.keep_steps_single()
        self._wandb: Any = wandb
        self._project, self._run = project, run
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._send, name="hydra_launch wandb", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Returns once W&B's service has all the rows, or seems stuck."""
        self._closing.set()
        self._thread.join(60)

    def _send(self) -> None:
        try:
            # Not before the first row, by when the user's code has begun a run of its own if it means to.
            while not (self._closing.wait(0.2) or self._run.metrics.stat().st_size):
                pass
            self._follow(self._wandb.run or self._begin())
        except Exception as error:  # the training matters more
            print(f"warning: W&B gets no more rows until the next attempt: {error}", file=sys.stderr)

    def _follow(self, target: Any) -> None:
        known = private_wandb.steps_known_to(target)
        with self._run.metrics.open("rb") as file:
            is_last = False
            while not is_last:
                is_last = self._closing.wait(0.5)
                while (line := file.readline()).endswith(b"\n"):
                    row = json.loads(line)
                    if (step := row.pop("step")) >= known:
                        target.log(row, step=step, commit=True)
                file.seek(-len(line), os.SEEK_CUR)

    def _begin(self) -> Any:
        entity, _, project = self._project.rpartition("/")
        run = self._run
        options = {
            "entity": entity or None,
            "project": project,
            "name": os.environ.get("WANDB_NAME") or f"{run.path.parent.name}/{run.path.name}",
            "dir": run.path,
            "config": masked_config(read_plain(run.config)),
        }
        try:
            return self._wandb.init(**options)
        except self._wandb.Error as error:  # compute nodes often have no network
            print(f"warning: W&B logs offline, for `wandb sync` to send later: {error}", file=sys.stderr)
            return self._wandb.init(**options, mode="offline")
