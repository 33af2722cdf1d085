"""Reads the cause of a rank's end from its exception, its exit status or its stack."""

import re
import signal
from pathlib import Path

from hydra_launch.protocol import Failure
from hydra_launch.runs.attempt import Cause

# How a rank fails when it is one of its peers that went.
_VICTIM = re.compile(
    r"Connection (closed|reset) by peer|gloo/transport|Dist(Backend|Network|Store)Error"
    r"|ncclRemoteError|NCCL.*(abort|timeout)"
)
_WAITING = re.compile(r"torch/(distributed|autograd|cuda|nn/parallel)/|hydra_launch/(training|checkpoint|pytorch)/")
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory")


def of_exception(reported: Failure) -> Failure:
    """What a rank said of itself, with what its message gives away."""
    is_memory = reported.cause is Cause.EXCEPTION and _OUT_OF_MEMORY.search(reported.message)
    cause = Cause.OUT_OF_MEMORY if is_memory else reported.cause
    is_victim = reported.is_victim or bool(_VICTIM.search(reported.message))
    return _failure(cause, reported.message, reported.traceback, is_victim)


def of_exit(code: int, log: str, oom_killed: bool) -> Failure:
    """For a rank that ended without a word. `log` is the end of what it printed."""
    trace = log[max(log.rfind("Traceback (most recent call last)"), log.rfind("Fatal Python error"), 0) :]
    if code == -signal.SIGKILL and oom_killed:
        return Failure(Cause.OUT_OF_MEMORY, "killed by the kernel for the memory it used")
    if code == -signal.SIGKILL:
        return Failure(Cause.KILLED, "killed by SIGKILL")
    if code < 0:
        is_victim = code == -signal.SIGABRT and bool(_VICTIM.search(trace))
        return _failure(Cause.KILLED, f"killed by {signal.Signals(-code).name}", trace, is_victim)
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)$", trace, re.MULTILINE)
    return of_exception(Failure(Cause.EXCEPTION, errors[-1] if errors else f"exit status {code}", trace))


def of_hang(dump: str) -> Failure:
    """From faulthandler's dump. A rank that waits in a collective is not the one that hangs."""
    stack = dump[max(dump.rfind("Current thread"), 0) :].partition("\n\n")[0]
    top = re.search(r'File "(.*)", line (\d+) in (.*)', stack)
    where = f"stuck in {top[3]} ({Path(top[1]).name}:{top[2]})" if top else "it does not respond"
    return _failure(Cause.HANG, where, stack, bool(top and _WAITING.search(top[1])))


def _failure(cause: Cause, message: str, traceback: str, is_victim: bool) -> Failure:
    return Failure(cause, message[:300], traceback[-8000:], is_victim)


def oom_kills() -> int:
    """How many processes this machine's kernel has killed for memory."""
    path = Path("/proc/vmstat")
    found = re.search(r"oom_kill (\d+)", path.read_text()) if path.exists() else None
    return int(found[1]) if found else 0
