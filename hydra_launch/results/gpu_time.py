"""Where a run's allocated time went."""

from collections.abc import Iterator
from dataclasses import dataclass

from hydra_launch.runs.attempt import Attempt
from hydra_launch.runs.history import History

USES = ("training", "starting", "saving", "redone")


@dataclass(frozen=True)
class Span:
    use: str  # one of USES, or "queued"
    start: float
    seconds: float
    attempt: Attempt


def spans(history: History) -> Iterator[Span]:
    """An attempt's saves are spread over its training, and are shown as one span after it."""
    free_since = None
    for index, attempt in enumerate(history.attempts):
        asked = history.launched_at.get(index, free_since)
        if attempt.job_id and asked is not None:
            yield Span("queued", asked, max(0, attempt.began - asked), attempt)
        free_since = attempt.seen
        # Code that does not use Run gives no sign of when its training begins.
        blind = not attempt.uses_run or (attempt.result is not None and not attempt.training_at)
        begun = min(attempt.training_at or (attempt.began if blind else attempt.seen), attempt.seen)
        resumed_from = next((a.first_step for a in history.attempts[index + 1 :] if a.first_step is not None), None)
        kept_until = attempt.seen
        if resumed_from is not None and resumed_from < (attempt.step or 0):
            kept_until = min(
                attempt.saved_at if attempt.saved_at and attempt.saved_step == resumed_from else begun, attempt.seen
            )
        saving = min(attempt.save_seconds, kept_until - begun)
        edges = (attempt.began, begun, kept_until - saving, kept_until, attempt.seen)
        for use, start, end in zip(("starting", "training", "saving", "redone"), edges, edges[1:], strict=False):
            yield Span(use, start, max(0, end - start), attempt)


def totals(histories: list[History]) -> dict[str, float]:
    """GPU seconds for each use and in all, and the seconds spent queued."""
    found = dict.fromkeys((*USES, "queued"), 0.0)
    for span in (span for history in histories for span in spans(history)):
        found[span.use] += span.seconds * (1 if span.use == "queued" else span.attempt.ranks)
    return found | {"allocated": sum(found[use] for use in USES)}
