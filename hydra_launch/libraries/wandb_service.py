"""Keeps W&B's service alive through the TERM that Slurm sends to every process. Needs the standard library alone.

The service is written in Go, whose runtime undoes both a blocked and an ignored TERM, and then dies of it with its last
rows unwritten. So it starts under a seccomp filter that leaves TERM ignored. It still ends with the process it serves.
"""

import ctypes
import functools
import os
import signal
import struct
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_SIGACTION = {"x86_64": 13, "aarch64": 134, "ppc64le": 173}  # the system call's number
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SUCCEED_UNDONE, _ALLOW = 0x00050000, 0x7FFF0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2


@functools.cache
def shield() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_shielded(self: Any, args: Any, *more: Any, **options: Any) -> None:
        is_service = isinstance(args, list) and args and os.path.basename(str(args[0])) == "wandb-core"
        if is_service and sys.platform == "linux" and os.uname().machine in _SIGACTION:
            options["preexec_fn"] = _deafening(options.get("preexec_fn"))
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_shielded  # type: ignore[method-assign]


def _deafening(before: Callable[[], Any] | None) -> Callable[[], None]:
    instructions = [
        (_LOAD, 0, 0, 0),  # the number of the call
        (_JUMP_IF_EQUAL, 0, 3, _SIGACTION[os.uname().machine]),
        (_LOAD, 0, 0, 16),  # its first argument
        (_JUMP_IF_EQUAL, 0, 1, signal.SIGTERM),
        (_RETURN, 0, 0, _SUCCEED_UNDONE),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]

    def deafen() -> None:
        if before:
            before()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        prctl(_PR_SET_NO_NEW_PRIVS, 1, None, 0, 0)
        prctl(_PR_SET_SECCOMP, _FILTER, struct.pack("HP", len(instructions), ctypes.addressof(code)), 0, 0)

    return deafen
