"""A run's supervisors, as the leader sees them."""

import queue
import time
from collections.abc import Callable, Iterator

from hydra_launch.runs.attempt import Cause, Ending
from hydra_launch.training.supervisor_channel import Message


class Crew:
    def __init__(
        self, count: int, ranks_each: int, reports: "queue.SimpleQueue[Message]", order: Callable[[Message], None]
    ) -> None:
        self.count, self.ranks_each, self.order, self._reports = count, ranks_each, order, reports
        self.nodes: dict[int, str] = {}
        self.lost: list[int] = []
        self.signals: list[int] = []  # not yet acted on

    def listen(self, timeout: float) -> Message:
        """The next report, or a `tick` if none comes."""
        try:
            report = self._reports.get(timeout=max(timeout, 0))
        except queue.Empty:
            return {"kind": "tick"}
        match report["kind"]:
            case "hello":
                self.nodes[report["index"]] = report["node"]
            case "lost":
                self.lost.append(report["index"])
            case "signal":
                self.signals.append(report["number"])
        return report

    def gather(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while len(self.nodes) < self.count and not self.lost and time.monotonic() < deadline:
            self.listen(deadline - time.monotonic())
            if self.signals:  # those on their way should hear the outcome, but nobody waits long now
                deadline = min(deadline, time.monotonic() + 5)

    def ask(self, order: str, answer: str, timeout: float) -> Iterator[Message]:
        """Gives an order and yields all reports until each supervisor has answered. One that does not is lost."""
        self.order({"kind": order})
        waiting, deadline = set(self.nodes), time.monotonic() + timeout
        while waiting.difference(self.lost) if self.lost else waiting:
            if time.monotonic() > deadline:
                self.lost += waiting
                return
            report = self.listen(deadline - time.monotonic())
            if report["kind"] == answer:
                waiting.discard(report["index"])
            yield report

    def node_of(self, rank: int) -> str | None:
        return self.nodes.get(rank // self.ranks_each)

    def casualty(self) -> Ending | None:
        if self.lost:
            index = self.lost[0]
            return Ending(
                Cause.NODE_LOST, "its supervisor stopped answering", index * self.ranks_each, self.nodes.get(index)
            )
        if len(self.nodes) < self.count:
            missing = [rank for rank in range(self.count * self.ranks_each) if not self.node_of(rank)]
            return Ending(Cause.NODE_LOST, f"{name_ranks(missing)} never arrived", missing[0])
        return None


def name_ranks(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"
