"""`hydra-launch status`"""

import argparse
import json
import math
import sys
import time
from collections import Counter
from typing import Any

from hydra_launch.cli.text import harmless, number, pairs, say, shown
from hydra_launch.errors import UsageError, suggestion
from hydra_launch.results.lookup import lookup, runs_of
from hydra_launch.results.status import State, Status, metric_of, statuses, tally
from hydra_launch.runs.attempt import STARTS_OVER, Attempt
from hydra_launch.runs.folder import OUTPUTS, find_runs

_RECENT = 20
_WATCH_EVERY = 5  # seconds


def status(args: argparse.Namespace) -> int:
    if args.runs:
        folders = [folder for name in args.runs for folder in lookup(name)]
    else:
        folders = sorted(find_runs(OUTPUTS.resolve()), key=lambda folder: folder.path.stat().st_mtime)[-_RECENT:]
    runs = [run for folder in folders for run in runs_of(folder)]
    while True:
        found = in_order(statuses(runs, must_know=False), args.sort)
        if args.watch and sys.stdout.isatty():
            print("\x1b[2J\x1b[H", end="")
        if args.json:
            print(json.dumps([_finite(as_json(status)) for status in found]), flush=True)
        elif len(found) == 1 and args.runs:
            say(_details(found[0]))
        else:
            say(_table(found, args.sort) if found else f"No runs under {OUTPUTS}/.")
        if not args.watch or not any(status.is_live for status in found):
            return 0
        time.sleep(_WATCH_EVERY)


def in_order(found: list[Status], sort: str | None) -> list[Status]:
    """Best first by a metric, with failed runs and those without a finite value last. Otherwise oldest first."""
    found = sorted(found, key=lambda status: status.run.record.created)
    one_sweep = len({status.run.path.parent for status in found}) == 1
    objective = sort or (found[0].run.record.objective if one_sweep else None)
    if not objective:
        return found
    key, sign = metric_of(objective), -1 if objective.startswith("max:") else 1
    known = {name for status in found for name in values_of(status)}
    if sort and known and key not in known:
        raise UsageError(f"no run has a metric '{key}'.{suggestion(key, known)}")

    def rank(status: Status) -> float:
        score = status.score(key)
        return math.inf if score is None or status.state is State.FAILED else sign * score

    return sorted(found, key=rank)


def values_of(status: Status) -> dict[str, Any]:
    """The numbers of the result, and the latest metrics."""
    result = status.result if isinstance(status.result, dict) else {"result": status.result}
    numbers = {name: value for name, value in result.items() if isinstance(value, int | float)}
    return numbers | status.metrics | numbers


def as_json(status: Status) -> dict[str, Any]:
    history = status.history
    return {
        "dir": str(status.run.path),
        "state": status.state.value,
        "job_id": status.job_id,
        "step": history.step,
        "attempts": len(history.attempts),
        "steps_redone": history.steps_redone,
        "exact": history.not_exact is None,
        "not_exact": history.not_exact,
        "overrides": status.run.record.overrides,
        "error": status.error,
        "traceback": status.traceback or None,
        "result": status.result,
        "metrics": status.metrics,
        "endings": [attempt.ending.cause.value for attempt in history.attempts if attempt.ending],
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _steps(status: Status) -> str:
    total = status.history.attempts[-1].total_steps if status.history.attempts else None
    return (
        f"{status.history.step}/{total}" if total and status.state is not State.COMPLETED else str(status.history.step)
    )


def _attempt(attempt: Attempt) -> str:
    ending = f"{attempt.ending or 'under way'}" + (f", at step {attempt.step}" if attempt.step else "")
    return ". ".join(filter(None, [ending, attempt.unsaved_stop]))


def _details(status: Status) -> str:
    history = status.history
    redone = "unknown how many" if history.steps_redone is None else history.steps_redone
    starts_over = any(attempt.ran_blind and attempt.ending for attempt in history.attempts[-2:])
    facts = {
        "run": shown(status.run.path),
        "state": status.state.value + (f" (job {status.job_id})" if status.job_id else ""),
        "step": _steps(status) + (f" ({redone} redone)" if len(history.attempts) > 1 else ""),
        "not exact": history.not_exact,
        "overrides": " ".join(status.run.record.overrides),
        "metrics": pairs(status.metrics, 12),
        "result": "" if status.result is None else json.dumps(status.result)[:500],
        **{f"attempt {a.number}": _attempt(a) for a in history.attempts[-10:]},
        "error": status.error,
        "note": STARTS_OVER if starts_over and status.state is not State.COMPLETED else "",
    }
    lines = [f"{name:11} {fact}" for name, fact in facts.items() if fact]
    return "\n".join([*lines, *(["", status.traceback.rstrip()] if status.traceback else [])])


def columns_of(found: list[Status], sort: str | None, most: int = 4) -> list[dict[str, Any]]:
    """A row for each run: what tells it from the others, where it stands, and its chief metrics."""
    one_sweep = len({status.run.path.parent for status in found}) == 1 and all(
        status.run.record.swept for status in found
    )
    values = [values_of(status) for status in found]
    first = [metric_of(name) for name in (sort, found[0].run.record.objective) if name]
    common = [name for name, _ in Counter(name for numbers in values for name in numbers).most_common()]
    metrics = list(dict.fromkeys([*(name for name in first if name in common), *common]))[:most]
    swept = dict.fromkeys(line.lstrip("+").partition("=")[0] for status in found for line in status.run.record.swept)
    rows = []
    for status, numbers in zip(found, values, strict=True):
        overrides = dict(line.lstrip("+").partition("=")[::2] for line in status.run.record.overrides)
        name = {key: overrides.get(key) for key in swept} if one_sweep else {"run": shown(status.run.path)}
        standing = {
            "state": status.state.value,
            "job": status.job_id,
            "step": _steps(status),
            "attempts": len(status.history.attempts),
            "exact": "no" if status.history.not_exact else None,
        }
        scores = {metric: numbers.get(metric) for metric in metrics if metric not in name | standing}
        rows.append(name | standing | scores | {"cause of failure": status.error})
    used = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    return [{key: row[key] for key in used} for row in rows]


def _table(found: list[Status], sort: str | None) -> str:
    rows = columns_of(found, sort)
    cells = [
        list(rows[0]),
        *(["" if v is None else harmless(number(v)).replace("\n", " ")[:200] for v in row.values()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return "\n".join([*lines, tally(found)])
