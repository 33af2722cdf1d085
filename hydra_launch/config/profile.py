"""A Slurm profile, checked and turned into sbatch options."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hydra_launch.config import keys, units
from hydra_launch.errors import UsageError

_GPU_REQUESTS = ("gres", "gpus-per-node", "gpus-per-task", "gpus", "none")
_GPUS = re.compile(r"(?:gres[/:])?gpu(?::(?P<type>(?!\d+$)[^:]+))?(?::(?P<count>\d+))?")

_RESERVED = {
    **dict.fromkeys(("ntasks", "ntasks_per_node", "ntasks_per_gpu"), "There is one task per GPU: set num_gpus."),
    **dict.fromkeys(("gpus", "gpus_per_node", "gpus_per_task"), "Set num_gpus and slurm.gpu_request."),
    **dict.fromkeys(("output", "error", "open_mode"), "Set slurm.job_dir to move Slurm's logs."),
    **dict.fromkeys(("wrap", "parsable", "test_only", "wait"), "See --dry-run and --wait."),
    "array": "Sweep with -m.",
    "signal": "Set slurm.signal_delay.",
    "clusters": "Submit from that cluster.",
}


@dataclass(frozen=True)
class Profile:
    options: tuple[tuple[str, str | bool], ...]  # for sbatch; True is a flag without a value
    time_limit: float | None
    signal_delay: int
    job_dir: str | None
    file_rendezvous: bool
    share_root: str | None
    master_port: int | None
    wants_gpus: bool
    setup: tuple[str, ...]
    python: str | None
    srun_args: tuple[str, ...]
    array_parallelism: int | None

    @property
    def warning_lead(self) -> int:
        """Seconds from Slurm's warning to the limit. A lead as long as the limit would have it warn at once."""
        return max(1, int(min(self.signal_delay, (self.time_limit or math.inf) / 2)))

    @property
    def leaves_cores_to_slurm(self) -> bool:
        return self.wants_gpus and not any(map(self.option, ("cpus-per-task", "cpus-per-gpu", "exclusive", "mincpus")))

    def option(self, name: str) -> str | bool | None:
        return dict(self.options).get(name)


def parse_profile(values: Mapping[str, Any], num_gpus: int, num_machines: int) -> Profile:
    section = keys.Section(values, "slurm.")
    options: dict[str, Any] = {key: value for key, value in values.items() if key not in keys.PROFILE}
    options = {key: value for key, value in options.items() if value not in (None, "", [])}
    for key in options:
        if key in _RESERVED:
            raise UsageError(f"slurm.{key} cannot be set. {_RESERVED[key]}")

    time_limit = _time_limit(values, options)
    for key in options.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"}:
        options[key] = units.memory(options[key], f"slurm.{key}")
    # Some sites make jobs unrequeueable unless they ask.
    refused = options.pop("no_requeue", False) or options.pop("requeue", True) is False
    options["no_requeue" if refused else "requeue"] = True
    _ask_for_gpus(section, options, num_gpus, num_machines)
    options |= {
        "nodes": num_machines,
        "ntasks_per_node": num_gpus,
        "cpus_per_task": section.optional_count("cpus_per_task"),
        "job_name": section.text("job_name"),
        "exclude": [*_listed(options.get("exclude")), *_listed(values["exclude_node"])] or None,
    }
    srun_args = values["srun_args"]
    return Profile(
        options=tuple(
            _option(key, value) for key, value in options.items() if value is not None and value is not False
        ),
        time_limit=time_limit,
        signal_delay=min(math.ceil(units.seconds(values["signal_delay"] or 0, "slurm.signal_delay")), 65535),
        job_dir=section.text("job_dir"),
        file_rendezvous=section.choice("ddp_comm_mode", ("tcp", "file")) == "file",
        share_root=section.text("share_root"),
        master_port=section.optional_count("master_port"),
        wants_gpus=values["gpu_request"] != "none" or "gpu" in str(options.get("gres")),
        setup=tuple(_listed(values["setup"])),
        python=section.text("python"),
        srun_args=tuple(shlex.split(srun_args) if isinstance(srun_args, str) else _listed(srun_args)),
        array_parallelism=section.optional_count("array_parallelism"),
    )


def _time_limit(values: Mapping[str, Any], options: dict[str, Any]) -> float | None:
    """Reads the limit, and respells for Slurm the times that it could not read."""
    if values["timeout"] is not None:
        if "time" in options:
            raise UsageError("slurm.timeout and slurm.time are both set. Keep one, and set the other to null.")
        options["time"] = math.ceil(units.seconds(values["timeout"], "slurm.timeout", bare="h") / 60)
    if str(options.get("time")).lower() in ("unlimited", "infinite"):
        return None
    minutes = {}
    for key in options.keys() & {"time", "time_min"}:
        minutes[key] = math.ceil(units.seconds(options[key], f"slurm.{key}", bare="m") / 60)
        if not re.fullmatch(r"[\d:-]+", str(options[key])):
            options[key] = minutes[key]
    return minutes.get("time", 0) * 60 or None


def _ask_for_gpus(section: keys.Section, options: dict[str, Any], num_gpus: int, num_machines: int) -> None:
    request = section.choice("gpu_request", _GPU_REQUESTS)
    gpu_type, gres = section.text("gpu_type"), _resources(options.get("gres"))
    if named := _gpus_named(section.values):  # its count has become the default of num_gpus
        gpu_type, gres = gpu_type or named["type"], [item for item in gres if item != named[0]]
        options["gres"] = gres or None
    kind = f"{gpu_type}:" if gpu_type else ""
    if request == "gres":
        options["gres"] = [f"gpu:{kind}{num_gpus}", *gres]
    elif request != "none":
        amount = {"gpus-per-node": num_gpus, "gpus-per-task": 1, "gpus": num_gpus * num_machines}[request]
        options[request] = f"{kind}{amount}"
    if request == "gpus" and num_machines > 1:  # or Slurm may deal them out unevenly
        options["gpus-per-node"] = f"{kind}{num_gpus}"


def gpus_in_gres(values: Mapping[str, Any]) -> int | None:
    """The count in a profile's `gres: gpu:a100:4`."""
    named = _gpus_named(values)
    return int(named["count"] or 1) if named else None


def _gpus_named(values: Mapping[str, Any]) -> re.Match[str] | None:
    """With `gpu_request: none`, `gres` goes to Slurm as it is written."""
    found = [match for item in _resources(values.get("gres")) if (match := _GPUS.fullmatch(item))]
    if values.get("gpu_request") == "none" or not found:
        return None
    if len(found) > 1:
        raise UsageError("slurm.gres names several kinds of GPU. Name one, or set slurm.gpu_request=none.")
    return found[0]


def _resources(gres: object) -> list[str]:
    return [item.strip() for items in _listed(gres) for item in items.split(",")]


def _listed(value: object) -> list[str]:
    if value in (None, ""):
        return []
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


def _option(key: str, value: object) -> tuple[str, str | bool]:
    text = ",".join(_listed(value))
    if not re.fullmatch(r"[A-Za-z][\w-]*", key) or isinstance(value, dict):
        raise UsageError(f"slurm.{key} is not an sbatch option. A profile holds plain `option: value` lines.")
    if re.search(r"[\n\r\0]", text):
        raise UsageError(f"slurm.{key} holds a line break, which sbatch cannot take.")
    return key.replace("_", "-"), value is True or text
