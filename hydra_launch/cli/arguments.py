"""The commands, their options and their help."""

import argparse
from collections.abc import Mapping, Sequence
from typing import NoReturn

from hydra_launch.errors import UsageError

COMMANDS = {
    "status": "where runs stand; with no RUN, the recent ones under outputs/",
    "logs": "a run's output, and why it failed",
    "cancel": "save and stop a run or a sweep",
    "resume": "continue, extend or move a run or a sweep",
    "report": "where the GPU time went, with a page of curves",
    "export": "a run's weights as one safetensors file, or its PEFT adapter",
    "drill": "prove that your run survives a requeue",
    "profile": "write a Slurm profile for this cluster, or check one",
    "init": "start a project in this folder",
}

_INTRODUCTION = """\
Starts PyTorch training here or on Slurm, and brings it back after time limits, preemption and crashes.

  hydra-launch                                               the default project, on this machine
  hydra-launch project=superres num_gpus=4 optim.lr=3e-4
  hydra-launch num_gpus=8 num_machines=2 +slurm=mycluster    submit, print the job id, return
  hydra-launch -m optim.lr=1e-3,1e-4 +slurm=mycluster        a sweep, as one job array
  hydra-launch entry=my.train:main +lr=0.1                   your function
  hydra-launch num_gpus=8 -- train.py --epochs 90            your script, unchanged
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")


def _add_starting_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="set a key; +key=value adds one")
    parser.add_argument("--dry-run", action="store_true", help="print the config and the sbatch script; create nothing")
    parser.add_argument("--wait", action="store_true", help="stay until the run ends, and exit with its outcome")
    parser.add_argument(
        "--new-code", action="store_true", help="continue a run with the current code, not its snapshot"
    )


def launch_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "hydra-launch",
        usage="%(prog)s [options] [key=value ...] [-- script ...]\n       %(prog)s COMMAND ...",
        description=_INTRODUCTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    _add_starting_options(parser)
    add = parser.add_argument
    add("-m", "--multirun", action="store_true", help="sweep over lists, range() and glob()")
    add("-h", "--help", action="store_true", help="this text, with the config that the overrides give")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and exit")
    add("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    add("-p", "--package", metavar="KEY", help="with --cfg: print only this part")
    add("-cd", "--config-dir", metavar="DIR", help="also look for configs here")
    add("-cp", "--config-path", metavar="DIR", help="look for the main config here")
    add("-cn", "--config-name", metavar="NAME", help="the main config")
    kinds = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("-i", "--info", nargs="?", const="all", choices=kinds, metavar="KIND", help="Hydra's view of the composition")
    add("-sc", "--shell-completion", action="store_true", help='in bash or zsh: eval "$(hydra-launch -sc)"')
    add("-r", "--run", action="store_true", help=argparse.SUPPRESS)
    add("--hydra-help", action="store_true", help="Hydra's own settings")
    add("--version", action="store_true", help="print the version")
    return parser


def command_parser(command: str) -> argparse.ArgumentParser:
    parser = _Parser(f"hydra-launch {command}", description=COMMANDS[command])
    add, run_help = parser.add_argument, "a run's folder, a sweep's folder or a job id"
    if command in ("logs", "cancel", "resume", "report", "export"):
        add("run", metavar="RUN", help=run_help + ("; or RUN/best, or a checkpoint" if command == "export" else ""))
    match command:
        case "status":
            add("runs", nargs="*", metavar="RUN", help=run_help)
            add("--json", action="store_true", help="a list with one object per run")
            add(
                "--sort",
                metavar="METRIC",
                help="lowest first; max:METRIC for highest first (default: launch.objective)",
            )
            add("--watch", action="store_true", help="refresh until nothing runs or waits")
        case "logs":
            add("-f", "--follow", action="store_true", help="stay until the run ends")
            add("--rank", type=int, help="whose output (default: rank 0, or the first to fail)")
        case "resume":
            _add_starting_options(parser)
        case "report":
            add("--json", action="store_true", help="print the figures as JSON")
            add("-o", "--output", metavar="FILE", help="where the page goes (default: report.html in RUN)")
        case "export":
            add(
                "file",
                metavar="FILE",
                help="NAME.safetensors for the whole model; any other name is a folder for a PEFT adapter",
            )
            add("--model", metavar="NAME", help="its name in run.track, if there are several")
        case "drill":
            add("overrides", nargs="*", metavar="key=value", help="as for a launch")
            add("--seconds", type=float, default=20, help="how long the undisturbed run may train (default: 20)")
        case "profile":
            add("name", metavar="NAME")
            add("--partition", help="write it for this partition")
    return parser


def full_help(groups: Mapping[str, Sequence[str]]) -> str:
    commands = "\n".join(f"  {name:9} {purpose}" for name, purpose in COMMANDS.items())
    choices = "\n".join(f"  {group}={' | '.join(options)}" for group, options in groups.items() if options)
    sections = [f"commands (each has --help):\n{commands}\n", f"config groups:\n{choices}\n", "config:"]
    return "\n".join([launch_parser().format_help(), *sections])
