"""Reads the cause of a rank's end from its exception, its exit status or its stack."""

import re
import signal
from pathlib import Path

from hydra_launch.runs.attempt import Cause
from hydra_launch.training.supervisor_channel import Message

# How a rank fails when it is one of its peers that went.
_VICTIM = re.compile(
    r"Connection (closed|reset) by peer|gloo/transport|Dist(Backend|Network|Store)Error"
    r"|ncclRemoteError|NCCL.*(abort|timeout)"
)
_WAITING = re.compile(r"torch/(distributed|autograd|cuda|nn/parallel)/|hydra_launch/(training|checkpoint|pytorch)/")
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory")


def failure(cause: Cause, message: str, traceback: str = "") -> Message:
    if cause is Cause.EXCEPTION and _OUT_OF_MEMORY.search(message):
        cause = Cause.OUT_OF_MEMORY
    return {
        "cause": cause.value,
        "message": message[:300],
        "traceback": traceback[-8000:],
        "victim": bool(_VICTIM.search(message)),
    }


def of_exit(code: int, log: str, oom_killed: bool) -> Message:
    """For a rank that ended without a word. `log` is the end of what it printed."""
    trace = log[max(log.rfind("Traceback (most recent call last)"), log.rfind("Fatal Python error"), 0) :]
    if code == -signal.SIGKILL and oom_killed:
        return failure(Cause.OUT_OF_MEMORY, "killed by the kernel for the memory it used")
    if code < 0:
        found = failure(
            Cause.KILLED, f"killed by {signal.Signals(-code).name}", trace if code != -signal.SIGKILL else ""
        )
        return found | {"victim": code == -signal.SIGABRT and bool(_VICTIM.search(trace))}
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)$", trace, re.MULTILINE)
    return failure(Cause.EXCEPTION, errors[-1] if errors else f"exit status {code}", trace)


def of_hang(dump: str) -> Message:
    """From faulthandler's dump. A rank that waits in a collective is not the one that hangs."""
    stack = dump[max(dump.rfind("Current thread"), 0) :].partition("\n\n")[0]
    top = re.search(r'File "(.*)", line (\d+) in (.*)', stack)
    where = f"stuck in {top[3]} ({Path(top[1]).name}:{top[2]})" if top else "it does not respond"
    return failure(Cause.HANG, where, stack) | {"victim": bool(top and _WAITING.search(top[1]))}


def oom_kills() -> int:
    """How many processes this machine's kernel has killed for memory."""
    path = Path("/proc/vmstat")
    found = re.search(r"oom_kill (\d+)", path.read_text()) if path.exists() else None
    return int(found[1]) if found else 0
