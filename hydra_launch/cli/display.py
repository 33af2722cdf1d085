"""Shows runs as they go: a progress bar on a terminal, plain lines elsewhere."""

import codecs
import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra_launch.cli.text import harmless, pairs, say
from hydra_launch.results.status import statuses
from hydra_launch.runs.files import read_json
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.history import History

_PLAIN_EVERY = 10  # seconds


class Log:
    """What has been added to a file."""

    def __init__(self, path: Path, from_start: bool = False) -> None:
        self._path, self._read = path, 0 if from_start or not path.exists() else path.stat().st_size
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def news(self) -> str:
        """At most a few megabytes at a time."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._read)
            data = file.read(2**22)
            self._read += len(data)
            return self._decoder.decode(data)
        return ""


class Display:
    """For one run, its log and its progress. For several, a line as each one ends."""

    def __init__(self, runs: Sequence[RunFolder], logs: Sequence[Log] | None = None) -> None:
        self._runs = runs
        self._single = len(runs) == 1
        self._logs = logs or ([Log(runs[0].rank_log(0)), Log(runs[0].launcher_log)] if self._single else [])
        self._sweep_logs = {run: Log(run.launcher_log) for run in runs if not self._single}
        self._shown = self._swept = time.monotonic()
        self._began = time.time()
        self._bar: Any = None
        self._step: int | None = None
        self._mid_line = False  # the code draws a bar of its own, or asks for input

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *error: object) -> None:
        self._swept = 0
        self._echo()
        self._hide_bar()

    def update(self) -> None:
        with contextlib.suppress(OSError):  # a terminal that has gone must not take the run along
            self._echo()
            if self._single and (sys.stdout.isatty() or time.monotonic() - self._shown > _PLAIN_EVERY):
                self._shown = time.monotonic()
                self._progress()

    def _echo(self) -> None:
        for log in self._logs:
            while news := log.news():
                self._hide_bar()
                print(news, end="", flush=True)
                self._mid_line = not news.endswith("\n")
        if time.monotonic() - self._swept > len(self._runs) / 200:
            self._swept = time.monotonic()
            for run, log in self._sweep_logs.items():
                for line in log.news().splitlines():
                    say(f"{run.path.name}: {line}")

    def _progress(self) -> None:
        attempt = read_json(self._runs[0].progress)
        if not attempt or attempt["step"] is None or attempt["seen"] < self._began or self._mid_line:
            return
        step, total, metrics = attempt["step"], attempt["total_steps"], harmless(pairs(attempt["metrics"], 4))
        if not sys.stdout.isatty():
            if step != self._step:
                say(f"step {step}{f'/{total}' if total else ''}  {metrics}")
            self._step = step
            return
        if self._bar is None:
            self._bar = _new_bar(step)
        self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=step, total=total, description=metrics, refresh=True)

    def _hide_bar(self) -> None:
        if self._bar:
            self._bar.stop()


def wait_for(runs: Sequence[RunFolder], display: Display) -> None:
    """Watches the folders, and asks Slurm only now and then, about jobs that might end without a word."""
    waiting = [History.of(run) for run in runs]
    pause, asked = 2.0, time.monotonic()
    while waiting:
        time.sleep(max(0.5, pause / 30) + len(waiting) / 200)
        display.update()
        for history in waiting:
            history.refresh()
        waiting = [history for history in waiting if not history.outcome]
        if time.monotonic() - asked > pause:
            pause, asked = min(pause * 1.5, 60), time.monotonic()
            waiting = [
                status.history for status in statuses([h.run for h in waiting], must_know=False) if status.is_live
            ]


def _new_bar(step: int) -> Any:
    from rich import progress

    metrics = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), metrics)
    bar = progress.Progress(*columns, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    bar.add_task("", completed=step, total=None)
    return bar
