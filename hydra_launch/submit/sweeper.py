"""Lets Hydra's adaptive sweepers, such as Optuna's, launch through us."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from hydra_launch.config.compose import Composer
from hydra_launch.config.overrides import parse_overrides
from hydra_launch.config.points import Point, expand
from hydra_launch.config.private_hydra import context_for_sweepers
from hydra_launch.errors import UsageError
from hydra_launch.results.status import State, Status, metric_of

RunBatch = Callable[[list[Point]], list[Status]]


class BatchLauncher(Launcher):
    """Its task function takes a whole batch of overrides."""

    __module__ = "hydra_plugins.hydra_launch"  # Hydra 1.3 accepts plugins from nowhere else

    def setup(self, *, hydra_context: HydraContext, task_function: Callable[..., Any], config: DictConfig) -> None:
        self._launch = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._launch(job_overrides)


def search(
    composer: Composer, config: DictConfig, overrides: list[Override], folder: Callable[[], Path], run: RunBatch
) -> None:
    """Runs the configured sweeper to its end. `folder` is the sweep's, which is known once a batch has run."""
    fixed = [override for override in overrides if not override.is_sweep_override()]
    fixed_keys = {override.key_or_group for override in fixed}
    succeeded = False

    def launch(batch: Sequence[Sequence[str]]) -> list[JobReturn]:
        nonlocal succeeded
        points = []
        for lines in batch:
            # Sweepers respell the fixed overrides carelessly, so only what they chose is taken from them.
            chosen = parse_overrides([line for line in lines if line.partition("=")[0].lstrip("+~") not in fixed_keys])
            points += expand(composer, [*fixed, *chosen], [override.key_or_group for override in chosen])
        distinct = {point.swept: point for point in points}
        outcomes = dict(zip(distinct, run(list(distinct.values())), strict=True))
        config.hydra.sweep.dir = str(folder())
        returns = [_job_return(outcomes[point.swept], point) for point in points]
        succeeded |= any(found.status is JobStatus.COMPLETED for found in returns)
        return returns

    with open_dict(config):
        config.hydra.launcher = {"_target_": f"{BatchLauncher.__module__}.{BatchLauncher.__name__}"}
        if config.hydra.sweeper.get("max_failure_rate") == 0 and "hydra.sweeper.max_failure_rate" not in fixed_keys:
            config.hydra.sweeper.max_failure_rate = 1.0  # a point that fails, fails alone
    sys.modules[BatchLauncher.__module__] = sys.modules[__name__]
    Plugins.instance().register(BatchLauncher)
    context = context_for_sweepers(composer.loader)
    sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=launch, config=config)
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    try:
        sweeper.sweep([str(override.input_line) for override in overrides if override.is_sweep_override()])
    except RuntimeError as error:
        # Optuna's grid sampler raises this when the last of its points has failed. They have all run by then.
        if "Study.stop" not in str(error):
            raise
    except ValueError as error:
        if succeeded:
            raise
        raise NoScore(f"no point of the sweep gave a score ({error}).") from error


class NoScore(Exception):
    pass


def _job_return(status: Status, point: Point) -> JobReturn:
    returned = JobReturn(list(point.swept))
    objective, result = point.settings.objective, status.result
    value: Any = status.score(objective and metric_of(objective))
    if status.state is State.COMPLETED and isinstance(result, list):  # several objectives
        value = result
    elif status.state is State.COMPLETED and isinstance(result, dict) and objective is None:
        raise UsageError(f"the sweeper needs one number. Set launch.objective to one of: {', '.join(result)}.")
    if status.state is State.COMPLETED and value is not None:
        returned.status, returned.return_value = JobStatus.COMPLETED, value
        return returned
    reason = status.error or f"it is {status.state.value}, with no finite {objective or 'result'}"
    returned.status, returned.return_value = JobStatus.FAILED, RuntimeError(f"{status.run.path.name}: {reason}")
    return returned
