"""What submitit pickles, and calls in each task."""

import sys
from pathlib import Path

import submitit

from hydra_launch.runs.submission import Submission


class Trainer(submitit.helpers.Checkpointable):
    """Holds only a path, so no user code is pickled, and its `checkpoint()` serves every attempt alike."""

    def __init__(self, submission: Path) -> None:
        self.submission = str(submission)

    def __call__(self) -> None:
        from hydra_launch.job.task import supervise  # which submitting has no need to load

        sys.exit(supervise(Submission(Path(self.submission))))
