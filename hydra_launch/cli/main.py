"""The program behind `launch.py`, `hydra-launch` and `@hydra_launch.main`."""

import atexit
import gc
import io
import os
import signal
import sys
import textwrap
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from hydra_launch.cli import arguments
from hydra_launch.cli.text import harmless
from hydra_launch.errors import UsageError, suggestion

if TYPE_CHECKING:
    from hydra_launch.config.compose import App


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))


def run(argv: list[str], app: "App | None" = None) -> int:
    """Returns the exit status: 0 done or submitted, 1 the run failed, 2 the user's mistake, 128+N a signal."""
    # A command makes many objects and next to no garbage. Looking for it would take a tenth of its time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(argv, app)
    except UsageError as error:
        print("error: " + textwrap.indent(harmless(str(error)), " " * 7).lstrip(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `hydra-launch logs RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _dispatch(argv: list[str], app: "App | None") -> int:
    """Each command is the function of that name in the module of that name, imported only when it is asked for."""
    word = argv[0] if argv else ""
    if word in arguments.COMMANDS:
        command = getattr(import_module(f"hydra_launch.cli.{word}"), word)
        if word == "drill":  # which also takes every option of a launch
            return command(argv[1:], app)
        args = arguments.command_parser(word).parse_intermixed_args(argv[1:])
        return command(args, app) if word in ("resume", "profile") else command(args)
    if word.isalpha():
        raise UsageError(f"there is no command '{word}'.{suggestion(word, arguments.COMMANDS)} See --help.")
    if word in ("-sc", "--shell-completion"):
        return import_module("hydra_launch.cli.completion").complete(argv[1:], app)
    return import_module("hydra_launch.cli.launch").launch(app, argv)
