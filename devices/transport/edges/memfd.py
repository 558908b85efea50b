"""A file in memory, on any Python. Those of conda and uv may lack `os.memfd_create`."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create(name: str) -> int:
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
