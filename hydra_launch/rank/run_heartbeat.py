"""A process beside the leader's ranks that confirms the attempt's lease for as long as they live.

It beats on while the launcher is suspended, and needs nothing of the user's code. Once the lease is gone, it ends them.
"""

import os
import signal
from pathlib import Path
from typing import NoReturn

from hydra_launch.protocol import ForkRunHeartbeat
from hydra_launch.runs import liveness
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.lease import Lease


def main(task: ForkRunHeartbeat) -> NoReturn:
    liveness.keep_beating(Lease(RunFolder(Path(task.run)), task.attempt, on_loss=_end_the_ranks))


def _end_the_ranks() -> NoReturn:
    os.killpg(0, signal.SIGKILL)  # the forkserver's group
    raise AssertionError("this process is one of them")
