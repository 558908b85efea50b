"""Values between two GPUs of one node, by CUDA IPC. Only their description passes the hosts.

The sender copies a message's arrays into a slot, and records that it is filled. The receiver's copy
stream waits for that, empties the slot, and records that it is drained, which the sender's stream
waits for before it fills the slot again. A stream can only wait for a record that has been queued,
so each end tells the other by a message when it has queued one. Neither host waits.
"""

import io
import logging
import math
import pickle
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from oarlock.devices.backends.gpu.intake import Intake, Landing
from oarlock.devices.base.values import Array, array_module, is_array
from oarlock.devices.transport.wire import Shipment

_ALIGNMENT = 256
_LEAST_BYTES = 1 << 21  # CUDA packs smaller allocations together, and exports all of them
_MOST_BYTES = 1 << 30  # of all slots for one peer

Part = tuple[int, tuple[int, ...], np.dtype[Any]]  # of a slot: an array's start, shape and dtype


def _bytes_in(cupy: Any, memory: Any, size: int) -> Array:
    return cupy.ndarray((size,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))


def _view(block: Array, part: Part) -> Array:
    start, shape, dtype = part
    return block[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def _shared_event(cupy: Any) -> tuple[Any, bytes]:
    event = cupy.cuda.Event(disable_timing=True, interprocess=True)
    return event, cupy.cuda.runtime.ipcGetEventHandle(event.ptr)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values with a Part in place of each array that is on the GPU."""

    def __init__(self) -> None:
        self.data = io.BytesIO()
        self.arrays: list[tuple[Array, Part]] = []
        self.extent = 0
        super().__init__(self.data)

    def persistent_id(self, value: Any) -> Part | None:
        if array_module(value) is np or not is_array(value):
            return None
        part = self.extent, value.shape, value.dtype
        self.arrays.append((value, part))
        self.extent += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        return part


class _Unpacker(pickle.Unpickler):
    def __init__(self, cupy: Any, data: bytes, block: Array) -> None:
        super().__init__(io.BytesIO(data))
        self._cupy, self._block = cupy, block

    def persistent_load(self, part: Part) -> Array:
        return _view(self._block, part).copy() if all(part[1]) else self._cupy.empty(*part[1:])


@dataclass
class _Slot:
    block: Array
    filled: Any
    handles: tuple[bytes, bytes]  # of those two
    drained: int = 0  # the receiver's event, once that is known


class Sender:
    """It ships nothing until the peer has drained a trial slot, and so shown that it can."""

    def __init__(self, cupy: Any, compute: Any) -> None:
        self._cupy, self._compute = cupy, compute
        self._slots: list[_Slot] = []
        self._free: defaultdict[int, deque[int]] = defaultdict(deque)  # their numbers, by size
        self._is_proven = False

    def trial(self) -> Shipment | None:
        return self._fill(_Packer())

    def ship(self, values: list[Any]) -> Shipment | None:
        """None if they must go through the host."""
        if not self._is_proven:
            return None
        packer = _Packer()
        try:
            packer.dump(values)
        except (TypeError, pickle.PicklingError):  # which the other way will report
            return None
        return self._fill(packer) if packer.extent else None

    def _fill(self, packer: _Packer) -> Shipment | None:
        size = max(_LEAST_BYTES, 1 << (packer.extent - 1).bit_length())
        free = self._free[size]
        if not (free or self._grow(size)):
            return None
        slot = self._slots[free[0]]
        if slot.drained:
            self._cupy.cuda.runtime.streamWaitEvent(self._compute.ptr, slot.drained)
        # On the compute stream, so that its next kernel may overwrite or free the arrays.
        for array, part in packer.arrays:
            if array.size:
                self._cupy.copyto(_view(slot.block, part), array)
        slot.filled.record(self._compute)
        nbytes, data = sum(array.nbytes for array, _ in packer.arrays), packer.data.getvalue()
        return Shipment(free.popleft(), size, *slot.handles, packer.extent, nbytes, data)

    def _grow(self, size: int) -> bool:
        if size + sum(slot.block.nbytes for slot in self._slots) > _MOST_BYTES:
            return False
        cuda = self._cupy.cuda
        try:
            memory = cuda.Memory(size)  # a handle stands for a whole allocation, so not the pool's
            filled, handle = _shared_event(self._cupy)
            handles = cuda.runtime.ipcGetMemHandle(memory.ptr), handle
        except (MemoryError, RuntimeError):  # no room, or a system without IPC
            return False
        self._free[size].append(len(self._slots))
        self._slots.append(_Slot(_bytes_in(self._cupy, memory, size), filled, handles))
        return True

    def take_back(self, number: int, drained: bytes) -> None:
        slot = self._slots[number]
        try:
            slot.drained = slot.drained or self._cupy.cuda.runtime.ipcOpenEventHandle(drained)
        except RuntimeError:  # so it can never be filled again
            return
        self._free[slot.block.nbytes].append(number)
        self._is_proven = True

    def close(self) -> None:
        for slot in self._slots:
            if slot.drained:
                with suppress(RuntimeError):  # the peer may be dead
                    self._cupy.cuda.runtime.eventDestroy(slot.drained)


class _OpenSlot(NamedTuple):
    address: int
    block: Array
    filled: int
    drained: Any
    handle: bytes  # of that


class Receiver:
    def __init__(self, cupy: Any, compute: Any, give_back: Callable[[int, bytes], None]) -> None:
        self._cupy, self._give_back = cupy, give_back
        self._intake = Intake(cupy, compute)
        self._slots: dict[int, _OpenSlot] = {}

    def answer_trial(self, shipment: Shipment, edge: str) -> None:
        try:
            self._land(shipment._replace(extent=_ALIGNMENT))
        except (MemoryError, RuntimeError) as error:
            logging.getLogger("oarlock").warning("%s goes through the host: %s", edge, error)

    def receive(self, shipment: Shipment) -> Callable[[], list[Any]]:
        """Start to copy. The function gives the values when they are needed, or raises."""
        landed: Landing | Exception
        try:
            landed = self._land(shipment)
        except (MemoryError, RuntimeError) as error:
            landed = error

        def values() -> list[Any]:
            if isinstance(landed, Exception):
                raise landed
            found: list[Any] = self._intake.take(
                landed, lambda block: _Unpacker(self._cupy, shipment.data, block).load()
            )
            return found

        return values

    def _land(self, shipment: Shipment) -> Landing:
        slot, stream = self._slots.get(shipment.slot) or self._open(shipment), self._intake.stream
        self._cupy.cuda.runtime.streamWaitEvent(stream.ptr, slot.filled)
        try:
            return self._intake.land(slot.block[: shipment.extent].copy)
        finally:
            slot.drained.record(stream)
            self._give_back(shipment.slot, slot.handle)

    def _open(self, shipment: Shipment) -> _OpenSlot:
        cuda = self._cupy.cuda
        address = cuda.runtime.ipcOpenMemHandle(shipment.memory)
        # Called our own card's, which can read it wherever it lies. That one may be hidden from us.
        memory = cuda.UnownedMemory(address, shipment.size, None, cuda.Device().id)
        block = _bytes_in(self._cupy, memory, shipment.size)
        filled = cuda.runtime.ipcOpenEventHandle(shipment.filled)
        self._slots[shipment.slot] = _OpenSlot(address, block, filled, *_shared_event(self._cupy))
        return self._slots[shipment.slot]

    def close(self) -> None:
        for slot in self._slots.values():
            with suppress(RuntimeError):  # the peer may be dead
                slot.drained.synchronize()
                self._cupy.cuda.runtime.ipcCloseMemHandle(slot.address)
                self._cupy.cuda.runtime.eventDestroy(slot.filled)
