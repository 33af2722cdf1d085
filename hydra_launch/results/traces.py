"""Compares what a drill's runs recorded after every step."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from hydra_launch.runs.history import History

Piece = tuple[str, str]  # its kind (data, rng, tracked, untracked, carried or metric) and its name


@dataclass(frozen=True)
class Trace:
    values: dict[int, dict[Piece, list[object]]]  # by step; for each piece, each rank's digest
    boundaries: list[int]  # the last step of each epoch that another followed
    history: History

    @staticmethod
    def of(history: History, ranks: int) -> "Trace":
        run = history.run
        values: dict[int, dict[Piece, list[object]]] = {}
        places = {}
        for path in filter(lambda path: path.exists(), map(run.trace, range(ranks))):
            # Of a step that was redone, the second time counts.
            for step, line in {line["step"]: line for line in map(json.loads, path.read_text().splitlines())}.items():
                places[step] = line.pop("place")
                for kind in line.keys() - {"step"}:
                    for name, digest in line[kind].items():
                        values.setdefault(step, {}).setdefault((kind, name), []).append(digest)
        for row in map(json.loads, run.metrics.read_text().splitlines() if values else ()):
            if (step := row.pop("step")) in values:
                values[step] |= {("metric", name): [repr(value)] for name, value in row.items()}
        _drop_unused_generators(values)
        boundaries = [step for step, after in pairwise(sorted(places)) if places[step] != places[after]]
        return Trace(values, boundaries, history)

    @property
    def steps(self) -> int:
        return max(self.values, default=0)

    def carried_differently(self, other: "Trace", step: int) -> set[str]:
        """The variables with which that step began in both runs, but with other values."""
        ours, theirs = self.values.get(step, {}), other.values.get(step, {})
        return {
            name
            for kind, name in ours.keys() & theirs.keys()
            if kind == "carried" and ours[kind, name] != theirs[kind, name]
        }

    def differences(self, other: "Trace", ignoring: Collection[Piece] = ()) -> dict[Piece, int]:
        """The first step at which each piece differs, earliest first."""
        first: dict[Piece, int] = {}
        differing: set[Piece] = set()
        for step in sorted(self.values.keys() & other.values.keys()):
            ours, theirs = self.values[step], other.values[step]
            differing = {p for p in ours | theirs if p[0] != "carried" and ours.get(p) != theirs.get(p)}
            # A variable that one run has not assigned yet holds no state.
            differing -= {piece for piece in ours.keys() ^ theirs.keys() if piece[0] in ("untracked", "rng")}
            first |= {piece: step for piece in sorted(differing) if piece not in first and piece not in ignoring}
        # An untracked copy that is made anew from time to time comes right again.
        return {piece: step for piece, step in first.items() if piece[0] != "untracked" or piece in differing}


def _drop_unused_generators(values: dict[int, dict[Piece, list[object]]]) -> None:
    """One that no step draws on need not be seeded."""
    for piece in {piece for found in values.values() for piece in found if piece[0] == "rng"}:
        if len({repr(found.get(piece)) for found in values.values()}) == 1:
            for found in values.values():
                del found[piece]
