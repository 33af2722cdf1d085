"""Runs, attempts and settings, made without launching anything."""

import time

from omegaconf import OmegaConf

from hydra_launch.config import keys
from hydra_launch.config.compose import complete_profile
from hydra_launch.config.settings import read_settings
from hydra_launch.runs.attempt import Attempt, Cause, Ending, Move
from hydra_launch.runs.history import History, Launch
from hydra_launch.runs.lease import Lease


def settings(**values):
    config = OmegaConf.merge(keys.TOP, {"entry": "train:main"}, values)
    complete_profile(config)
    return read_settings(config)


def attempt(number=1, **fields):
    now = time.time()
    return Attempt(
        **{"number": number, "job_id": None, "nodes": ["node1"], "ranks": 1, "began": now, "seen": now} | fields
    )


def launched(run, launch=None):
    run.events.mkdir(parents=True, exist_ok=True)
    history = History.of(run)
    history.record("launched", launch=vars(launch or Launch.by_this_process()))
    return history


def start(history, **fields):
    started = attempt(len(history.attempts) + 1, **fields)
    history.record("started", attempt=started.to_json())
    return started


def end(history, cause=Cause.VANISHED, move=Move.REQUEUE, node=None):
    last = Attempt.from_json(history.attempts[-1].to_json())
    last.ending, last.move = Ending(cause, node=node), move
    assert history.record_ending(last)


def next_lease(run):
    """Takes the run over, as the next attempt does after a lost node."""
    run.events.mkdir(parents=True, exist_ok=True)
    history = History.of(run)
    if history.open_attempt:
        end(history)
    lease = Lease(run, start(history).number)
    lease.take(history)
    return lease
