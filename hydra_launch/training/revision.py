"""Lets `resume RUN lr=...` take effect, although the checkpoint holds the optimizer and scheduler as they were."""

import copy
import warnings
from typing import Any

import xxhash
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hydra_launch.config import keys
from hydra_launch.config.yaml_files import read_plain
from hydra_launch.runs.folder import RunFolder


class Revision:
    """Compares how the code builds them now with how it built them when the checkpoint was taken."""

    def __init__(self, run: RunFolder) -> None:
        self._built: dict[str, tuple[Any, list[dict[str, Any]]]] = {}
        self.record: dict[str, Any] = {"version": _version_of(run), "built": {}}  # for the checkpoint

    def note(self, name: str, part: Any) -> None:
        """Call it before the part is restored."""
        if not isinstance(part, Optimizer | LRScheduler) or (name in self._built and self._built[name][0] is part):
            return
        groups = part.param_groups if isinstance(part, Optimizer) else [part.state_dict()]
        settings = copy.deepcopy([{key: value for key, value in group.items() if key != "params"} for group in groups])
        self._built[name] = part, settings
        self.record["built"][name] = [{key: repr(value) for key, value in group.items()} for group in settings]

    def apply(self, earlier: dict[str, Any]) -> None:
        """Call it once all is restored. With the same config and code, nothing changes."""
        if earlier["version"] == self.record["version"]:
            return
        revised = set()
        for name, (part, settings) in self._built.items():
            then, now = earlier["built"].get(name, []), self.record["built"][name]
            for index, (old, new) in enumerate(zip(then, now, strict=False)):
                for key in (key for key in new if new[key] != old.get(key)):
                    revised.add(getattr(part, "optimizer", part))
                    if isinstance(part, Optimizer):
                        part.param_groups[index][key] = copy.deepcopy(settings[index][key])
        for optimizer, settings in self._built.values():
            if optimizer in revised:
                self._replay_schedule(optimizer, settings)

    def _replay_schedule(self, optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
        """Takes a lone scheduler from its new start to where the run stands. Only steps can drive a replay."""
        found = [built for built in self._built.values() if getattr(built[0], "optimizer", None) is optimizer]
        if len(found) != 1 or isinstance(found[0][0], ReduceLROnPlateau) or not hasattr(found[0][0], "last_epoch"):
            return
        scheduler, (start,) = found[0]
        reached = scheduler.last_epoch
        for group, built in zip(optimizer.param_groups, copy.deepcopy(settings), strict=False):
            group.update(built)
        scheduler.load_state_dict(copy.deepcopy(start))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of steps with no update between them
            for _ in range(reached - scheduler.last_epoch):
                scheduler.step()


def _version_of(run: RunFolder) -> str | None:
    if not run.exists():
        return None
    config = {key: value for key, value in read_plain(run.config).items() if not keys.is_resource(key)}
    return xxhash.xxh3_64_hexdigest(repr([config, run.record.code]).encode())
