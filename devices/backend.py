"""The array back end of a CPU device, and the interface that `cuda` gives a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.devices.channel import Pickled, opened


class Backend:
    """NumPy: kernels finish before they return, and the device's memory is the host's."""

    xp: Any = np
    on_host = True

    def arrived(self, value: Any) -> Any:
        """A value from a message, as kernels take it."""
        return opened(value) if type(value) is Pickled else value

    def to_device(self, value: Any) -> Any:
        return value

    def segment(self, function: Callable[..., None]) -> Callable[..., None]:
        """A segment's function, as the worker calls it."""
        return function

    def to_host(self, values: list[Any]) -> list[Any]:
        """Values to be sent, once the kernels that produce them have run."""
        return values
