"""A local launch that freezes as a whole, and is taken for dead."""

import contextlib

import psutil

from support.lab import wait_until
from support.project import descendants


def _each(processes, action):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class FrozenLaunch:
    def __init__(self, project, launcher):
        self._launcher = launcher
        self._above = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]  # and the forkserver
        _each(self._above, psutil.Process.suspend)
        _each(descendants(launcher), psutil.Process.suspend)
        project.edit_launch(born=0)

    def wake_ranks(self):
        """With their supervisor still frozen, they must end by themselves."""
        below = [process for process in descendants(self._launcher) if process not in self._above]
        _each(below, psutil.Process.resume)
        wait_until(lambda: all(map(_is_gone, below)), "the old ranks to end themselves", 30)

    def wake(self):
        _each([*descendants(self._launcher), *self._above], psutil.Process.resume)
        self._launcher.communicate(timeout=60)
