"""A plan for each device: the segments of all micro-batches in order, and the messages between.

Every plan is cut from one order in which each segment follows all that it waits for. Sends never
block, so once that order exists the plans cannot deadlock.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.journal import apply_changes, change_name, take_ownership
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import (
    MAIN,
    WHOLE_BATCH,
    Apply,
    Instruction,
    Load,
    Plan,
    Purpose,
    Run,
    Send,
    Variables,
    Wait,
)
from oarlock.devices.base.values import copied
from oarlock.graph.codegen.lower import Lowered
from oarlock.graph.placement.segments import Segment
from oarlock.graph.planning.rounds import rounds
from oarlock.graph.planning.shard_traffic import with_traffic
from oarlock.graph.planning.units import Unit, handoffs
from oarlock.handles.comm.copy_cross_scope import To
from oarlock.handles.external.instances import SCRATCH


class ResultRef(NamedTuple):
    """Where a fetched value lies in the replies."""

    rank: int
    position: int


@dataclass(frozen=True)
class Homes:
    """Where what a program keeps between calls is kept."""

    parameters: Mapping[str, Sequence[Place]]  # the first device owns it
    carried: Mapping[str, Place]
    present: frozenset[str]  # the carried values that exist so far
    replicas: Sequence[Mapping[Place, Place]]  # each one's device for each of the first one's
    has_sessions: bool = False  # which start from the first value of each parameter that is state


class Plans:
    """The plans of one call. Its maker adds what to fetch, and what to commit.

    The replicas take the micro-batches in turn, so that a short batch still spreads over them.
    The first replica also runs the ops of the whole batch.
    """

    def __init__(
        self,
        program: int,
        lowered_of: Mapping[int, Lowered],  # by micro-batch; an empty one has none
        microbatches: int,
        order: Callable[[Mapping[int, Lowered], int], list[Unit]],  # of one replica's
        homes: Homes,
    ) -> None:
        self.purpose = Purpose.CALL
        self.by_place: defaultdict[Place, Plan] = defaultdict(lambda: Plan(program))
        self.feeds: defaultdict[Place, list[tuple[int, str]]] = defaultdict(list)
        self.lowered_of = lowered_of
        self.replicas = homes.replicas
        self.rounds = [rounds(r, len(self.replicas)) for r in range(len(self.replicas))]
        self._homes = homes
        self._microbatches = microbatches
        first = next(iter(lowered_of.values()), None)
        self._whole = {WHOLE_BATCH: first} if first and first.scopes[True] else {}
        self._graphs = {**lowered_of, **self._whole}
        # What handoffs add to a unit, whose micro-batch is numbered among all replicas' here.
        self._waits: defaultdict[Unit, list[Instruction]] = defaultdict(list)
        self._sends: defaultdict[Unit, list[Instruction]] = defaultdict(list)
        self._feed()
        self._hand_off()
        self._lend_parameters()
        self._prologue = {place: len(plan.steps) for place, plan in self.by_place.items()}
        self._ends: dict[tuple[Place, Segment], int] = {}  # in the plan, of its last unit
        self._insertions: defaultdict[Place, list[tuple[int, Instruction]]] = defaultdict(list)
        count = len(self.replicas)
        known: dict[Hashable, list[Unit]] = {}  # most replicas run the same
        orders = []
        for replica in range(count):
            own = {m // count: lowered_of[m] for m in self._turns(replica) if m in lowered_of}
            own |= {} if replica else self._whole
            if (key := (*own.items(),)) not in known:
                known[key] = order(own, -(-microbatches // count))
            orders.append(
                [Unit(WHOLE_BATCH if s.once else m * count + replica, s) for m, s in known[key]]
            )
        self._arrived: set[tuple[int, Segment, Place]] = set()
        has_shards = any(lowered.gathers for lowered in self._graphs.values())
        in_shards = with_traffic(orders, self._graphs, self.by_place, self.mirrors)
        for unit in in_shards if has_shards else itertools.chain(*orders):
            self._run(unit)
        self._keep_carried()
        self._keep_state()

    def _run(self, unit: Unit) -> None:
        m, segment = unit
        mirror, lowered = self.replicas[max(m, 0) % len(self.replicas)], self._graphs[m]
        steps = self.by_place[place := mirror[segment.place]].steps
        for sender, _, _, _, incoming in lowered.waits[segment]:
            if (m, sender, place) not in self._arrived:
                self._arrived.add((m, sender, place))
                steps.append(Wait(f"{sender.name}[{m}]", m, incoming))
        steps += self._waits.get(unit, ())
        steps.append(Run(lowered.number, segment.name, m))
        for _, there, _, outgoing, _ in lowered.sends[segment]:
            steps.append(Send(f"{segment.name}[{m}]", mirror[there], m, outgoing))
        steps += self._sends.get(unit, ())
        self._ends[place, segment] = len(steps)

    def _on(self, microbatch: int, place: Place) -> Place:
        """The device that stands for `place` in this micro-batch's replica."""
        return self.replicas[max(microbatch, 0) % len(self.replicas)][place]

    def mirrors(self, place: Place) -> list[Place]:
        return [replica[place] for replica in self.replicas]

    def _turns(self, replica: int) -> range:
        return range(replica, self._microbatches, len(self.replicas))

    def graphs_of(self, replica: int) -> list[Lowered]:
        turns = [*self._turns(replica), *([] if replica else self._whole)]
        return list({self._graphs[m]: None for m in turns if m in self._graphs})

    def prepare(self, place: Place, step: Apply) -> None:
        """Take `step` before any segment, once the lent parameters are there."""
        self._insertions[place].append((self._prologue.get(place, 0), step))

    def send_after(self, place: Place, segments: Iterable[Segment], sends: list[Send]) -> None:
        """As soon as these segments have run for the last time."""
        ends = (self._ends[place, s] for s in segments if (place, s) in self._ends)
        position = max(ends, default=self._prologue.get(place, 0))
        self._insertions[place] += [(position, send) for send in sends]

    def finished(self) -> dict[Place, Plan]:
        """In order, so that the first stage starts while the others are still being told."""
        while self._insertions:
            place, insertions = self._insertions.popitem()
            for position, step in sorted(insertions, key=lambda pair: pair[0])[::-1]:
                self.by_place[place].steps.insert(position, step)
        for replica, mirror in enumerate(self.replicas):
            for plan in filter(None, map(self.by_place.get, mirror.values())):
                plan.microbatches, plan.purpose = self._turns(replica), self.purpose
        for place, plan in self.by_place.items():
            plan.is_brief = self._is_brief(place) and not plan.commit
        return dict(sorted(self.by_place.items()))

    def _is_brief(self, place: Place) -> bool:
        if self._microbatches != 1 or len(self.lowered_of) != 1 or self.purpose is not Purpose.CALL:
            return False
        segments = self.lowered_of[0].on.get(place, [])
        return len(segments) == 1 and all(op.pure and not op.costly for op in segments[0].ops)

    def fetch(self, place: Place, microbatch: int, name: str) -> ResultRef:
        fetches = self.by_place[place].fetches
        fetches.append((microbatch, name))
        return ResultRef(place.rank, len(fetches) - 1)

    def fetch_output(self, microbatch: int, output: int) -> ResultRef:
        """One that is computed once is the same for every micro-batch."""
        lowered = self.lowered_of[microbatch]
        place, name = lowered.fetches[output]
        microbatch = WHOLE_BATCH if lowered.graph.outputs[output].once else microbatch
        return self.fetch(self._on(microbatch, place), microbatch, name)

    def _feed(self) -> None:
        positions: dict[tuple[Place, int | None, str], int] = {}
        for microbatch, lowered in self._graphs.items():
            for first, feeds in lowered.feeds.items():
                place = self._on(microbatch, first)
                for feed in (f for f in feeds if f.once == (microbatch == WHOLE_BATCH)):
                    key = (place, None if feed.whole else microbatch, feed.source)
                    if key not in positions:
                        positions[key] = len(self.feeds[place])
                        self.feeds[place].append((microbatch, feed.source))
                    self.by_place[place].feeds.append((positions[key], microbatch, feed.name))

    def _hand_off(self) -> None:
        _check_same_joins(self.lowered_of.values())
        given = set()
        for source, put, target, take, piece in handoffs(self._graphs):
            gathers, deals = put.to is To.WHOLE, put.to in (To.ALL, To.EACH)
            event = f"{take.name}[{(source if gathers else target).microbatch}]"
            there = self._on(target.microbatch, target.segment.place)
            item = piece if put.to is To.EACH else None
            self._sends[source].append(
                Send(event, there, source.microbatch, (put.slot,), deals, item)
            )
            self._waits[target].append(Wait(event, target.microbatch, (take.slot,), gathers))
            given.add((target.microbatch, take.name))
        for m, lowered in self.lowered_of.items():
            for name, (segment, take) in lowered.carries.items():
                if (m, name) not in given and name in self._homes.present:
                    send = Send(f"{name}[{m}]", segment.place, MAIN, (name,), keep=True)
                    self.by_place[self._homes.carried[name]].steps.append(send)
                    self._waits[Unit(m, segment)].append(Wait(send.event, m, (take.slot,)))

    def wait(self, place: Place, event: str, names: Sequence[str]) -> None:
        """For values that stay in the main scope until the call ends."""
        self.by_place[place].steps.append(Wait(event, MAIN, (*names,)))
        self.by_place[place].temporaries += names

    def exchange(
        self,
        event: str,
        names: Mapping[tuple[Place, Place], Collection[str]],
        keep: bool = False,
        rename: bool = True,
    ) -> defaultdict[Place, dict[str, list[str]]]:
        """Send main-scope values. Gives each receiver's names for what arrives under each name."""
        arrived: defaultdict[Place, dict[str, list[str]]] = defaultdict(dict)
        for (source, target), group in names.items():
            send = Send(f"{event}@{source}", target, MAIN, (*group,), keep)
            self.by_place[source].steps.append(send)
        for (source, target), group in names.items():
            local = [f"{name}@{source}" if rename else name for name in group]
            self.wait(target, f"{event}@{source}", local)
            for name, on_arrival in zip(group, local, strict=True):
                arrived[target].setdefault(name, []).append(on_arrival)
        return arrived

    def _lend_parameters(self) -> None:
        lent: defaultdict[tuple[Place, Place], dict[str, None]] = defaultdict(dict)
        for mirror in self.replicas:
            for lowered in dict.fromkeys(self.lowered_of.values()):
                writers = [(name, [place]) for name, place in lowered.writes.items()]
                for name, readers in [*lowered.parameters.items(), *writers]:
                    holders = self._homes.parameters[name]
                    for place in readers:
                        if place not in holders:
                            lent[mirror[holders[0]], mirror[place]][name] = None
        self.exchange("parameters", lent, keep=True, rename=False)

    def ignore(self, errors: Iterable[str]) -> None:
        for plan in self.by_place.values():
            plan.ignored |= frozenset(errors)

    def change_nothing(self) -> None:
        """For a call that will not be committed: it leaves stateful ops' instances as they were."""
        self.purpose = Purpose.OTHER
        used = {at for x in self.lowered_of.values() for own in x.instances.values() for at in own}
        for place in sorted({mirror[at] for mirror in self.replicas for at in used}):
            self.prepare(place, Apply("copies in place of the instances", _open_scratch))
            self.by_place[place].temporaries.append(SCRATCH)

    def _keep_carried(self) -> None:
        if not self.lowered_of:
            return
        last = max(self.lowered_of)
        kept = [self.lowered_of[last].hands_on[name] for name in self.lowered_of[last].kept]
        for segment, op in kept:
            send = Send(op.slot, self._homes.carried[op.name], last, (op.slot,))
            self.by_place[segment.place].steps.append(send)
        for _, op in kept:
            plan = self.by_place[self._homes.carried[op.name]]
            plan.steps.append(Wait(op.slot, MAIN, (op.slot,)))
            plan.temporaries.append(op.slot)
            task = partial(_keep, op.slot, op.name)
            load = Load(1, over=[op.slot], keeps=[op.name], outline=task)
            plan.commit.append(Apply(f"{op.name} = {op.slot}", task, load))

    def _keep_state(self) -> None:
        """Every device that holds a parameter gets what the call has written into it."""
        held: defaultdict[Place, list[str]] = defaultdict(list)
        lent: defaultdict[Place, list[str]] = defaultdict(list)
        changes: defaultdict[tuple[Place, Place], list[str]] = defaultdict(list)
        for first in [*self.lowered_of.values()][:1]:
            for name, writer in first.writes.items():
                holders = [x for home in self._homes.parameters[name] for x in self.mirrors(home)]
                self.by_place[writer].temporaries.append(change_name(name))
                lent[writer] += [name] * (writer not in holders)
                for holder in holders:
                    held[holder].append(name)
                    if holder != writer:
                        changes[writer, holder].append(change_name(name))
        self.exchange("state", changes, keep=True, rename=False)
        for place in sorted({*held, *lent}):
            names = [*held[place], *lent[place]]
            task = partial(take_ownership, names, lent[place], self._homes.has_sessions)
            outline = partial(_no_changes, names)
            self.prepare(place, Apply(f"own {', '.join(names)}", task, Load(outline=outline)))
            if held[place]:
                task = partial(apply_changes, held[place])
                self.by_place[place].commit.append(Apply(f"write {', '.join(held[place])}", task))


def _no_changes(names: Iterable[str], main: Variables) -> None:
    main.update({change_name(name): [] for name in names})


def _check_same_joins(graphs: Iterable[Lowered]) -> None:
    joins = [
        {name: op for name, (_, op) in graph.puts.items() if op.to not in (To.NEXT, To.PREVIOUS)}
        for graph in dict.fromkeys(graphs)
    ]
    for ours, theirs in itertools.pairwise(joins):
        for name in ours.keys() ^ theirs.keys():
            raise TraceError(
                "this combines the micro-batches, but Python goes different ways for them, so that "
                "not all of them come here alike",
                str((ours | theirs)[name].line),
            )


def _keep(slot: str, name: str, main: Variables, *_: float) -> None:
    # It may be a view of a channel's memory, or of a parameter.
    main[name] = copied(main.pop(slot))


def _open_scratch(main: Variables) -> None:
    main[SCRATCH] = {}
