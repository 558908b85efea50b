"""One order for all that a replica runs, in which each unit follows all that it waits for."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from oarlock.devices.base.errors import ScheduleError
from oarlock.devices.base.topology import Topology
from oarlock.graph.analysis.estimates import Estimator
from oarlock.graph.codegen.lower import Lowered
from oarlock.graph.ordering import CircularError, in_order
from oarlock.graph.placement.segments import Segment
from oarlock.graph.schedules import pictures
from oarlock.graph.schedules.actions import EVEN, Action, Costs
from oarlock.graph.schedules.policy import Policy, spread
from oarlock.graph.schedules.schedule import Schedule


class Unit(NamedTuple):
    """What is scheduled: one segment on one of its replica's micro-batches."""

    microbatch: int
    segment: Segment

    @property
    def action(self) -> Action:
        return Action(self.segment.kind, self.segment.stage, self.microbatch)

    def __str__(self) -> str:
        return f"{self.action} on {self.segment.place}"


def ordered_units(
    lowered_of: Mapping[int, Lowered], microbatches: int, policy: Policy, topology: Topology
) -> list[Unit]:
    units: list[Unit] = []
    after: dict[int, list[int]] = {}  # by the units' numbers, which hash far faster
    firsts: dict[int, int] = {}
    for m, lowered in lowered_of.items():
        first = firsts[m] = len(units)
        units += [Unit(m, segment) for segment in lowered.segments]
        after |= {first + i: [first + j for j in js] for i, js in enumerate(lowered.dependencies)}

    def number(unit: Unit) -> int:
        return firsts[unit.microbatch] + lowered_of[unit.microbatch].numbers[unit.segment]

    for earlier, later in handovers(lowered_of):
        after[number(later)].append(number(earlier))
    if policy.by_hand is not None:
        for earlier, later in _strictly(units, policy.by_hand):
            after[number(later)].append(number(earlier))
        priorities = [0.0] * len(units)
    else:
        priorities = _priorities(units, [*{*lowered_of.values()}], microbatches, policy, topology)
    try:
        return [units[n] for n in in_order(after, priorities.__getitem__, lambda n: str(units[n]))]
    except CircularError as error:
        if policy.by_hand is None:
            raise
        places = _places(policy.by_hand)
        marked = [places[_first_part(units[n].action)] for n in error.cycle]
        listing = pictures.listing(policy.by_hand.actions, marked)
        raise ScheduleError(f"{error}\n{listing}") from None


def handovers(lowered_of: Mapping[int, Lowered]) -> Iterator[tuple[Unit, Unit]]:
    """Carried values, and instances, pass from each micro-batch to the next."""
    last_use: dict[object, Unit] = {}
    for m, lowered in lowered_of.items():
        for state, segments in lowered.states.items():
            if state in last_use:
                yield last_use[state], Unit(m, segments[0])
            last_use[state] = Unit(m, segments[-1])
    for previous, m in itertools.pairwise(lowered_of):
        for name, (reader, _) in lowered_of[m].carries.items():
            if name in lowered_of[previous].hands_on:
                yield Unit(previous, lowered_of[previous].hands_on[name][0]), Unit(m, reader)


def _priorities(
    units: list[Unit], graphs: list[Lowered], microbatches: int, policy: Policy, topology: Topology
) -> list[float]:
    """When each unit would start, if the graph were a chain.

    For a true chain this is the named schedule exactly; elsewhere the dependencies overrule it.
    Where the schedule lays the stages out, they are the chain's; else the graph's depths are.
    """
    segments = [segment for graph in graphs for segment in graph.segments]
    if not segments:
        return []
    if policy.lays_out:
        stages = max(graph.stages for graph in graphs)
        chain = policy.chain(stages, len({segment.place for segment in segments}), microbatches)
        positions = {s: spread(s.stage, stages, len(chain.placement)) for s in segments}
    else:
        depths = 1 + max(segment.depth for segment in segments)
        positions = {s: depths - 1 - s.depth if s.backward else s.depth for s in segments}
        first = min(graphs, key=lambda graph: graph.number)
        costs = _estimated(first, positions, depths, topology) if policy.wants_estimates else []
        chain = policy.chain(depths, depths, microbatches, costs)
    # Under even costs no action takes no time, and so each starts after all that it waits for.
    slots = chain.timeline(EVEN).slots
    starts = {(k, at, m): start for row in slots for (kind, at, m), start, _ in row for k in kind}
    return [starts[s.kind[0], positions[s], m] for m, s in units]


def _estimated(
    graph: Lowered, positions: Mapping[Segment, int], depths: int, topology: Topology
) -> list[Costs]:
    estimator = Estimator([op for segment in graph.segments for op in segment.ops])
    times: defaultdict[tuple[int, str], float] = defaultdict(float)
    for segment in graph.segments:
        chip = topology.chip_of(segment.place.rank)
        seconds = sum(estimator.seconds(op, chip) for op in segment.ops)
        times[positions[segment], segment.kind] += topology.segment_time + seconds
    comm = topology.link.latency + 2 * topology.message_time
    return [Costs(times[at, "F"], times[at, "B"], times[at, "W"], comm) for at in range(depths)]


def _first_part(action: Action) -> Action:
    return action._replace(kind=action.kind[0])


def _places(schedule: Schedule) -> dict[Action, tuple[int, int]]:
    """The device and number of each action, with a BW as its B and its W."""
    return {
        action._replace(kind=kind): (device, number)
        for device, row in enumerate(schedule.actions)
        for number, action in enumerate(row)
        for kind in action.kind
    }


def _strictly(units: list[Unit], schedule: Schedule) -> Iterator[tuple[Unit, Unit]]:
    places = _places(schedule)
    rows: defaultdict[int, list[tuple[int, Unit]]] = defaultdict(list)
    for unit in units:
        if (place := places.get(_first_part(unit.action))) is None:
            raise ScheduleError(f"the schedule is missing {unit.action}")
        rows[place[0]].append((place[1], unit))
    for row in rows.values():
        yield from itertools.pairwise(unit for _, unit in sorted(row, key=lambda pair: pair[0]))
