"""Looking for a moment before sleeping, since waking a core takes tens of microseconds."""

from collections.abc import Callable
from os import sched_yield
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_SECONDS = 0.0003
_SHORTEST_REST, _LONGEST_REST = 0.001, 0.1
_SOON = 0.01  # Ray's own threads take the core less often than this


class Spinner:
    """Rests when looking is in vain, and longer each time that soon happens again.

    It may then do harm. Yielding to a busy rival costs a whole time slice, where a sleeper would be
    woken at once. And two virtual cores may share a real one, so that it slows what it waits for.
    """

    def __init__(self) -> None:
        self._resumes = 0.0
        self._rest = _SHORTEST_REST
        self._has_missed = False

    def find(self, look: Callable[[], T]) -> T | None:
        """What `look` gives, if that is anything within the moment."""
        now = monotonic()
        if now < self._resumes:
            return None
        deadline = now + _SECONDS
        while now < deadline:
            if found := look():
                self._has_missed = False
                return found
            sched_yield()
            now = monotonic()
        if self._has_missed or now > deadline + _SECONDS:
            is_again = deadline < self._resumes + _SOON
            self._rest = min(4 * self._rest, _LONGEST_REST) if is_again else _SHORTEST_REST
            self._resumes = now + self._rest
        self._has_missed = True
        return None
