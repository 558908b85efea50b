"""The array back end of a CPU device, and the interface that `cuda` gives a GPU."""

from typing import Any

import numpy as np


class Backend:
    """NumPy: kernels finish before they return, and the device's memory is the host's."""

    xp: Any = np
    on_host = True

    def to_device(self, value: Any) -> Any:
        """A received value, as kernels take it."""
        return value

    def to_host(self, values: list[Any]) -> list[Any]:
        """Values to be sent, once the kernels that produce them have run."""
        return values
