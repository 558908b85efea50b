"""The copies that a device writes from while training goes on."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.checkpoints.room import Room
from oarlock.devices.base.values import Array, on_host

STAGING = "@staging"  # its name in a device's main scope


class Staging:
    """Keeps their memory for the next save, since fresh pages cost far more than the copying."""

    def __init__(self) -> None:
        self._spare: list[bytearray] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("the memory for saves",)

    def copier(self) -> Callable[[Array], Array]:
        """For one save. It raises MemoryError if there is no room."""
        room, by_size = Room(), defaultdict[int, list[bytearray]](list)
        while self._spare:
            buffer = self._spare.pop()
            by_size[len(buffer)].append(buffer)

        def copy(array: Array) -> Array:
            spare = by_size[array.nbytes]
            if not spare and not room.has(array.nbytes):
                raise MemoryError
            if not isinstance(array, np.ndarray):
                return on_host(array)
            if array.dtype.hasobject:
                return array.copy()
            buffer = spare.pop() if spare else bytearray(array.nbytes)
            made: Array = np.ndarray(array.shape, array.dtype, buffer)
            made[...] = array
            weakref.finalize(made, self._spare.append, buffer)
            return made

        return copy
