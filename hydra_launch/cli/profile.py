"""`hydra-launch profile`: writes a profile from what Slurm says, or says what would go wrong with one."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from hydra_launch.cli.text import say, shown
from hydra_launch.config.compose import App, Composer
from hydra_launch.config.layout import user_configs
from hydra_launch.config.overrides import parse_overrides
from hydra_launch.config.profile import Profile
from hydra_launch.config.settings import read_settings
from hydra_launch.config.units import seconds, spoken
from hydra_launch.errors import UsageError, suggestion
from hydra_launch.runs.submission import Submission
from hydra_launch.slurm import cluster as slurm
from hydra_launch.slurm.cluster import Partition
from hydra_launch.submit import cluster
from hydra_launch.submit.batch_script import BatchScript

_LONGEST_ASKED = 86400  # shorter jobs start sooner, and a requeue costs only seconds


def profile(args: argparse.Namespace, app: App | None) -> int:
    if not re.fullmatch(r"[A-Za-z][\w-]*", args.name):
        raise UsageError(f"'{args.name}' cannot name a profile. Use letters, digits, - and _.")
    partitions = slurm.partitions()
    if args.name not in Composer(app or App.default()).profile_names():
        home = Path("configs").absolute() if Path("configs").is_dir() else user_configs()
        path = home / "slurm" / f"{args.name}.yaml"
        text = _written_for(_choose(partitions, args.partition), partitions, slurm.accounts())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        say(f"Wrote {shown(path)}:\n\n{text}")
    elif args.partition:
        raise UsageError(f"the profile '{args.name}' exists, and is not overwritten. Edit it, or choose another name.")

    found = read_settings(Composer(app or App.default()).compose(parse_overrides([f"+slurm={args.name}"]))).profile
    assert found
    cluster.check(BatchScript(Submission(Path.cwd()), found, args.name, 1, Path.cwd()).text)
    say(f"Slurm accepts +slurm={args.name}.")
    named = str(found.option("partition") or "").split(",")
    for partition in (p for p in partitions if p.name in named or (named == [""] and p.is_default)):
        for concern in _concerns(found, partition, slurm.settings()):
            say(f"- {concern}")
    return 0


def _choose(partitions: list[Partition], name: str | None) -> Partition:
    if name is None:
        return max(partitions, key=lambda p: (bool(p.gpus), p.is_default, not p.is_preemptible))
    for partition in partitions:
        if partition.name == name:
            return partition
    names = [partition.name for partition in partitions]
    raise UsageError(f"there is no partition '{name}'. Found: {', '.join(names)}.{suggestion(name, names)}")


def _limit(text: str) -> float:
    return seconds(text, "a partition's limit", bare="m") if text[0].isdigit() else sys.maxsize


def _written_for(chosen: Partition, partitions: list[Partition], accounts: dict[str, list[str]]) -> str:
    def offers(partition: Partition) -> str:
        gpus = ", ".join(f"{count} x {kind or 'GPU'}" for kind, count in partition.gpus.items()) or "no GPUs"
        preemption = f", preemptible with {partition.grace} s of notice" if partition.is_preemptible else ""
        return f"#   {partition.name}: {gpus}, up to {partition.max_time}{preemption}"

    per_node = max(chosen.gpus.values(), default=0)
    qos = sorted({name for names in accounts.values() for name in names if name})
    settings: list[tuple[str, object, str]] = [
        ("partition", chosen.name, ""),
        (
            "account",
            next(iter(accounts)) if len(accounts) == 1 else None,
            f"yours: {', '.join(accounts)}" * bool(accounts),
        ),
        ("qos", None, f"yours: {', '.join(qos)}" * bool(qos)),
        ("timeout", spoken(min(_limit(chosen.max_time), _LONGEST_ASKED)), "of one attempt; the run requeues itself"),
        ("gpu_request", "gres" if per_node else "none", "or gpus-per-node, gpus-per-task, gpus"),
        ("gpu_type", None, f"here: {', '.join(filter(None, chosen.gpus))}" * any(chosen.gpus)),
        ("cpus_per_task", max(1, chosen.cpus // per_node) if per_node else None, "cores per GPU"),
        ("mem", None, "per machine, such as 200G"),
        ("setup", [], 'shell lines run before every attempt, such as "module load cuda"'),
    ]
    lines = [f"{f'{key}: {json.dumps(value)}':28}{f' # {note}' * bool(note)}".rstrip() for key, value, note in settings]
    return "\n".join(
        [
            "# Partitions:",
            *map(offers, partitions),
            "# Any other sbatch option can be added as `option: value`.",
            *lines,
            "",
        ]
    )


def _concerns(profile: Profile, partition: Partition, config: dict[str, str]) -> Iterator[str]:
    kill_wait, name = config["KillWait"].replace("sec", "s"), partition.name
    if partition.is_preemptible and not partition.grace:
        yield (
            f"{name} gives no notice before preemption. A step and a save must fit in {kill_wait},"
            " or the last periodic checkpoint serves."
        )
    if "CANCEL" in partition.preempt_mode:
        yield f"Preemption on {name} cancels the job. The run continues in a successor, with a new job id."
    if profile.time_limit and profile.time_limit > _limit(partition.max_time):
        yield f"The timeout is past {name}'s limit of {partition.max_time}, so the job would wait for ever."
    if not profile.option("time"):
        default = partition.default_time if partition.default_time != "NONE" else partition.max_time
        yield f"No timeout is set, so each attempt gets {name}'s {default}."
    if profile.wants_gpus and not partition.gpus:
        yield f"{name} lists no GPUs."
    if not (profile.option("cpus-per-task") or profile.option("cpus-per-gpu")):
        yield "Each GPU gets one core, which starves a DataLoader. Set cpus_per_task."
    if profile.option("no-requeue"):
        yield "Without requeue the run continues in successors, but needs `resume` if rank 0's node dies."
