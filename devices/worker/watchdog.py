"""Noticing a call that takes long, and saying what each of its devices is doing."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from oarlock.devices.base.errors import StuckError
from oarlock.devices.base.place import Place

FIRST_WARNING_SECONDS = 60.0
_ANSWER_SECONDS = 1.0
_SILENT = True, "does not answer: it is stopped, or in a call that holds Python's lock"

Activity = tuple[bool, str]  # whether a device is busy, as against waiting; and with what


@dataclass
class _Watch:
    since: float
    rung: float | None = None


class Watchdog:
    """It times each program's oldest call from when it first sees it, and so costs a call nothing.

    Each warning doubles the time until a program's next, so steps that are merely long get few.
    """

    def __init__(self, places: Sequence[Place], ring: Callable[[int], None]) -> None:
        self._places, self._ring = places, ring
        self.deadlines: dict[int | None, float] = {}  # by program
        self.suspects: set[int] = set()  # the ranks that were busy when a deadline passed
        self.answers: dict[int, Activity] = {}
        self._warnings: defaultdict[int | None, int] = defaultdict(int)
        self._watches: dict[int, _Watch] = {}

    def overdue(
        self, oldest: Mapping[int | None, tuple[int, Collection[int]]]
    ) -> dict[int, StuckError]:
        """Takes each program's oldest call with its ranks, and gives the calls to be given up."""
        now, errors = monotonic(), {}
        self._watches = {n: self._watches.get(n) or _Watch(now) for n, _ in oldest.values()}
        for program, (call, ranks) in oldest.items():
            watch, deadline = self._watches[call], self.deadlines.get(program, math.inf)
            taken = now - watch.since
            if watch.rung is None:
                if taken >= min(deadline, FIRST_WARNING_SECONDS * 2 ** self._warnings[program]):
                    watch.rung = now
                    for rank in ranks:
                        self.answers.pop(rank, None)
                        self._ring(rank)
            elif self.answers.keys() >= {*ranks} or now - watch.rung >= _ANSWER_SECONDS:
                answers = {rank: self.answers.get(rank, _SILENT) for rank in ranks}
                if taken >= deadline:
                    errors[call] = self.give_up(deadline, answers)
                else:
                    watch.rung = None
                    self._warnings[program] += 1
                    problem = f"a call has taken {taken:.0f} s so far"
                    logging.getLogger("oarlock").warning("%s", self._report(problem, answers))
        return errors

    def forget(self, program: int) -> None:
        self.deadlines.pop(program, None)
        self._warnings.pop(program, None)

    def give_up(self, deadline: float, answers: Mapping[int, Activity]) -> StuckError:
        self.suspects |= {rank for rank, (is_busy, _) in answers.items() if is_busy}
        return self._report(f"a call has passed its deadline of {deadline:g} s", answers)

    def _report(self, problem: str, answers: Mapping[int, Activity]) -> StuckError:
        return StuckError(problem, {self._places[r].name: answers[r][1] for r in answers})
