"""Compares what a drill's runs recorded after every step."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from hydra_launch.runs.folder import RunFolder

Piece = tuple[str, str]  # its kind (data, rng, tracked, untracked or metric) and its name


@dataclass(frozen=True)
class Trace:
    values: dict[int, dict[Piece, list[object]]]  # by step; for each piece, each rank's digest
    boundaries: list[int]  # the last step of each epoch that another followed

    @staticmethod
    def of(run: RunFolder, ranks: int) -> "Trace":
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
        return Trace(values, [step for step, after in pairwise(sorted(places)) if places[step] != places[after]])

    @property
    def steps(self) -> int:
        return max(self.values, default=0)

    def differences(self, other: "Trace", ignoring: Collection[Piece] = ()) -> dict[Piece, int]:
        """The first step at which each piece differs, earliest first."""
        first: dict[Piece, int] = {}
        differing: set[Piece] = set()
        for step in sorted(self.values.keys() & other.values.keys()):
            ours, theirs = self.values[step], other.values[step]
            differing = {piece for piece in ours | theirs if ours.get(piece) != theirs.get(piece)}
            # A variable that one run has not assigned yet holds no state.
            differing -= {piece for piece in ours.keys() ^ theirs.keys() if piece[0] == "untracked"}
            first |= {piece: step for piece in sorted(differing) if piece not in first and piece not in ignoring}
        # An untracked copy that is made anew from time to time comes right again.
        return {piece: step for piece, step in first.items() if piece[0] != "untracked" or piece in differing}
