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

from oarlock.devices.base import limits
from oarlock.devices.base.values import Array
from oarlock.devices.transport.edges import memfd
from oarlock.devices.transport.edges.arena import Arena, EdgeMemoryError, SharedMap
from oarlock.devices.transport.wire import SMALL_BYTES

# A block starts with a byte that is set while the receiver holds it, and one that is set once
# it has freed its pages. The rest of the header keeps the payload on a cache line of its own.
_HEADER = 64
_FIRST_SIZE = 1 << 26  # of the file, in which only the pages in use take memory
_NAME = "oarlock-pool"

Where = tuple[int, int]  # the sender's descriptor of the memfd, and where a block starts in it


def open_peer_file(pid: int, fd: int, target: str, flags: int) -> int:
    path = f"/proc/{pid}/fd/{fd:d}"
    # In another PID namespace, or once the peer is dead, the path may name someone else's file.
    if not os.readlink(path).startswith(target):
        raise FileNotFoundError(f"{path} is not {target}")
    return os.open(path, flags)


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

    small_bytes = SMALL_BYTES

    def __init__(self, edge: str) -> None:
        self._edge = edge
        self.bytes_sent = 0
        self._fd = -1  # until something large is sent
        self._map: Any = b""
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

    def publish(self, array: Array) -> Where:
        """Hand the receiver a block that holds `array`."""
        block = self._unsent.pop(id(array), None)
        if block is None or block.array() is not array:
            block = self._free_block(array.nbytes)
            ndarray(array.shape, array.dtype, self._map, block.start + _HEADER)[...] = array
        self._map[block.start] = 1
        self.bytes_sent += array.nbytes
        return self._fd, block.start

    def withdraw(self, where: Where) -> None:
        self._map[where[1]] = 0

    def _free_block(self, nbytes: int) -> _Block:
        power = (nbytes + _HEADER).bit_length()
        try:
            # Always from the front, so that few blocks stay warm and the rest can be trimmed.
            for block in self._blocks[power]:
                if not (block.backed and self._map[block.start]) and block.array() is None:
                    break
            else:
                limits.MESSAGE_BYTES.check(nbytes)
                block = self._new_block(power)
            if block.backed < nbytes or self._map[block.start + 1]:
                # Fails cleanly where a write to an unbacked page would die of SIGBUS.
                os.posix_fallocate(self._fd, block.start, nbytes + _HEADER)
                block.backed, self._map[block.start + 1] = nbytes, 0
        except OSError as error:
            problem = f"no shared memory for {nbytes} bytes on {self._edge}: {error}"
            raise EdgeMemoryError(problem) from error
        block.used = True
        return block

    def _new_block(self, power: int) -> _Block:
        block, end = _Block(self._end), self._end + _size(power)
        if self._fd < 0:
            self._fd = memfd.create(_NAME)
        if end > len(self._map):
            os.ftruncate(self._fd, max(2 * end, _FIRST_SIZE))
            self._map = mmap.mmap(self._fd, 0)  # arrays keep the old map alive
        self._end = end
        self._blocks[power].append(block)
        return block

    def trim(self) -> None:
        """Free the pages of the blocks that have not been used since the last trim."""
        has_stayed = False
        for power, blocks in self._blocks.items():
            for block in blocks:
                if block.backed and not block.used and self._is_free(block):
                    if _punch(self._map, block.start, _size(power)):
                        block.backed = 0
                    else:
                        has_stayed = True
                block.used = False
        if has_stayed:
            self._cut_tail()

    def _is_free(self, block: _Block) -> bool:
        return not (block.backed and self._map[block.start]) and block.array() is None

    def _cut_tail(self) -> None:
        """A file that can have no holes can still lose what follows its last held block."""
        blocks = [(block, _size(power)) for power, own in self._blocks.items() for block in own]
        end = max((b.start + size for b, size in blocks if not self._is_free(b)), default=0)
        os.ftruncate(self._fd, end)
        os.ftruncate(self._fd, len(self._map))
        for block, _ in blocks:
            block.backed *= block.start < end

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


def _size(power: int) -> int:
    return max(1 << power, mmap.PAGESIZE)


def _punch(memory: mmap.mmap, start: int, size: int) -> bool:
    """Free pages in the middle of a file. Some kernels, such as gVisor's, cannot."""
    try:
        memory.madvise(mmap.MADV_REMOVE, start, size)
    except (AttributeError, OSError):
        return False
    return True


class PoolReader:
    """The receiver's side. A block goes back to the sender when the last view of it dies."""

    def __init__(self, pid: int, edge: str) -> None:
        self._pid = pid
        self.arena = Arena(edge)
        self._fd = -1  # until something large arrives
        self._read_only = memoryview(b"")
        self._leases: dict[int, weakref.ref[Array]] = {}

    def _remap(self, fd: int) -> None:
        if self._fd < 0:
            self._fd = open_peer_file(self._pid, fd, f"/memfd:{_NAME}", os.O_RDWR)
        self._map = SharedMap(self._fd, 0)
        self._map.arena = self.arena
        self._read_only = memoryview(self._map).toreadonly()

    def array(self, where: Where, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        fd, start = where
        try:
            array = ndarray(shape, dtype, self._read_only, start + _HEADER)
        except TypeError:  # the block lies past our map
            self._remap(fd)
            array = ndarray(shape, dtype, self._read_only, start + _HEADER)
        # NumPy makes every view of this array refer to it, since its base is no array.
        self._leases[start] = weakref.ref(array, partial(_release, self._map, start))
        return array

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._leases.clear()


def _release(memory: mmap.mmap, start: int, _dead: object) -> None:
    memory[start] = 0


def discard(array: Any) -> None:
    """Free the shared pages of an array that has been read for the last time, and was a one-off."""
    memory: Any = array.base if type(array) is ndarray else None
    if type(memory) is not SharedMap:
        return
    start = array.ctypes.data - np.frombuffer(memory, np.uint8).ctypes.data - _HEADER
    if (pages := array.nbytes // mmap.PAGESIZE - 1) > 0:  # the first holds the header
        memory[start + 1] = 1
        _punch(memory, start + mmap.PAGESIZE, pages * mmap.PAGESIZE)
