"""A metric's `state_dict` leaves out its totals, unless it was made persistent, and always its count of updates."""

import sys
from typing import Any

from torch import nn


def totals_in(module: nn.Module) -> list[dict[str, Any]]:
    """Of each metric that a module is or holds."""
    return [{"state": metric.metric_state, "updates": metric.update_count} for metric in _metrics_in(module)]


def load_totals(module: nn.Module, totals: list[dict[str, Any]]) -> None:
    for metric, saved in zip(_metrics_in(module), totals, strict=True):
        for name, value in saved["state"].items():
            setattr(metric, name, value)
        metric._update_count, metric._computed = saved["updates"], None


def _metrics_in(module: nn.Module) -> list[Any]:
    library = sys.modules.get("torchmetrics.metric")
    return [part for part in module.modules() if isinstance(part, library.Metric)] if library else []
