"""Channels: how the driver and the devices talk."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.devices.base.values import Array
from oarlock.devices.transport.wire import Message


class Channel(ABC):
    """One process's end of all its edges. Messages between two ends arrive in order."""

    # While set, `send` may keep a message for `flush` or `receive`, so that several go as one.
    is_corked = False

    @abstractmethod
    def send(self, to: int, kind: int, call: int, tag: Any, values: Sequence[Any] = ()) -> None:
        """Never blocks. The values may be overwritten afterwards; the dead receive nothing."""

    @abstractmethod
    def wait(self, timeout: float | None, eagerly: bool = False) -> None:
        """Sleep until messages may have come; `eagerly` if one is due. Safe beside `send`."""

    @abstractmethod
    def receive(self) -> list[Message]:
        """The messages that have arrived."""

    def flush(self) -> None:  # noqa: B027
        """Send what was kept back."""

    def buffer(self, to: int, shape: tuple[int, ...], dtype: Any, nbytes: int) -> Array:
        """An array to compute into, which `send` may then deliver without a copy."""
        return np.empty(shape, dtype)

    @abstractmethod
    def shares_memory_with(self, rank: int) -> bool: ...

    def ring(self, rank: int) -> None:  # noqa: B027
        """Have a device send its STATUS, even from the middle of an op."""

    def trim(self) -> None:  # noqa: B027
        """Give back memory that has lain idle."""

    def close(self) -> None:  # noqa: B027
        """Release what the operating system gave."""
