"""Shell completion of commands, options, config keys and choices."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

from hydra_launch.cli import arguments
from hydra_launch.config import keys
from hydra_launch.config.compose import App, Composer
from hydra_launch.config.overrides import parse_overrides, plain
from hydra_launch.errors import UsageError


def complete(argv: list[str], app: App | None) -> int:
    """Prints the lines that install completion. The shell then calls this again, with `query` and COMP_LINE."""
    if argv[:1] != ["query"]:
        program = Path(sys.argv[0])
        query = shlex.join([sys.executable, str(program.absolute()), "-sc", "query"])
        print('[ -z "$ZSH_VERSION" ] || { autoload -Uz compinit bashcompinit; compinit; bashcompinit; }')
        print(f"complete -o default -o nospace -C {shlex.quote(query)} {shlex.quote(program.name)}")
        return 0
    line = os.environ["COMP_LINE"][: int(os.environ.get("COMP_POINT", sys.maxsize))]
    _, *earlier, word = (line + "\0").split()
    word = word.removesuffix("\0")
    with contextlib.suppress(UsageError):
        for candidate in sorted(_candidates(earlier, word, app)):
            if candidate.startswith(word):
                # bash takes what follows = as a word of its own.
                print(candidate.partition("=")[2] if "=" in word and argv[2:3] != [word] else candidate)
    return 0


def _candidates(earlier: list[str], word: str, app: App | None) -> set[str]:
    command = earlier[0] if earlier and earlier[0] in arguments.COMMANDS else None
    if word.startswith("-") and "--" not in earlier:
        parser = arguments.command_parser(command) if command else arguments.launch_parser()
        return {f"{option} " for option in parser._option_string_actions if option.startswith("--")}
    if "--" in earlier or command not in (None, "drill"):
        return set()  # the shell offers files
    composer = Composer(app or App.default())
    groups = composer.choices()
    if "=" in word:
        return {f"{group}={option} " for group, options in groups.items() for option in options}
    config = plain(composer.compose(parse_overrides([item for item in earlier if "=" in item and "," not in item])))
    names = {key for key, _ in keys.flatten(config) if not key.startswith("hydra.")}
    return {f"{name}=" for name in (*names, *groups)} | {f"{name} " for name in arguments.COMMANDS if not earlier}
