"""Tracked state, saved and restored without a loop or a supervisor."""

import torch

from hydra_launch.checkpoint.manifest import ResumePoint
from hydra_launch.runs.folder import RunFolder
from hydra_launch.training.cursor import Position
from hydra_launch.training.tracked_state import TrackedState
from support.runs import next_lease


def tracking(folder, device="cpu", init_from=None, **state):
    """As a new attempt in that folder would."""
    run = RunFolder(folder)
    tracked = TrackedState(run, next_lease(run), 0, 1, torch.device(device), init_from)
    tracked.track(state)
    return tracked


def save(tracked, step=1, background=False):
    tracked.write(tracked.take(Position(), copy=background), step, ResumePoint, keep=2, urgent=not background)
