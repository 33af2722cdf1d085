"""What a cluster says about itself."""

import getpass
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from hydra_launch.slurm.commands import SlurmError, run, run_once


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    max_time: str
    default_time: str
    preempt_mode: str
    grace: int
    gpus: dict[str, int]  # the most of each type on one node; the type is "" where none is named
    cpus: int  # on the smallest node with GPUs

    @property
    def is_preemptible(self) -> bool:
        return bool(re.search("REQUEUE|CANCEL", self.preempt_mode))


def settings() -> dict[str, str]:
    return dict(re.findall(r"^(\w+)\s*= (.*)$", run("scontrol", "show", "config"), re.MULTILINE))


def hides_others_jobs() -> bool:
    return os.geteuid() != 0 and "jobs" in settings().get("PrivateData", "").split(",")


def max_array_size() -> int:
    config = settings()
    tasks = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return min(map(int, [config["MaxArraySize"], *tasks]))


def partitions() -> list[Partition]:
    nodes = [line.split("|") for line in run("sinfo", "--noheader", "--exact", "--format=%R|%c|%G").splitlines()]
    found = []
    for line in run("scontrol", "--oneliner", "show", "partition").splitlines():
        fields = dict(re.findall(r"(\w+)=(\S*)", line))
        own = [(int(cpus), gres) for name, cpus, gres in nodes if name == fields["PartitionName"] and "gpu" in gres]
        offers = re.findall(r"gpu:(?:([^:,(]+):)?(\d+)", ",".join(gres for _, gres in own))
        found.append(
            Partition(
                name=fields["PartitionName"],
                is_default=fields["Default"] == "YES",
                max_time=fields["MaxTime"],
                default_time=fields["DefaultTime"],
                preempt_mode=fields["PreemptMode"],
                grace=int(fields["GraceTime"]),
                gpus=dict(sorted(((kind, int(count)) for kind, count in offers), key=lambda offer: offer[1])),
                cpus=min((cpus for cpus, _ in own), default=0),
            )
        )
    return found


def accounts() -> dict[str, list[str]]:
    """Our accounts, each with its QOS names. Empty where the site keeps no accounts."""
    try:
        lines = run_once("sacctmgr", "-nP", "show", "associations", f"user={getpass.getuser()}", "format=account,qos")
    except SlurmError:
        return {}
    rows = (line.split("|") for line in lines.splitlines() if "|" in line)
    return {account: qos.split(",") for account, qos in rows}


def down(nodes: Iterable[str]) -> list[str]:
    """Those of the nodes that Slurm has given up or cannot reach."""
    lines = run("sinfo", "--noheader", "--all", "--Node", "--format=%N %T", f"--nodes={','.join(nodes)}")
    return sorted(set(re.findall(r"^(\S+) (?:down|fail|\S+\*)", lines, re.MULTILINE)))
