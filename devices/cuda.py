"""The CuPy back end: one stream a device, and events to learn when its work is done."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.devices.backend import Backend
from oarlock.devices.errors import OarlockError
from oarlock.devices.plan import Variables
from oarlock.devices.values import Array, map_arrays


def _imported_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise OarlockError(
            f"a GPU device needs CuPy ({error}): install Oarlock with its extra cuda12 or "
            "cuda13, whichever matches the driver"
        ) from None
    return cupy


class CudaBackend(Backend):
    """Kernels are only queued, so the host runs ahead until a value has to enter or leave.

    Uploads, kernels and downloads share the device's stream. That orders them, and lets CuPy's
    pool reuse a freed buffer at once.
    """

    on_host = False

    def __init__(self, cupy: Any = None) -> None:
        """The simulator passes what it has in place of CuPy."""
        cupy = cupy or _imported_cupy()
        self.xp = cupy
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self._downloaded = cupy.cuda.Event(block=True, disable_timing=True)
        self.clock = self._time_when_done

    def _time_when_done(self) -> float:
        self._stream.synchronize()
        return time.monotonic()

    def capacity(self) -> int:
        return int(self.xp.cuda.Device().mem_info[1])

    def peak_memory(self) -> int:
        """The pool keeps what it has once needed."""
        return int(self.xp.get_default_memory_pool().total_bytes())

    def reset_peak_memory(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    def arrived(self, values: list[Any]) -> list[Any]:
        return [*map(self.to_device, super().arrived(values))]

    def to_device(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = np.asarray(value)
        return map_arrays(self._upload, value)

    def _upload(self, array: Array) -> Array:
        # Blocking, since the source is the channel's memory, which its sender will write again.
        return self.xp.asarray(array, blocking=True) if array.dtype.kind in "biufc" else array

    def segment(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(micro: Variables, main: Variables) -> Any:
            try:
                return function(micro, main)
            finally:
                if self.xp.cuda.get_current_stream() != self._stream:  # an op has left its own
                    self.xp.cuda.Device().synchronize()
                    self._stream.use()

        return run

    def to_host(self, values: list[Any]) -> list[Any]:
        on_host = [map_arrays(self._download, value) for value in values]
        self._downloaded.record(self._stream)
        self._downloaded.synchronize()
        return on_host

    def _download(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array
        return array.get(stream=self._stream, blocking=False)
