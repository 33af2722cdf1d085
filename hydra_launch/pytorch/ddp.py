"""What exact resume needs to know about DistributedDataParallel and torch.compile."""

import gc
import weakref
from collections.abc import Mapping

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hydra_launch.pytorch import private


def bare(module: nn.Module) -> nn.Module:
    """The model inside its wrappers, whose keys do not depend on how it is trained."""
    while isinstance(module, DistributedDataParallel | nn.DataParallel) or private.is_compiled(module):
        module = next(module.children())
    return module


class Wrappers:
    """The DDPs around tracked parameters, whether or not they are tracked themselves.

    DDP regroups its gradients after its first step, by the order in which they were ready. On three or more ranks the
    grouping decides the order of a sum, so a resume must take its first step with the grouping that was learnt.
    """

    def __init__(self, models: Mapping[str, nn.Module], world_size: int) -> None:
        """Each of the tracked `models` has a name that is the same on every attempt."""
        self._world_size = world_size
        # Weakly, since one that the code has dropped would otherwise go on exchanging its gradients.
        self._found = weakref.WeakValueDictionary(_around(models) if models and world_size > 1 else {})
        self._orders: dict[str, list[int]] = {}

    def replicated(self) -> set[int]:
        """The ids of the parameters that DDP keeps equal on all ranks. A communication hook may let them drift."""
        plain = (ddp for ddp in self._found.values() if not private.is_customised(ddp))
        everywhere = (ddp for ddp in plain if ddp.process_group.size() == self._world_size)
        return {id(parameter) for ddp in everywhere for parameter in ddp.parameters()}

    def orders(self) -> dict[str, list[int]]:
        """What each has learnt, as indices of its parameters. Call it on every rank."""
        for name, ddp in self._regrouping().items():
            if name not in self._orders and not _peculiarity(ddp) and (order := private.learned_order(ddp)):
                indices = {id(parameter): index for index, parameter in enumerate(ddp.parameters())}
                self._orders[name] = [indices[id(parameter)] for parameter in order]
        return self._orders

    def teach(self, orders: Mapping[str, list[int]] | None) -> str | None:
        """Returns why the sums may differ all the same. In format 1, which has no orders, the last came first."""
        doubt = None
        for name, ddp in self._regrouping().items():
            parameters = list(ddp.parameters())
            trained = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
            order = trained[::-1] if orders is None else orders.get(name, [])
            if peculiarity := _peculiarity(ddp):
                doubt = f"DDP with {peculiarity} sums the first step's gradients in another order"
            elif sorted(order) == trained:  # or other code now trains other parameters
                private.teach_order(ddp, [parameters[index] for index in order])
        return doubt

    def _regrouping(self) -> dict[str, DistributedDataParallel]:
        return {
            name: ddp
            for name, ddp in sorted(self._found.items())
            if ddp.process_group.size() > 2 and (ddp.static_graph or not ddp.find_unused_parameters)
        }


def _around(models: Mapping[str, nn.Module]) -> dict[str, DistributedDataParallel]:
    """Each is named after the first of their parameters that it holds."""
    names = {id(p): f"{name}/{index}" for name, model in models.items() for index, p in enumerate(model.parameters())}
    found = {}
    for ddp in (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel)):
        name = next((names[id(parameter)] for parameter in ddp.parameters() if id(parameter) in names), None)
        if name and hasattr(ddp, "reducer"):
            found[name] = ddp
    return found


def _peculiarity(ddp: DistributedDataParallel) -> str | None:
    """Why it cannot be taught. With `static_graph`, to try would silently end its synchronisation."""
    if ddp.static_graph:
        return "static_graph"
    if any(getattr(part, "sparse", False) is True for part in ddp.modules()):
        return "sparse embeddings"
    return "a communication hook or ignored parameters" if private.is_customised(ddp) else None
