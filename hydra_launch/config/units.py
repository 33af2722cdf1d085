"""Times and amounts of memory, as people write them."""

import math
import re

from hydra_launch.errors import UsageError

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def seconds(value: object, key: str, bare: str = "s") -> float:
    """Reads `90m`, `1h30m` or one of Slurm's spellings. A bare number is in the unit `bare`."""
    text = str(value).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text) * _SECONDS[bare]
    if re.fullmatch(f"({_PART})+", text):
        return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_PART, text))
    if re.fullmatch(r"\d+-\d+(:\d+){0,2}|\d+:\d+(:\d+)?", text):
        parts = [int(part) for part in re.split("[-:]", text)]
        units = "dhms" if "-" in text else "hms"[-len(parts) :]
        return sum(part * _SECONDS[unit] for part, unit in zip(parts, units, strict=False))
    raise UsageError(f"{key}={value} is not a time. Write it like 90m, 12h, 12:00:00 or 2-00:00:00.")


def spoken(duration: float) -> str:
    """A duration in its two largest units, such as `1d 12h`."""
    if duration < 10:
        return f"{round(duration, 1):g}s"
    rest, parts = round(duration), []
    for unit, size in _SECONDS.items():
        amount, rest = divmod(rest, size)
        if amount:
            parts.append(f"{amount}{unit}")
    return " ".join(parts[:2])


def memory(value: object, key: str) -> str:
    """An amount of memory in the spelling that every Slurm version takes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(?:I?B)?)?", str(value).strip().upper())
    if not match:
        raise UsageError(f"{key}={value} is not an amount of memory. Write it like 16G, or 0 for all of the node's.")
    amount, unit = float(match[1]), match[2] or ""
    if not unit and 0 < amount <= 1024:
        raise UsageError(f"{key}={value} has no unit, so Slurm would take megabytes. Write {value}G or {value}M.")
    if amount.is_integer():
        return f"{int(amount)}{unit}"
    return f"{math.ceil(amount * 1024.0 ** ('KMGT'.index(unit or 'M') - 1))}M"
