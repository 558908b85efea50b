"""The shared memory of one edge: a memfd that the sender grows and the receiver maps.

A memfd has no name in /dev/shm, so it needs no room there and ends with its last process.
"""

import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from oarlock.devices.values import Array

# A block starts with a byte that is set while the receiver holds it. The rest of the header keeps
# the payload on a cache line of its own.
_HEADER = 64
_FIRST_SIZE = 1 << 26  # of the file, in which only the pages in use take memory


def _no_array() -> None:
    """Like a weak reference to an array that is gone."""


@dataclass(slots=True)
class _Block:
    start: int
    backed: int = 0  # how many bytes of payload have memory behind them
    used: bool = True  # since the last trim
    array: Callable[[], Array] = _no_array  # the sender's array in it, which may outlive the send


class Pool:
    """The sender's side. Blocks come in powers of two, and one that is held is never reused."""

    def __init__(self, name: str) -> None:
        self.fd = os.memfd_create(name)
        try:
            os.ftruncate(self.fd, _FIRST_SIZE)
            self._map = mmap.mmap(self.fd, 0)
        except OSError:
            self.close()
            raise
        self._end = 0
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)  # by log2 of their size
        self._unsent: dict[int, _Block] = {}  # by the id of their array

    def empty(self, shape: tuple[int, ...], dtype: Any, nbytes: int) -> Array:
        """An array to compute into, which `publish` will not copy."""
        block = self._free_block(nbytes)
        array = ndarray(shape, dtype, self._map, block.start + _HEADER)
        block.array = weakref.ref(array)
        self._unsent[id(array)] = block
        return array

    def publish(self, array: Array) -> int:
        """Hand the receiver a block that holds `array`, and return where the block starts."""
        block = self._unsent.pop(id(array), None)
        if block is None or block.array() is not array:
            block = self._free_block(array.nbytes)
            ndarray(array.shape, array.dtype, self._map, block.start + _HEADER)[...] = array
        self._map[block.start] = 1
        return block.start

    def withdraw(self, start: int) -> None:
        """Take back a block whose message was never sent."""
        self._map[start] = 0

    def _free_block(self, nbytes: int) -> _Block:
        power = (nbytes + _HEADER).bit_length()
        # Always from the front, so that few blocks stay warm and the rest can be trimmed.
        for block in self._blocks[power]:
            if not (block.backed and self._map[block.start]) and block.array() is None:
                break
        else:
            block = self._new_block(power)
        if block.backed < nbytes:
            # Fails cleanly where a write to an unbacked page would die of SIGBUS.
            os.posix_fallocate(self.fd, block.start, nbytes + _HEADER)
            block.backed = nbytes
        block.used = True
        return block

    def _new_block(self, power: int) -> _Block:
        block, end = _Block(self._end), self._end + _size(power)
        if end > len(self._map):
            os.ftruncate(self.fd, 2 * end)
            self._map = mmap.mmap(self.fd, 0)  # arrays keep the old map alive
        self._end = end
        self._blocks[power].append(block)
        return block

    def trim(self) -> bool:
        """Free the pages of blocks unused since the last trim; say whether any are left."""
        holds_memory = False
        for power, blocks in self._blocks.items():
            for block in blocks:
                is_idle = block.backed and not block.used and block.array() is None
                if is_idle and not self._map[block.start]:
                    self._map.madvise(mmap.MADV_REMOVE, block.start, _size(power))
                    block.backed = 0
                block.used = False
                holds_memory |= block.backed > 0
        return holds_memory

    def close(self) -> None:
        os.close(self.fd)


def _size(power: int) -> int:
    return max(1 << power, mmap.PAGESIZE)


class PoolReader:
    """The receiver's side. A block goes back to the sender when the last view of it dies."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._remap()
        self._leases: dict[int, weakref.ref[Array]] = {}

    def _remap(self) -> None:
        self._map = mmap.mmap(self._fd, 0)
        self._read_only = memoryview(self._map).toreadonly()

    def array(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        try:
            array = ndarray(shape, dtype, self._read_only, start + _HEADER)
        except TypeError:  # the file has grown past our map
            self._remap()
            array = ndarray(shape, dtype, self._read_only, start + _HEADER)
        # NumPy makes every view of this array refer to it, since its base is no array.
        self._leases[start] = weakref.ref(array, partial(_release, self._map, start))
        return array

    def close(self) -> None:
        os.close(self._fd)
        self._leases.clear()


def _release(memory: mmap.mmap, start: int, _dead: object) -> None:
    memory[start] = 0
