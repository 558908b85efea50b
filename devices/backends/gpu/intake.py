"""A copy stream, on which values come in while the compute stream goes on with earlier work."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from oarlock.devices.base.values import Array

_DEPTH = 4  # copies that may be ahead of the kernels that read them
_MOST_BYTES = 1 << 28


class Landing(NamedTuple):
    array: Array  # in the copy stream's memory
    done: Any  # an event


class Intake:
    """CuPy's pool gives freed memory straight back to the stream that it was taken on.

    So kernels get a copy of their own, and what landed is kept until the stream has awaited that.
    """

    def __init__(self, cupy: Any, compute: Any) -> None:
        self._cupy, self._compute = cupy, compute
        self._taken: deque[tuple[Array, Any]] = deque()  # each with the event of its last reader

    @cached_property
    def stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def land(self, fetch: Callable[[], Array]) -> Landing:
        with self.stream:
            return Landing(fetch(), self.stream.record())

    def take(self, landing: Landing, copy: Callable[[Array], Any]) -> Any:
        """What `copy` makes of it on the compute stream."""
        self._compute.wait_event(landing.done)
        try:
            return copy(landing.array)
        finally:
            taken = self._taken
            taken.append((landing.array, self._compute.record()))
            while len(taken) > _DEPTH or sum(array.nbytes for array, _ in taken) > _MOST_BYTES:
                self.stream.wait_event(taken[0][1])
                taken.popleft()
