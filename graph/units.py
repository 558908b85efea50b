"""One order for all that a replica runs, in which each unit follows all that it waits for."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from oarlock.devices.errors import ScheduleError
from oarlock.graph.lower import Lowered
from oarlock.graph.ordering import in_order
from oarlock.graph.schedule import Action, Schedule, timetable
from oarlock.graph.segments import Segment


class Unit(NamedTuple):
    """What is scheduled: one segment on one of its replica's micro-batches."""

    microbatch: int
    segment: Segment

    @property
    def action(self) -> Action:
        return Action("BW" if self.segment.backward else "F", self.segment.stage, self.microbatch)

    def __str__(self) -> str:
        return f"{self.action} on {self.segment.place}"


def ordered_units(
    pieces: Mapping[int, Lowered], microbatches: int, schedule: str | Schedule
) -> list[Unit]:
    units: list[Unit] = []
    after: dict[int, list[int]] = {}  # by the units' numbers, which hash far faster
    firsts: dict[int, int] = {}
    for m, lowered in pieces.items():
        first = firsts[m] = len(units)
        units += [Unit(m, segment) for segment in lowered.segments]
        after |= {first + i: [first + j for j in js] for i, js in enumerate(lowered.dependencies)}

    def number(unit: Unit) -> int:
        return firsts[unit.microbatch] + pieces[unit.microbatch].numbers[unit.segment]

    for earlier, later in handovers(pieces):
        after[number(later)].append(number(earlier))
    if isinstance(schedule, Schedule):
        for earlier, later in _strictly(units, schedule):
            after[number(later)].append(number(earlier))
        priorities = [0] * len(units)
    else:
        priorities = _priorities(units, microbatches, schedule)
    return [units[n] for n in in_order(after, priorities.__getitem__, lambda n: str(units[n]))]


def handovers(pieces: Mapping[int, Lowered]) -> Iterator[tuple[Unit, Unit]]:
    """Carried values, and instances, pass from each micro-batch to the next."""
    last_use: dict[object, Unit] = {}
    for m, lowered in pieces.items():
        for state, segments in lowered.states.items():
            if state in last_use:
                yield last_use[state], Unit(m, segments[0])
            last_use[state] = Unit(m, segments[-1])
    for previous, m in itertools.pairwise(pieces):
        for name, (reader, _) in pieces[m].carries.items():
            if name in pieces[previous].hands_on:
                yield Unit(previous, pieces[previous].hands_on[name][0]), Unit(m, reader)


def _priorities(units: list[Unit], microbatches: int, schedule: str) -> list[int]:
    """Any graph is taken for a chain whose stages are its depths.

    For a true chain this is the named schedule exactly; elsewhere the dependencies overrule it.
    """
    start = timetable(schedule)
    stages = 1 + max((segment.depth for _, segment in units), default=0)
    return [
        start(
            Action("BW", stages - 1 - s.depth, m) if s.backward else Action("F", s.depth, m),
            stages,
            microbatches,
        )
        for m, s in units
    ]


def _strictly(units: list[Unit], schedule: Schedule) -> Iterator[tuple[Unit, Unit]]:
    of_action: defaultdict[Action, list[Unit]] = defaultdict(list)
    for unit in units:
        if unit.microbatch >= schedule.microbatches:
            raise ScheduleError(f"the schedule is missing {unit.action}")
        of_action[unit.action].append(unit)
    for row in schedule.actions:
        yield from itertools.pairwise(unit for action in row for unit in of_action[action])
