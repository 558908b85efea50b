"""A plan for each device: the segments of all micro-batches in order, and the messages between.

Every plan is cut from one order in which each segment follows all that it waits for. Sends never
block, so once that order exists the plans cannot deadlock.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oarlock.devices.errors import ScheduleError
from oarlock.devices.place import Place
from oarlock.devices.plan import MAIN, Apply, Instruction, Plan, Run, Send, Variables, Wait
from oarlock.devices.values import copied
from oarlock.graph.lower import Lowered
from oarlock.graph.ordering import in_order
from oarlock.graph.schedule import Action, Schedule, timetable
from oarlock.graph.segments import Segment
from oarlock.handles.opaque import SCRATCH
from oarlock.handles.transfer import accumulate, gradient_name


class _Unit(NamedTuple):
    """What is scheduled: one segment on one micro-batch."""

    microbatch: int
    segment: Segment

    @property
    def action(self) -> Action:
        return Action("BW" if self.segment.backward else "F", self.segment.stage, self.microbatch)

    def __str__(self) -> str:
        return f"{self.action} on {self.segment.place}"


class Ticket(NamedTuple):
    """Where a fetched value lies in the replies."""

    rank: int
    position: int


@dataclass(frozen=True)
class Homes:
    """Where what a program keeps between calls is kept."""

    parameters: Mapping[str, Sequence[Place]]  # the first device owns it
    carried: Mapping[str, Place]
    present: frozenset[str]  # the carried values that exist so far


class Plans:
    """The plans of one call. Its maker adds what to fetch, and what to commit."""

    def __init__(
        self,
        program: int,
        pieces: Mapping[int, Lowered],  # by micro-batch; an empty one has none
        microbatches: int,
        schedule: str | Schedule,
        homes: Homes,
    ) -> None:
        self.by_place: defaultdict[Place, Plan] = defaultdict(lambda: Plan(program, microbatches))
        self.feeds: defaultdict[Place, list[tuple[int, str]]] = defaultdict(list)
        self._pieces = pieces
        self._homes = homes
        self._after: dict[_Unit, list[_Unit]] = {}
        self._waits: defaultdict[_Unit, list[Instruction]] = defaultdict(list)
        self._sends: defaultdict[_Unit, list[Instruction]] = defaultdict(list)
        self._feed()
        self._connect_segments()
        self._connect_microbatches()
        self._lend_parameters()
        for unit in self._ordered(schedule, microbatches):
            run = Run(pieces[unit.microbatch].number, unit.segment.name, unit.microbatch)
            self.by_place[unit.segment.place].steps += [*self._waits[unit], run, *self._sends[unit]]
        self._keep_carried()

    def fetch(self, place: Place, microbatch: int, name: str) -> Ticket:
        fetches = self.by_place[place].fetches
        fetches.append((microbatch, name))
        return Ticket(place.rank, len(fetches) - 1)

    def fetch_output(self, microbatch: int, output: int) -> Ticket:
        place, name = self._pieces[microbatch].fetches[output]
        return self.fetch(place, microbatch, name)

    def _feed(self) -> None:
        positions: dict[tuple[Place, int | None, str], int] = {}
        for microbatch, lowered in self._pieces.items():
            for place, feeds in lowered.feeds.items():
                for feed in feeds:
                    key = (place, None if feed.whole else microbatch, feed.source)
                    if key not in positions:
                        positions[key] = len(self.feeds[place])
                        self.feeds[place].append((microbatch, feed.source))
                    self.by_place[place].feeds.append((positions[key], microbatch, feed.name))

    def _connect_segments(self) -> None:
        for m, lowered in self._pieces.items():
            order = {segment: number for number, segment in enumerate(lowered.segments)}
            for segment in lowered.segments:
                earlier = sorted(segment.after, key=order.__getitem__)
                self._after[_Unit(m, segment)] = [_Unit(m, other) for other in earlier]
            for sender, receiver, outgoing, incoming in lowered.parcels:
                event = f"{sender.name}[{m}]"
                self._sends[_Unit(m, sender)].append(Send(event, receiver.place, m, outgoing))
                self._waits[_Unit(m, receiver)].append(Wait(event, m, incoming))

    def _connect_microbatches(self) -> None:
        """Carried values, and instances, pass from each micro-batch to the next."""
        last_use: dict[object, _Unit] = {}
        previous: int | None = None
        for m, lowered in self._pieces.items():
            for state, segments in lowered.states.items():
                if state in last_use:
                    self._after[_Unit(m, segments[0])].append(last_use[state])
                last_use[state] = _Unit(m, segments[-1])
            handed = {} if previous is None else self._pieces[previous].hands_on
            for name, (segment, op) in lowered.carries.items():
                reader, event = _Unit(m, segment), f"{op.slot}[{m}]"
                if previous is not None and name in handed:
                    source, copy = handed[name]
                    writer = _Unit(previous, source)
                    self._after[reader].append(writer)
                    self._sends[writer].append(Send(event, segment.place, previous, (copy.slot,)))
                elif name in self._homes.present:
                    send = Send(event, segment.place, MAIN, (name,), keep=True)
                    self.by_place[self._homes.carried[name]].steps.append(send)
                else:
                    continue
                self._waits[reader].append(Wait(event, m, (op.slot,)))
            previous = m

    def _exchange(
        self, event: str, names: Mapping[tuple[Place, Place], Iterable[str]], keep: bool
    ) -> dict[Place, list[tuple[str, str]]]:
        """Send main-scope values once a call. Gives each receiver's (name, name on arrival)."""
        arrived: defaultdict[Place, list[tuple[str, str]]] = defaultdict(list)
        for (source, target), group in names.items():
            self.by_place[source].steps.append(
                Send(f"{event}@{source}", target, MAIN, (*group,), keep)
            )
        for (source, target), group in names.items():
            local = tuple(name if keep else f"{name}@{source}" for name in group)
            self.by_place[target].steps.append(Wait(f"{event}@{source}", MAIN, local))
            self.by_place[target].temporaries += local
            arrived[target] += zip(group, local, strict=True)
        return arrived

    def _lend_parameters(self) -> None:
        lent: defaultdict[tuple[Place, Place], dict[str, None]] = defaultdict(dict)
        for lowered in dict.fromkeys(self._pieces.values()):
            for name, readers in lowered.parameters.items():
                holders = self._homes.parameters[name]
                for place in readers:
                    if place not in holders:
                        lent[holders[0], place][name] = None
        self._exchange("parameters", lent, keep=True)

    def sum_gradients(self) -> dict[Place, list[str]]:
        """Bring each gradient's parts to its parameter's owner. Gives what each device owns."""
        parts: defaultdict[str, set[Place]] = defaultdict(set)
        for lowered in dict.fromkeys(self._pieces.values()):
            for name, places in lowered.gradients.items():
                parts[name] |= places
        owned, sent = defaultdict(list), defaultdict(list)
        for name, places in parts.items():
            owner = self._homes.parameters[name][0]
            owned[owner].append(name)
            for place in sorted(places | {owner}):
                self.by_place[place].temporaries.append(gradient_name(name))
                if place != owner:
                    sent[place, owner].append(gradient_name(name))
        for owner, pairs in self._exchange("gradients", sent, keep=False).items():
            self.by_place[owner].steps.append(Apply(_AddParts(pairs)))
        return owned

    def spare_instances(self) -> None:
        """Have the call leave the stateful ops' instances as they were."""
        states = (segments for low in self._pieces.values() for segments in low.states.values())
        for place in {segments[0].place for segments in states}:
            self.by_place[place].steps.insert(0, Apply(_OpenScratch()))
            self.by_place[place].temporaries.append(SCRATCH)

    def _keep_carried(self) -> None:
        last = max(self._pieces)
        kept = [self._pieces[last].hands_on[name] for name in self._pieces[last].kept]
        for segment, op in kept:
            send = Send(op.slot, self._homes.carried[op.name], last, (op.slot,))
            self.by_place[segment.place].steps.append(send)
        for _, op in kept:
            plan = self.by_place[self._homes.carried[op.name]]
            plan.steps.append(Wait(op.slot, MAIN, (op.slot,)))
            plan.temporaries.append(op.slot)
            plan.commit.append(Apply(_Keep(op.slot, op.name)))

    def _ordered(self, schedule: str | Schedule, microbatches: int) -> list[_Unit]:
        numbers = {unit: number for number, unit in enumerate(self._after)}
        if isinstance(schedule, Schedule):
            self._follow_strictly(schedule)
            return in_order(self._after, numbers.__getitem__, str)
        # Any graph is taken for a chain whose stages are its depths. For a true chain this is the
        # named schedule exactly; elsewhere the dependencies overrule it.
        start = timetable(schedule)
        stages = 1 + max((unit.segment.depth for unit in numbers), default=0)

        def priority(unit: _Unit) -> tuple[int, int]:
            depth = unit.segment.depth
            action = unit.action._replace(
                stage=stages - 1 - depth if unit.segment.backward else depth
            )
            return start(action, stages, microbatches), numbers[unit]

        return in_order(self._after, priority, str)

    def _follow_strictly(self, schedule: Schedule) -> None:
        units: defaultdict[Action, list[_Unit]] = defaultdict(list)
        for unit in self._after:
            if unit.microbatch >= schedule.microbatches:
                raise ScheduleError(f"the schedule is missing {unit.action}")
            units[unit.action].append(unit)
        for row in schedule.actions:
            for earlier, later in itertools.pairwise(u for action in row for u in units[action]):
                self._after[later].append(earlier)


@dataclass(frozen=True)
class _AddParts:
    pairs: list[tuple[str, str]]  # a gradient, and a part of it from another device

    def __call__(self, main: Variables) -> None:
        for name, part in self.pairs:
            accumulate(main, name, main.pop(part))

    def __str__(self) -> str:
        return "; ".join(f"{name} += {part}" for name, part in self.pairs)


@dataclass(frozen=True)
class _Keep:
    slot: str
    name: str

    def __call__(self, main: Variables, *_: float) -> None:
        # It may be a view of a channel's memory, or of a parameter.
        main[self.name] = copied(main.pop(self.slot))

    def __str__(self) -> str:
        return f"{self.name} = {self.slot}"


class _OpenScratch:
    def __call__(self, main: Variables) -> None:
        main[SCRATCH] = {}

    def __str__(self) -> str:
        return "copies in place of the instances"
