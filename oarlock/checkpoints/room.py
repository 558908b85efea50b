"""Whether a process can afford to hold a second version of its weights for a while."""

from oarlock.devices.base import machine

_UNCHECKED_BYTES = 1 << 24  # since a look takes longer than copying a small array


class Room:
    """Half of the memory that is free now. The devices of a node all draw on the same."""

    def __init__(self) -> None:
        self._floor, self._unchecked = machine.free_memory() // 2, 0

    def has(self, nbytes: int) -> bool:
        """For one more array, which the caller fills at once."""
        if self._unchecked + nbytes < min(_UNCHECKED_BYTES, self._floor):
            self._unchecked += nbytes
        elif machine.free_memory() - nbytes < self._floor:
            return False
        else:
            self._unchecked = 0
        return True
