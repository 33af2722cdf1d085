"""A run's supervisors, as the leader sees them."""

import queue
import time
from collections.abc import Callable, Iterator

from hydra_launch.protocol import Cleared, FromRank, Hello, Lost, Order, Report, Signalled, StacksDumped
from hydra_launch.supervisor.connections import parent_of


class Crew:
    def __init__(self, count: int, reports: "queue.SimpleQueue[Report]", order: Callable[[Order], None]) -> None:
        self.count, self.order, self._reports = count, order, reports
        self.nodes: dict[int, str] = {}  # of those that have said hello
        self.lost: list[int] = []  # in the order in which they went
        self.signals: list[Signalled] = []  # not yet acted on

    @property
    def node_names(self) -> list[str]:
        """Each once, the leader's first."""
        return list(dict.fromkeys(self.nodes[index] for index in sorted(self.nodes)))

    @property
    def absent(self) -> list[int]:
        return [index for index in range(self.count) if index not in self.nodes]

    def listen(self, timeout: float) -> Report | None:
        """The next report, if one comes in time."""
        try:
            report = self._reports.get(timeout=max(timeout, 0))
        except queue.Empty:
            return None
        match report:
            case Hello(supervisor, node):
                self.nodes[supervisor] = node
            case Lost(supervisor):
                self.lost.append(supervisor)
            case Signalled():
                self.signals.append(report)
            case FromRank(report=Signalled() as signalled):
                self.signals.append(signalled)
        return report

    def gather(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while len(self.nodes) < self.count and not self.lost and time.monotonic() < deadline:
            self.listen(deadline - time.monotonic())
            if self.signals:  # those on their way should hear the outcome, but nobody waits long now
                deadline = min(deadline, time.monotonic() + 5)

    def ask(self, order: Order, answer: type[Cleared | StacksDumped], timeout: float) -> Iterator[Report]:
        """Gives an order and yields all reports until each supervisor has answered. One that does not is lost."""
        self.order(order)
        waiting = {index for index in self.nodes if self._is_within_reach(index)}
        deadline = time.monotonic() + timeout
        while waiting:
            report = self.listen(deadline - time.monotonic())
            if isinstance(report, answer):
                waiting.discard(report.supervisor)
            elif isinstance(report, Lost):
                waiting = set(filter(self._is_within_reach, waiting))
            if report:
                yield report
            if waiting and time.monotonic() > deadline:
                self.lost += sorted(waiting)
                return

    def _is_within_reach(self, index: int) -> bool:
        return index == 0 or (index not in self.lost and self._is_within_reach(parent_of(index)))


def name_ranks(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"
