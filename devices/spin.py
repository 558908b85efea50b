"""Looking for a moment before sleeping, since waking a core takes tens of microseconds."""

import select
from os import sched_yield
from time import monotonic

_SECONDS = 0.0003
_SHORTEST_REST, _LONGEST_REST = 0.001, 0.1
_SOON = 0.01  # Ray's own threads take the core less often than this


class Spinner:
    """Rests when looking does harm, and longer each time that soon happens again.

    Yielding to a busy rival costs a whole time slice, where a sleeper would be woken at once. And
    two virtual cores may share a real one: then what is awaited comes just after the looking ends.
    """

    def __init__(self) -> None:
        self._resumes = 0.0
        self._rest = _SHORTEST_REST

    def wait(self, poll: "select.poll", milliseconds: float | None) -> None:
        now = monotonic()
        if now < self._resumes:
            poll.poll(milliseconds)
            return
        deadline = now + _SECONDS
        while now < deadline:
            if poll.poll(0):
                return
            sched_yield()
            now = monotonic()
        if now < deadline + _SECONDS:
            poll.poll(milliseconds)
            if (now := monotonic()) > deadline + _SECONDS / 2:
                return
        is_crowded = deadline < self._resumes + _SOON
        self._rest = min(4 * self._rest, _LONGEST_REST) if is_crowded else _SHORTEST_REST
        self._resumes = now + self._rest
