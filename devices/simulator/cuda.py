"""What a simulated GPU has in place of `cupy.cuda`. An object is its own address."""

import itertools
import types
import weakref
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.simulator import streams
from oarlock.devices.simulator.streams import Device, Event, Stream, get_current_stream

__all__ = ["Device", "Event", "Stream", "get_current_stream"]

_numbers = itertools.count()
_exported: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


class Memory(streams.Memory):
    """Outside the pool, and so never handed out again."""

    def __init__(self, size: int) -> None:
        self.values, self.uses, self.last_life = np.empty(size, np.uint8), [], []

    @property
    def ptr(self) -> "Memory":
        return self

    def __del__(self) -> None:
        pass


class MemoryPointer(NamedTuple):
    mem: Memory
    offset: int


def UnownedMemory(ptr: Memory, size: int, owner: object, device_id: int) -> Memory:
    return ptr


def alloc_pinned_memory(size: int) -> bytearray:
    return bytearray(size)


def _export(item: Memory | Event) -> bytes:
    if isinstance(item, Event) and not item.is_shareable:
        raise RuntimeError("cudaErrorInvalidResourceHandle")
    handle = next(_numbers).to_bytes(64)
    _exported[handle] = item
    return handle


def _open(handle: bytes) -> Any:
    if handle not in _exported:
        raise RuntimeError("cudaErrorInvalidValue")
    return _exported[handle]


runtime = types.SimpleNamespace(
    deviceSynchronize=Device().synchronize,
    streamWaitEvent=Stream.wait_event,
    ipcGetMemHandle=_export,
    ipcGetEventHandle=_export,
    ipcOpenMemHandle=_open,
    ipcOpenEventHandle=_open,
    ipcCloseMemHandle=lambda memory: None,
    eventDestroy=lambda event: None,
)
