"""Private memory for what a socket sends or receives. Fresh pages would cost more than the copy."""

import mmap
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from oarlock.devices.edges.pool import EdgeMemoryError
from oarlock.devices.values import Array


class _Memory(mmap.mmap):
    """Tells an arena's arrays from all others."""


def adopted(array: Array) -> Array | None:
    """An array that has arrived, made writable, unless it lies in shared memory or in a frame."""
    block = array.base
    if type(getattr(block, "base", None)) is not _Memory:
        return None
    block.flags.writeable = array.flags.writeable = True
    return array


@dataclass(slots=True)
class _Block:
    memory: mmap.mmap
    array: "weakref.ref[Array]"  # to which NumPy makes every view refer
    used: bool = True  # since the last trim


class Arena:
    """Blocks come in powers of two, and one is reused once the last view of it has died."""

    def __init__(self, edge: str) -> None:
        self._edge = edge
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)  # by log2 of their size
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: Any, nbytes: int) -> Array:
        power = nbytes.bit_length()
        with self._lock:
            for block in self._blocks[power]:
                if block.array() is None:
                    array = ndarray(shape, dtype, block.memory)
                    block.array, block.used = weakref.ref(array), True
                    return array
            try:
                memory = _Memory(-1, 1 << power, mmap.MAP_PRIVATE)
            except OSError as error:
                problem = f"no memory for {nbytes} bytes on {self._edge}: {error}"
                raise EdgeMemoryError(problem) from error
            with suppress(AttributeError, OSError):  # as NumPy does for its own large arrays
                memory.madvise(mmap.MADV_HUGEPAGE)
            array = ndarray(shape, dtype, memory)
            self._blocks[power].append(_Block(memory, weakref.ref(array)))
            return array

    def trim(self) -> None:
        """Drop the blocks that have not been used since the last trim."""
        with self._lock:
            for blocks in self._blocks.values():
                blocks[:] = [block for block in blocks if block.used or block.array() is not None]
                for block in blocks:
                    block.used = False
