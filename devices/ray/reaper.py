"""Ends the children of a private Ray's raylet once the raylet itself has ended.

If the program is killed, Ray's two agents would linger for a minute, trying to tell the rest of Ray
about it. This file is also the reaper's script, and so imports nothing of Oarlock's.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # on every architecture that Ray runs on


def _system_call(*numbers: int) -> int:
    """The Pythons of conda and uv may lack the functions for these two."""
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, numbers))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def watch(raylet: int) -> "subprocess.Popen[bytes]":
    if sys.platform != "linux":
        raise OSError("only Linux has pidfds")
    children = [
        int(pid)
        for listing in Path(f"/proc/{raylet}/task").glob("*/children")
        for pid in listing.read_text().split()
    ]
    # Unlike a pid, a pidfd can never come to name another process.
    fds = [_system_call(_PIDFD_OPEN, pid, 0) for pid in (raylet, *children)]
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *map(str, fds)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=fds,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
    finally:
        for fd in fds:
            os.close(fd)


def _reap(raylet: int, *children: int) -> None:
    ending = select.poll()
    ending.register(raylet, select.POLLIN)
    ending.poll()
    for child in children:
        with suppress(ProcessLookupError):
            _system_call(_PIDFD_SEND_SIGNAL, child, signal.SIGKILL, 0, 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which a whole job may get
    _reap(*map(int, sys.argv[1:]))
