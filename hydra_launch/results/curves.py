"""Reads a metric history of any length as curves of a bounded one."""

import contextlib
import json
from collections import defaultdict

from hydra_launch.runs.folder import RunFolder

Curve = tuple[list[int], list[float]]


def curves(run: RunFolder, points: int) -> dict[str, Curve]:
    """Rows of each width are thinned apart, so that a rare one, such as an evaluation's, is never lost."""
    kept: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
    seen: dict[int, int] = defaultdict(int)
    strides: dict[int, int] = defaultdict(lambda: 1)
    last = {}
    with contextlib.suppress(FileNotFoundError), run.metrics.open("rb") as lines:
        for row in enumerate(lines):
            width = row[1].count(b",")
            if seen[width] % strides[width] == 0:
                kept[width].append(row)
                if len(kept[width]) > points:
                    kept[width], strides[width] = kept[width][::2], strides[width] * 2
            seen[width] += 1
            last[width] = row

    found: dict[str, Curve] = defaultdict(lambda: ([], []))
    for _, line in sorted({*last.values(), *(row for rows in kept.values() for row in rows)}):
        with contextlib.suppress(ValueError):  # the line that is being written
            values = json.loads(line)
            step = values.pop("step")
            for name in (name for name, value in values.items() if isinstance(value, int | float)):
                found[name][0].append(step)
                found[name][1].append(values[name])
    return dict(found)
