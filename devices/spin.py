"""Looking for a moment before sleeping, since waking a core takes tens of microseconds."""

import os
import select
from time import monotonic

_SECONDS = 0.0003
_SHORTEST_REST, _LONGEST_REST = 0.001, 0.1
_SOON = 0.01  # Ray's own threads take the core less often than this


class Spinner:
    """Rests after losing its core, and longer each time that soon happens again.

    Yielding to a busy rival costs a whole time slice, where a sleeper would be woken at once.
    """

    def __init__(self) -> None:
        self._resumes = 0.0
        self._rest = _SHORTEST_REST

    def sees(self, poll: "select.poll") -> bool:
        """Whether something became ready within the moment."""
        now = monotonic()
        if now < self._resumes:
            return False
        deadline = now + _SECONDS
        while now < deadline:
            if poll.poll(0):
                return True
            os.sched_yield()
            now = monotonic()
        if now > deadline + _SECONDS:
            is_crowded = deadline < self._resumes + _SOON
            self._rest = min(4 * self._rest, _LONGEST_REST) if is_crowded else _SHORTEST_REST
            self._resumes = now + self._rest
        return False
