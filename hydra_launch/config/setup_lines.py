"""In a `setup` line, `${NAME}` is the shell's, unless NAME is a key of the config. It is text in either case."""

import re
import shlex

from omegaconf import DictConfig, OmegaConf

from hydra_launch.config.freeze import escaped, spans


def protected(line: str, config: DictConfig) -> str:
    """The line with the shell's variables hidden from OmegaConf."""

    def protect(part: str) -> str:
        if variable := re.fullmatch(r"\$\{oc\.env:\s*(\w+)(?:,\s*(.*))?\}", part):
            return escaped(f"${{{variable[1]}:-{variable[2]}}}" if variable[2] else f"${{{variable[1]}}}")
        shell = part.startswith("${") and re.split(r"[.}]", part[2:])[0] not in config
        return escaped(part) if shell else part

    return "".join(map(protect, spans(line)))


def for_the_shell(line: str, config: DictConfig) -> str:
    """A protected line as it is run. Each key becomes a variable, so that no value is ever read as code."""
    parts, assignments = list(spans(line)), ""
    for index, part in enumerate(parts):
        if part.startswith("${"):
            name = "hl_key_" + re.sub(r"\W", "_", part[2:-1], flags=re.ASCII)  # never one of the script's own
            assignments += f"{name}={shlex.quote(str(OmegaConf.select(config, part[2:-1])))}; "
            parts[index] = escaped(f"${{{name}}}")
    return assignments + OmegaConf.create(["".join(parts)])[0]
