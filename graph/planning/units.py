"""One order for all that a replica runs, in which each unit follows all that it waits for."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from oarlock.devices.base.errors import ScheduleError
from oarlock.devices.base.plan import WHOLE_BATCH
from oarlock.devices.base.topology import Topology
from oarlock.graph.analysis.estimates import Estimator
from oarlock.graph.codegen.lower import Lowered
from oarlock.graph.ordering import CircularError, in_order
from oarlock.graph.placement.segments import Segment
from oarlock.graph.reach import descendants, sources
from oarlock.graph.schedules import pictures
from oarlock.graph.schedules.actions import EVEN, Action, Costs
from oarlock.graph.schedules.policy import Policy, spread
from oarlock.graph.schedules.schedule import Schedule
from oarlock.handles.comm.copy_cross_scope import Put, Take, To
from oarlock.handles.ir.var_handle import Source


class Unit(NamedTuple):
    """What is scheduled: one segment on one of its replica's micro-batches, or on WHOLE_BATCH."""

    microbatch: int
    segment: Segment

    @property
    def action(self) -> Action:
        return Action(self.segment.kind, self.segment.stage, self.microbatch)

    def __str__(self) -> str:
        return f"{self.segment.name if self.segment.once else self.action} on {self.segment.place}"


class Handoff(NamedTuple):
    """A value's way from one scope to another."""

    source: Unit
    put: Put
    target: Unit
    take: Take
    piece: int  # among those that have rows: the one that it comes from, or else goes to


def ordered_units(
    lowered_of: Mapping[int, Lowered], microbatches: int, policy: Policy, topology: Topology
) -> list[Unit]:
    units: list[Unit] = []
    after: dict[int, list[int]] = {}  # by the units' numbers, which hash far faster
    firsts: dict[int, int] = {}
    for m, lowered in lowered_of.items():
        first = firsts[m] = len(units)
        segments = lowered.scopes[m == WHOLE_BATCH]
        units += [Unit(m, segment) for segment in segments]
        for number, segment in enumerate(segments, first):
            after[number] = [first + earlier for earlier in lowered.dependencies[segment]]

    def number_of(unit: Unit) -> int:
        return firsts[unit.microbatch] + lowered_of[unit.microbatch].numbers[unit.segment]

    pieces = [unit for unit in units if not unit.segment.once]
    pairs = [
        *_instances_in_order(lowered_of),
        *((h.source, h.target) for h in handoffs(lowered_of)),
    ]
    if policy.by_hand is not None:
        _check_joins(pieces, lowered_of, policy.by_hand)
        pairs += _strictly(pieces, policy.by_hand)
        starts = {}
    else:
        graphs = [*{*lowered_of.values()}]
        starts = dict(
            zip(pieces, _priorities(pieces, graphs, microbatches, policy, topology), strict=True)
        )
    for earlier, later in pairs:
        after[number_of(later)].append(number_of(earlier))
    # Every replica goes phase by phase, so that none waits at a join for one that waits for it.
    priorities = [(unit.segment.phase, starts.get(unit, 0.0)) for unit in units]
    try:
        return [units[n] for n in in_order(after, priorities.__getitem__, lambda n: str(units[n]))]
    except CircularError as error:
        if policy.by_hand is None:
            raise
        cycle = [units[n] for n in error.cycle]
        problem = str(error)
        for handoff in handoffs(lowered_of):
            if handoff.put.to is To.PREVIOUS and {handoff.source, handoff.target} <= {*cycle}:
                problem += (
                    f"\nThe gradient of the value carried at {handoff.put.line} goes from each "
                    "micro-batch to the one before, so the backward passes must run in reverse"
                )
                break
        raise _showing(problem, policy.by_hand, cycle) from None


def _showing(problem: str, schedule: Schedule, units: Iterable[Unit]) -> ScheduleError:
    places = _places(schedule)
    marked = [places[_first_part(unit.action)] for unit in units if not unit.segment.once]
    return ScheduleError(f"{problem}\n{pictures.listing(schedule.actions, marked)}")


def handoffs(lowered_of: Mapping[int, Lowered]) -> Iterator[Handoff]:
    """Each Put with each Take that gets its value, in the order of the micro-batches."""
    pieces = [m for m in lowered_of if m != WHOLE_BATCH]
    for number, m in enumerate(pieces):
        others = {
            To.NEXT: [(m, other) for other in pieces[number + 1 : number + 2]],
            To.PREVIOUS: [(m, pieces[number - 1])] * bool(number),
            To.WHOLE: [(m, WHOLE_BATCH)],
        }
        for name, (_, put) in lowered_of[m].puts.items():
            for source, target in others.get(put.to, [(WHOLE_BATCH, m)]):
                if {source, target} <= lowered_of.keys() and name in lowered_of[target].takes:
                    sender, put = lowered_of[source].puts[name]
                    reader, take = lowered_of[target].takes[name]
                    yield Handoff(Unit(source, sender), put, Unit(target, reader), take, number)


def _instances_in_order(lowered_of: Mapping[int, Lowered]) -> Iterator[tuple[Unit, Unit]]:
    last_use: dict[object, Unit] = {}
    for m, lowered in lowered_of.items():
        for state, all_segments in lowered.states.items() if m != WHOLE_BATCH else ():
            if segments := [segment for segment in all_segments if not segment.once]:
                if state in last_use:
                    yield last_use[state], Unit(m, segments[0])
                last_use[state] = Unit(m, segments[-1])


def _check_joins(units: list[Unit], lowered_of: Mapping[int, Lowered], schedule: Schedule) -> None:
    """A backward pass cannot come before a forward pass that it needs through a join."""
    if not units:
        return
    lowered, places = lowered_of[units[0].microbatch], _places(schedule)
    ops = lowered.graph.ops
    learned = descendants(ops, sources(ops, Source.PARAMETER))
    puts = (op for _, op in lowered.puts.values() if op.to is To.WHOLE and not op.backward)
    join = min(
        (op for op in puts if op.inputs[0] in learned), key=lambda op: op.phase, default=None
    )
    first_backward: dict[int, Unit] = {}  # by device
    scheduled = (unit for unit in units if _first_part(unit.action) in places)
    for unit in sorted(scheduled, key=lambda u: places[_first_part(u.action)]) if join else ():
        device, segment = places[_first_part(unit.action)][0], unit.segment
        assert join is not None
        if segment.backward and segment.phase > join.phase:
            first_backward.setdefault(device, unit)
        elif not segment.backward and segment.phase <= join.phase and device in first_backward:
            problem = (
                f"the schedule has {first_backward[device].action} before {unit.action}, but no "
                "backward pass can start until all forward passes have met in the join at "
                f"{join.line}"
            )
            raise _showing(problem, schedule, [first_backward[device], unit])


def _priorities(
    units: list[Unit], graphs: list[Lowered], microbatches: int, policy: Policy, topology: Topology
) -> list[float]:
    """When each unit would start, if the graph were a chain.

    For a true chain this is the named schedule exactly; elsewhere the dependencies overrule it.
    Where the schedule lays the stages out, they are the chain's; else the graph's depths are.
    """
    segments = [segment for graph in graphs for segment in graph.scopes[0]]
    if not segments:
        return []
    if policy.lays_out:
        stages = max(graph.stages for graph in graphs)
        chain = policy.chain(stages, len({segment.group for segment in segments}), microbatches)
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
    estimator = Estimator([op for segment in graph.scopes[0] for op in segment.ops])
    times: defaultdict[tuple[int, str], float] = defaultdict(float)
    for segment in (segment for segment in graph.scopes[0] if not segment.part):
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
    rows: defaultdict[int, list[tuple[tuple[int, int], Unit]]] = defaultdict(list)
    for unit in units:
        if (place := places.get(_first_part(unit.action))) is None:
            raise ScheduleError(f"the schedule is missing {unit.action}")
        rows[place[0]].append(((unit.segment.phase, place[1]), unit))
    for row in rows.values():
        yield from itertools.pairwise(unit for _, unit in sorted(row, key=lambda pair: pair[0]))
