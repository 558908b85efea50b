"""Looking for a moment before sleeping, since waking a core takes tens of microseconds."""

from collections.abc import Callable
from os import sched_yield
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_SECONDS = 0.0003
_SPARE_SECONDS = 0.002  # where every process has a core to itself
_SHORTEST_REST, _LONGEST_REST = 0.001, 0.1
_SOON = 0.01  # Ray's own threads take the core less often than this


class Spinner:
    """Rests after losing its core, and longer each time that soon happens again.

    Yielding to a busy rival costs a whole time slice, where a sleeper would be woken at once.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._resumes = 0.0
        self._rest = _SHORTEST_REST

    def find(self, look: Callable[[], T]) -> T | None:
        """What `look` gives, if that is anything within the moment."""
        now = monotonic()
        if now < self._resumes:
            return None
        deadline = now + self._seconds
        while now < deadline:
            if found := look():
                return found
            sched_yield()
            now = monotonic()
        if now > deadline + _SECONDS:
            is_crowded = deadline < self._resumes + _SOON
            self._rest = min(4 * self._rest, _LONGEST_REST) if is_crowded else _SHORTEST_REST
            self._resumes = now + self._rest
        return None


def spinner_for(cores: float, devices: int) -> Spinner | None:
    """For a process on a node with so many of each. The driver needs a core only between calls."""
    is_spare = cores >= devices + 1
    return Spinner(_SPARE_SECONDS if is_spare else _SECONDS) if cores >= devices else None
