"""The shared memory of one edge: a memfd that the sender grows and the receiver maps.

A memfd has no name in /dev/shm, so it needs no room there and ends with its last process.
"""

import mmap
import os
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from oarlock.devices.values import Array

# A block starts with a byte that is set while the receiver holds it. The rest of the header keeps
# the payload on a cache line of its own.
_HEADER = 64
_FIRST_SIZE = 1 << 26  # of the file, in which only the pages in use take memory


@dataclass(slots=True)
class _Block:
    start: int
    backed: int = 0  # how many of its bytes have memory behind them
    used: bool = True  # since the last trim
    view: weakref.ref[Array] | None = None  # the sender's array in it, which may outlive the send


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
        self._blocks: defaultdict[int, deque[_Block]] = defaultdict(deque)
        self._unsent: dict[int, _Block] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> Array:
        """An array to compute into, which `publish` will not copy."""
        block = self._free_block(nbytes)
        array = np.ndarray(shape, dtype, self._map, block.start + _HEADER)
        block.view = weakref.ref(array)
        self._unsent[id(array)] = block
        return array

    def publish(self, array: Array) -> int:
        """Hand the receiver a block that holds `array`, and return where the block starts."""
        block = self._unsent.pop(id(array), None)
        if block is None or block.view is None or block.view() is not array:
            block = self._free_block(array.nbytes)
            np.ndarray(array.shape, array.dtype, self._map, block.start + _HEADER)[...] = array
        self._map[block.start] = 1
        return block.start

    def withdraw(self, start: int) -> None:
        """Take back a block whose message was never sent."""
        self._map[start] = 0

    def _is_free(self, block: _Block) -> bool:
        if block.backed and self._map[block.start]:
            return False
        return block.view is None or block.view() is None

    def _free_block(self, nbytes: int) -> _Block:
        needed = nbytes + _HEADER
        size = max(1 << (needed - 1).bit_length(), mmap.PAGESIZE)
        blocks = self._blocks[size]
        for block in blocks:  # always from the front: few blocks stay warm, and the rest idle
            if self._is_free(block):
                break
        else:
            block = self._new_block(size)
            blocks.append(block)
        if block.backed < needed:
            # Fails cleanly where a write to an unbacked page would die of SIGBUS.
            os.posix_fallocate(self.fd, block.start, needed)
            block.backed = needed
        block.used = True
        return block

    def _new_block(self, size: int) -> _Block:
        if self._end + size > len(self._map):
            os.ftruncate(self.fd, 2 * (self._end + size))
            self._map = mmap.mmap(self.fd, 0)  # arrays keep the old map alive
        self._end += size
        return _Block(self._end - size)

    def trim(self) -> bool:
        """Free the pages of blocks unused since the last trim; say whether any are left."""
        holds_memory = False
        for size, blocks in self._blocks.items():
            for block in blocks:
                if block.backed and not block.used and self._is_free(block):
                    self._map.madvise(mmap.MADV_REMOVE, block.start, size)
                    block.backed = 0
                block.used = False
                holds_memory |= block.backed > 0
        return holds_memory

    def close(self) -> None:
        os.close(self.fd)


class PoolReader:
    """The receiver's side. A block goes back to the sender when the last view of it dies."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._remap()
        self._leases: dict[int, weakref.ref[Array]] = {}

    def _remap(self) -> None:
        self._map = mmap.mmap(self._fd, 0)
        self._read_only = memoryview(self._map).toreadonly()

    def array(self, start: int, shape: tuple[int, ...], dtype: str) -> Array:
        try:
            array = np.ndarray(shape, dtype, self._read_only, start + _HEADER)
        except TypeError:  # the file has grown past our map
            self._remap()
            array = np.ndarray(shape, dtype, self._read_only, start + _HEADER)
        # NumPy makes every view of this array refer to it, since its base is no array.
        self._leases[start] = weakref.ref(array, partial(_release, self._map, start))
        return array

    def close(self) -> None:
        os.close(self._fd)
        self._leases.clear()


def _release(memory: mmap.mmap, start: int, _dead: object) -> None:
    memory[start] = 0
