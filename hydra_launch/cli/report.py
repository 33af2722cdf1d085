"""`hydra-launch report`: where the GPU time went, in the terminal and as one self-contained page."""

import argparse
import html
import json
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from hydra_launch.cli.status import columns_of, in_order
from hydra_launch.cli.text import number, say, shown
from hydra_launch.config.units import spoken
from hydra_launch.errors import UsageError
from hydra_launch.results import gpu_time
from hydra_launch.results.curves import curves
from hydra_launch.results.lookup import lookup_one, runs_of
from hydra_launch.results.status import Status, statuses, tally
from hydra_launch.runs.files import write_text
from hydra_launch.runs.folder import SweepFolder

_COLOURS = {"training": "#2f9e6e", "starting": "#e0a526", "saving": "#3f7fd1", "redone": "#d6493f", "queued": "#c5cad3"}
_MOST_RUNS = 24  # drawn in a sweep's charts, best first
_MOST_CHARTS = 48


def report(args: argparse.Namespace) -> int:
    folder = lookup_one(args.run)
    found = in_order(statuses(runs_of(folder), must_know=False), None)
    totals = gpu_time.totals([status.history for status in found])
    page = Path(args.output or folder.path / "report.html").expanduser().absolute()
    try:
        write_text(page, _page(folder.path, found, totals, isinstance(folder, SweepFolder)))
    except OSError as error:
        raise UsageError(f"cannot write {page}: {error.strerror}. Name another file with --output.") from error
    if args.json:
        print(json.dumps(totals | {"page": str(page)}))
        return 0
    say(f"GPU time allocated  {spoken(totals['allocated']):>9}")
    for use, time, share in _shares(totals):
        say(f"  {use:18}{time:>9}  {share:6.1%}")
    for status in found:
        if status.history.not_exact:
            say(f"Not exact: {shown(status.run.path)}, {status.history.not_exact}")
    say(f"Time queued         {spoken(totals['queued']):>9}\nPage: {shown(page)}")
    return 0


def _shares(totals: dict[str, float]) -> list[tuple[str, str, float]]:
    return [(use, spoken(totals[use]), totals[use] / (totals["allocated"] or 1)) for use in gpu_time.USES]


def _page(path: Path, found: list[Status], totals: dict[str, float], is_sweep: bool) -> str:
    drawn = {(status.run.path.name if is_sweep else ""): status for status in found[:_MOST_RUNS]}
    redone = [status.history.steps_redone for status in found]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        title=f"{path.parent.name}/{path.name}",
        summary=tally(found) if is_sweep else f"{found[0].state.value} at step {found[0].history.step:,}",
        steps_redone="an unknown number of" if None in redone else f"{sum(filter(None, redone)):,}",
        allocated=spoken(totals["allocated"]),
        queued=spoken(totals["queued"]),
        shares=_shares(totals),
        colours=_COLOURS,
        rows=columns_of(found, None, most=8) if is_sweep else _attempts(found[0]),
        is_sweep=is_sweep,
        undrawn=len(found) - len(drawn),
        number=number,
        timeline=_timeline(drawn),
        charts=_charts(drawn),
        plotly=get_plotlyjs(),
    )


def _attempts(status: Status) -> list[dict[str, Any]]:
    return [
        {
            "attempt": attempt.number,
            "job": attempt.job_id,
            "nodes": ", ".join(attempt.nodes[:4]) + ", ..." * (len(attempt.nodes) > 4),
            "from step": attempt.first_step,
            "to step": attempt.step,
            "seconds": round(attempt.seen - attempt.began),
            "ending": ". ".join(filter(None, [str(attempt.ending or "under way"), attempt.unsaved_stop])),
            "resume": f"not exact: {attempt.not_exact}" if attempt.not_exact else None,
        }
        for attempt in status.history.attempts
    ]


def _timeline(drawn: dict[str, Status]) -> list[dict[str, Any]]:
    """Plotly reads tags in its labels, so users' text is escaped here too."""
    spans = [
        (html.escape(name) or f"attempt {span.attempt.number}", span)
        for name, status in drawn.items()
        for span in gpu_time.spans(status.history)
    ]
    traces = []
    for use, colour in _COLOURS.items():
        own = [(label, span) for label, span in spans if span.use == use]
        traces.append({
            "type": "bar",
            "orientation": "h",
            "name": use,
            "marker": {"color": colour},
            "y": [label for label, _ in own],
            "base": [_date(span.start) for _, span in own],
            "x": [1000 * span.seconds for _, span in own],
            "hovertext": [f"{use}: {spoken(span.seconds)}" for _, span in own],
            "hoverinfo": "text",
        })  # fmt: skip
    ends = [(label, span.attempt) for label, span in spans if span.use == "redone" and span.attempt.ending]
    causes = {
        "type": "scatter",
        "mode": "markers+text" if len(drawn) == 1 else "markers",
        "showlegend": False,
        "cliponaxis": False,
        "marker": {"color": "#1f2530", "symbol": "diamond"},
        "textposition": "middle right",
        "y": [label for label, _ in ends],
        "x": [_date(attempt.seen) for _, attempt in ends],
        "text": [attempt.ending and attempt.ending.cause.value for _, attempt in ends],
        "hovertext": [html.escape(str(attempt.ending)) for _, attempt in ends],
        "hoverinfo": "text",
    }
    return [*traces, causes]


def _date(moment: float) -> str:
    return datetime.fromtimestamp(moment).isoformat(timespec="milliseconds")


def _charts(drawn: dict[str, Status]) -> list[tuple[str, list[dict[str, Any]]]]:
    charts: dict[str, list[dict[str, Any]]] = {}
    for index, (name, status) in enumerate(drawn.items()):
        for metric, (steps, values) in curves(status.run, points=2000 if len(drawn) == 1 else 400).items():
            mode = "lines+markers" if len(steps) < 30 else "lines"
            charts.setdefault(metric, []).append(
                {"x": steps, "y": values, "mode": mode, "name": html.escape(name), "meta": index}
            )
    return list(charts.items())[:_MOST_CHARTS]
