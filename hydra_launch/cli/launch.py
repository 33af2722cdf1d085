"""The main command: overrides in, a run or a sweep out."""

import argparse
import dataclasses
import signal
import sys
import time
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hydra_launch.cli import arguments
from hydra_launch.cli.start import dry_run, start
from hydra_launch.cli.text import say
from hydra_launch.config import private_hydra
from hydra_launch.config.compose import App, Composer
from hydra_launch.config.overrides import parse_overrides
from hydra_launch.config.points import Point, expand, sweep_settings
from hydra_launch.errors import UsageError
from hydra_launch.results.status import State, Status, statuses
from hydra_launch.runs.attempt import Move
from hydra_launch.submit.plan import plan, root_of


def launch(app: App | None, argv: list[str]) -> int:
    args, composer, overrides = read_command(app, argv)
    if args.help or args.cfg or args.info or args.hydra_help or args.version:
        return _describe(args, composer, overrides)

    is_sweep = args.multirun
    if not is_sweep and not any(override.is_sweep_override() for override in overrides):
        points = expand(composer, overrides)
        is_sweep = points[0].hydra["mode"] == RunMode.MULTIRUN.name
        if not is_sweep:
            return _start(points, False, args)

    config = sweep_settings(composer, overrides)
    if not is_sweep and config.hydra.mode is not RunMode.MULTIRUN:
        swept = next(override for override in overrides if override.is_sweep_override())
        key, _, value = str(swept.input_line).partition("=")
        raise UsageError(
            f"{swept.input_line} is a sweep: add -m.\nFor a list write {key}=[{value}], for text \"{key}='{value}'\"."
        )
    params = parse_overrides(
        [f"{key!s}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()], composer.loader
    )
    given = {override.key_or_group for override in overrides}
    overrides = [*(param for param in params if param.key_or_group not in given), *overrides]
    if config.hydra.sweeper._target_.endswith("BasicSweeper"):
        return _start(expand(composer, overrides, sweep=True), True, args)
    return _search(composer, config, overrides, args)


def read_command(app: App | None, argv: list[str]) -> tuple[argparse.Namespace, Composer, list[Override]]:
    split = argv.index("--") if "--" in argv else len(argv)
    args = arguments.launch_parser().parse_intermixed_args(argv[:split])
    if split == len(argv) - 1:
        raise UsageError("nothing follows --. Give a script there, or -m and a module.")
    if word := next((word for word in argv[split:] if word.startswith("+slurm=")), None):
        raise UsageError(f"{word} goes before --. If it is meant for the script, write +{word}.")
    app = app or App.default()
    folders = list(app.folders)
    for option in ("config_path", "config_dir"):
        if name := getattr(args, option):
            # As in Hydra, an app's --config-path is relative to its file and replaces its folder.
            own = app.entry and option == "config_path"
            folder = (Path(sys.argv[0]).resolve().parent / name if own else Path(name)).resolve()
            if not folder.is_dir():
                raise UsageError(f"--{option.replace('_', '-')} {name} is not a folder.")
            folders = [str(folder)] if own else [*folders, str(folder)] if app.entry else [str(folder), *folders]
    app = dataclasses.replace(app, folders=tuple(folders), config_name=args.config_name or app.config_name)
    composer = Composer(app, argv[split + 1 :])
    return args, composer, parse_overrides(args.overrides, composer.loader)


def _start(points: list[Point], is_sweep: bool, args: argparse.Namespace) -> int:
    settings = points[0].settings
    if is_sweep and any(point.settings.meeting_point for point in points):
        raise UsageError("a sweep over several machines needs +slurm=PROFILE.")
    if settings.meeting_point and settings.machine_rank and not args.dry_run:
        from hydra_launch.submit import local

        local.check(points[0])
        say(f"Machine {settings.machine_rank} is joining the run that machine 0 leads, which shows its output.")
        move = local.join(points[0])
        if move is Move.STOP:
            return 128 + signal.SIGTERM
        return 0 if move is Move.FINISH else 1
    planned = plan(points, is_sweep, new_code=args.new_code)
    return dry_run(planned) if args.dry_run else start(planned, args.wait)


def _search(composer: Composer, config: DictConfig, overrides: list[Override], args: argparse.Namespace) -> int:
    from hydra_launch.submit.sweeper import NoScore, search

    roots: list[Path] = []

    def run_batch(points: list[Point]) -> list[Status]:
        roots.append(roots[0] if roots else root_of(points).resolve())
        batch = plan(points, True, new_code=args.new_code and len(roots) == 1, root=roots[0])
        code = dry_run(batch) if args.dry_run else start(batch, wait=True)
        if args.dry_run or (code > 128 and not points[0].settings.profile):
            raise SystemExit(code)
        found = statuses(batch.folders, must_know=False)
        if any(status.state is State.CANCELLED for status in found):
            raise SystemExit(128 + signal.SIGTERM)
        if unsubmitted := [p for p, s in zip(points, found, strict=True) if s.state is State.STOPPED and not s.job_id]:
            time.sleep(60 if len(unsubmitted) == len(points) else 0)  # other jobs use up the submit limit
            run_batch(unsubmitted)
            return statuses(batch.folders, must_know=False)
        return found

    try:
        search(composer, config, overrides, lambda: roots[0], run_batch)
    except NoScore as error:
        say(str(error))
        return 1
    return 0


def _describe(args: argparse.Namespace, composer: Composer, overrides: list[Override]) -> int:
    app = composer.app
    if args.version:
        from importlib.metadata import version

        say(f"hydra_launch {version('hydra-launch')}, Hydra {version('hydra-core')}")
    elif args.hydra_help:
        private_hydra.print_help(app.name, composer.loader, arguments.launch_parser())
    elif args.info:
        choices = [str(o.input_line) for o in overrides if composer.is_choice(o) and o.key_or_group != "slurm"]
        private_hydra.print_info(app.name, composer.loader, args.info, app.config_name, choices)
    else:
        config = composer.compose(overrides)
        HydraConfig.instance().set_config(config)
        shown = [str(key) for key in config if (key == "hydra") == (args.cfg == "hydra") or args.cfg == "all"]
        node = OmegaConf.select(config, args.package) if args.package else OmegaConf.masked_copy(config, shown)
        if args.help:
            say(arguments.full_help(composer.choices()))
        print(OmegaConf.to_yaml(node, resolve=args.resolve) if OmegaConf.is_config(node) else node)
    return 0
