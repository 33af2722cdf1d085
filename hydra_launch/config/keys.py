"""The launcher's keys with their defaults, and checked access to their values."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hydra_launch.errors import UsageError

LAUNCH: dict[str, Any] = {
    "device": "auto",
    "checkpoint_every": "auto",
    "keep_checkpoints": 2,
    "init_from": None,
    "env": {},
    "max_restarts": "auto",
    "max_requeues": "auto",
    "hang_timeout": "auto",
    "start_timeout": "5m",
    "objective": None,
    "wandb": None,
}

TOP: dict[str, Any] = {
    "num_gpus": 1,
    "num_machines": 1,
    "machine_rank": 0,
    "dist_url": "auto",
    "entry": None,
    "script": None,
    "config_file": None,
    "opts": [],
    "output_dir": None,
    "auto_output_dir": True,
    "seed": 0,
    "resume": True,
    "eval_only": False,
    "launch": LAUNCH,
    "slurm": None,
}

# A profile's own keys. Every other key of a profile is an sbatch option.
PROFILE: dict[str, Any] = {
    "nodes": None,
    "ngpus": None,
    "cpus_per_task": None,
    "timeout": None,
    "signal_delay": 120,
    "job_name": None,
    "job_dir": None,
    "exclude_node": None,
    "ddp_comm_mode": "tcp",
    "share_root": None,
    "master_port": None,
    "gpu_request": "gres",
    "gpu_type": None,
    "setup": [],
    "python": None,
    "srun_args": [],
    "array_parallelism": None,
}

# Present in every profile, so that they can be overridden without a `+`.
COMMON_OPTIONS = (
    *("partition", "account", "qos", "constraint", "reservation", "nodelist", "exclusive", "comment"),
    *("time", "time_min", "mem", "mem_per_cpu", "mem_per_gpu", "mail_type", "mail_user"),
)

ALIASES = {"slurm.nodes": "num_machines", "slurm.ngpus": "num_gpus"}

_RESOURCES = {
    "num_gpus",
    "num_machines",
    "machine_rank",
    "dist_url",
    "output_dir",
    "auto_output_dir",
    "slurm",
    "launch",
}


def is_resource(key: str) -> bool:
    """Whether a dotted key says where and how a run runs, rather than what it computes."""
    return key.partition(".")[0] in _RESOURCES and key != "launch.init_from"


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a plain config, under its dotted key."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, dict | list) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass(frozen=True)
class Section:
    """One level of a config. A wrong value is refused by its full name."""

    values: Mapping[str, Any]
    prefix: str = ""

    def count(self, key: str, least: int = 1) -> int:
        value = self.values[key]
        if isinstance(value, bool) or not str(value).isdecimal() or int(value) < least:
            raise UsageError(f"{self.prefix}{key}={value} must be a whole number, {least} or more.")
        return int(value)

    def optional_count(self, key: str, least: int = 1) -> int | None:
        return None if self.values[key] in (None, "auto") else self.count(key, least)

    def choice(self, key: str, choices: Collection[str]) -> str:
        if (value := self.values[key]) not in choices:
            raise UsageError(f"{self.prefix}{key}={value} must be one of: {', '.join(choices)}.")
        return str(value)

    def flag(self, key: str) -> bool:
        if (value := self.values[key]) not in (True, False, None):
            raise UsageError(f"{self.prefix}{key}={value} must be true or false.")
        return bool(value)

    def text(self, key: str) -> str | None:
        value = self.values[key]
        return None if value in (None, "") else str(value)
