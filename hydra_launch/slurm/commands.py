"""Runs Slurm's commands, with a clean environment and patience for a busy controller."""

import os
import re
import subprocess
import time

from hydra_launch.errors import UsageError

TIMEOUT = 60
_PAUSES = (0.5, 2, 5)

# What a surrounding job or a shell profile leaves behind would silently beat a script's own lines.
_INHERITED = re.compile(r"(SLURMD?|SBATCH|SRUN|SALLOC|SQUEUE|SINFO|SACCT|SUBMITIT)_|CUDA_VISIBLE_DEVICES$")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")

_PASSING = re.compile(
    r"timed out|unable to contact|connection (refused|reset|failure)|zero bytes|try again|temporarily|standby mode"
    r"|unexpected message|communication",
    re.IGNORECASE,
)


class SlurmError(UsageError):
    """Slurm said no, in these words."""


class NoAnswer(SlurmError):
    """The controller did not answer, so the command may or may not have taken effect."""


def run_once(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name in _KEPT or not _INHERITED.match(name)}
    try:
        done = subprocess.run(
            command,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
        )
    except FileNotFoundError:
        raise SlurmError(
            f"{command[0]} is not on PATH. Run this on a login node, or leave out +slurm to train here."
        ) from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} did not answer within {TIMEOUT} s.") from None
    if done.returncode:
        words = done.stderr.strip() or done.stdout.strip() or f"{command[0]} ended with status {done.returncode}"
        # A job's signals reach all its processes, these commands included.
        raise (NoAnswer if done.returncode < 0 or _PASSING.search(words) else SlurmError)(words)
    return done.stdout or done.stderr


def run(*command: str) -> str:
    """For commands that are safe to repeat."""
    for pause in _PAUSES:
        try:
            return run_once(*command)
        except NoAnswer:
            time.sleep(pause)
    return run_once(*command)
