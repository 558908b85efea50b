"""A program: what one Pipeline, Trainer or hand-built graph keeps on the devices, and its calls."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from oarlock.building import build, has_lazies
from oarlock.devices import wire
from oarlock.devices.dispatcher import Call, Conclude, Dispatcher, Job, Replies
from oarlock.devices.errors import DeviceLostError, OarlockError, TraceError, TraceValueError
from oarlock.devices.interrupts import Held, interruptible
from oarlock.devices.place import Place
from oarlock.devices.plan import Code
from oarlock.graph.graph import Graph
from oarlock.graph.lower import Lowered
from oarlock.graph.plans import Homes, Plans, Ticket
from oarlock.graph.schedules.policy import Policy
from oarlock.graph.segments import Lowering
from oarlock.graph.sketches import sketched
from oarlock.graph.units import ordered_units
from oarlock.handles.copy_cross_scope import passes_state
from oarlock.handles.fused import state_name
from oarlock.handles.spec import Spec, spec_of
from oarlock.handles.var_handle import VarHandle
from oarlock.results import fetched, owned

Carried = dict[str, Spec | None]  # the types of the carried values in the main scope
_IN_ORDER = Policy()


class Launch:
    """Plans that the devices hold, until this object is dropped."""

    def __init__(self, program: "Program", plans: Plans, pieces: Mapping[int, Lowered]) -> None:
        dispatcher = program.dispatcher
        self.number = dispatcher.new_number()
        # Holding these keeps their scopes and code on the devices.
        self.program = program
        self.pieces = pieces
        self.plans = plans.finished()
        self.feeds = {place.rank: plans.feeds[place] for place in self.plans}
        self.job = Job(
            wire.CALL,
            dict.fromkeys(self.feeds, self.number),
            sum(plan.replies for plan in self.plans.values()),
            [place.rank for place, plan in self.plans.items() if plan.commit],
            program.number,
        )
        _forget_when_dropped(self, dispatcher, list(self.feeds))
        if dispatcher.simulation is not None:
            dispatcher.simulation.show_plans(self.number, self.plans)
        self.install(self.feeds)
        program.launches.add(self)

    def install(self, ranks: Collection[int]) -> None:
        for place, plan in self.plans.items():
            if place.rank in ranks:
                self.program.dispatcher.install(place.rank, self.number, plan)


def _forget_when_dropped(item: Any, dispatcher: Dispatcher, ranks: list[int]) -> Callable[[], Any]:
    finalizer = weakref.finalize(item, dispatcher.forget, item.number, ranks)
    finalizer.atexit = False
    return finalizer


def _refuse_state(lowered: Lowered) -> None:
    for op in lowered.graph.ops:
        if passes_state(op):
            raise TraceValueError(
                "this passes state from each micro-batch to the next, and so needs replicas=1",
                str(op.line),
            )


class Program:
    """Hold `lock` from `settled_carried` to `start`, so that calls see each other's effects."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        lowering: Lowering,
        parameters: Mapping[str, Any] | None = None,
        trains: bool = False,
    ) -> None:
        self.dispatcher = dispatcher
        self.placement = lowering.placement
        self.trains = trains
        self._lowering = lowering
        self.parameter_names = [*(parameters or ())]
        # Parameters, their state and carried values, until a trace gives them a device.
        self.unplaced = dict(parameters or {})
        self.parameter_homes: dict[str, list[Place]] = {}
        self.carried_homes: dict[str, Place] = {}
        self.instance_homes: dict[Hashable, Place] = {}
        self._lowered: weakref.WeakSet[Lowered] = weakref.WeakSet()
        self._open_scope()

    def _open_scope(self) -> None:
        """All that a Branch has for itself."""
        dispatcher = self.dispatcher
        self.number = dispatcher.new_number()
        self.lock = threading.RLock()
        self.launches: weakref.WeakSet[Launch] = weakref.WeakSet()
        self.branches: weakref.WeakSet[Program] = weakref.WeakSet()
        self._carried: Carried = {}
        self._retyping: Call | None = None  # a call in flight that would change `_carried`
        self._replacements = len(dispatcher.replaced)  # that it has heard of
        self._refusal: Callable[[], OarlockError] | None = None  # until `reset`
        self.closed = False
        self._forget = _forget_when_dropped(self, dispatcher, [p.rank for p in dispatcher.places])

    def check(self) -> None:
        if self.closed:
            raise OarlockError("this program is closed")
        self.dispatcher.check()

    def check_whole(self) -> None:
        """Raise if it has lost some of its state."""
        self.check()
        self._meet_new_devices()
        if self._refusal is not None:
            raise self._refusal()

    def _meet_new_devices(self) -> None:
        """They get the code and the plans. What their forerunners held is gone."""
        news = dict(replaced := self.dispatcher.replaced[self._replacements :])
        if not news:
            return
        for place in self._keepers():
            if place.rank in news:
                reason = f"{news[place.rank]}. It has been replaced, but without what it held"
                self._refusal = partial(DeviceLostError, place.name, reason)
        self._equip(news.keys() - self.dispatcher.lost.keys())
        self._replacements += len(replaced)

    def _equip(self, ranks: Collection[int]) -> None:
        for lowered in [*self._lowered]:
            self._install(lowered, ranks)
        for launch in [*self.launches]:
            launch.install(ranks)

    def _keepers(self) -> set[Place]:
        placed = self.parameter_homes.keys() - self.unplaced.keys()
        holders = {place for name in placed for place in self.parameter_homes[name]}
        return {
            *(mirror[place] for mirror in self.placement.replicas for place in holders),
            *(place for name, place in self.carried_homes.items() if name in self._carried),
            *self.instance_homes.values(),
        }

    def lower(self, graph: Graph, outputs: Sequence[VarHandle], stages: int = 1) -> Lowered:
        """Place a graph, and give the devices its code and the values that they lack."""
        number = self.dispatcher.new_number()
        lowered = interruptible(Lowered, number, graph, outputs, stages, self._lowering)
        self._settle(lowered)
        replicas = self.placement.replicas
        ranks = [mirror[place].rank for mirror in replicas for place in lowered.code]
        _forget_when_dropped(lowered, self.dispatcher, ranks)
        if (simulation := self.dispatcher.simulation) is not None:
            simulation.show_code(number, sketched(lowered))
        self._install(lowered, {*ranks})
        self._lowered.add(lowered)
        for name, readers in lowered.parameters.items():
            if name in self.unplaced:
                # What is never updated can stay on every device that reads it.
                self.parameter_homes.setdefault(name, readers[:1] if self.trains else readers)
        self._upload()
        return lowered

    def _install(self, lowered: Lowered, ranks: Collection[int]) -> None:
        codes = lowered.code
        if (simulation := self.dispatcher.simulation) is not None:
            adapted = Code.hollow if simulation.shapes_only else Code.telling
            codes = {place: adapted(code) for place, code in codes.items()}
        for mirror in self.placement.replicas:
            moved = {ours.rank: theirs.rank for ours, theirs in mirror.items() if ours != theirs}
            for place, code in codes.items():
                if (rank := mirror[place].rank) in ranks:
                    self.dispatcher.install(rank, lowered.number, replace(code, ranks=moved))

    def _upload(self) -> None:
        """Move each value that has a home by now."""
        homes = {name: [place] for name, place in self.carried_homes.items()} | self.parameter_homes
        holders = {
            key: [mirror[place] for mirror in self.placement.replicas for place in homes[name]]
            for name in self.unplaced
            if name in homes
            for key in (name, state_name(name))
            if key in self.unplaced
        }
        lazies = {key: value for key in holders if has_lazies(value := self.unplaced[key])}
        for key in (key for key in holders if key not in lazies):
            for place in holders[key]:
                value = [self.unplaced[key]]
                self.dispatcher.tell(place.rank, wire.WRITE, (self.number, key), value)
        if lazies:
            plans = self.plan({}, len(self.placement.replicas))
            build(plans, lazies, holders)
            self.run(Launch(self, plans, {}))
        for key in holders:
            del self.unplaced[key]

    def run(self, launch: Launch, conclude: Conclude = lambda _: (None, None)) -> Any:
        """Plans that take no feeds, from start to result."""
        feeds = dict.fromkeys(launch.feeds, ())
        with Held():
            return self.dispatcher.result(self.dispatcher.start(launch.job, feeds, conclude))

    def reset(
        self, parameters: Mapping[str, Any], state: Mapping[str, Any], carried: Mapping[str, Any]
    ) -> None:
        """Have the devices hold these, and nothing else. `state` is the optimizer's, by name."""
        with Held():
            self.dispatcher.cancel_program(self.number)
            self._close_branches()
            self._meet_new_devices()
            self._refusal = partial(OarlockError, "this program is half loaded: load it again")
            self._carried, self._retyping = {n: spec_of(x) for n, x in carried.items()}, None
            self.unplaced = {state_name(name): own for name, own in state.items()}
            self.unplaced |= {**parameters, **carried}
            try:
                for rank in self.dispatcher.living:
                    self.dispatcher.tell(rank, wire.FORGET, self.number)
                self._upload()
            except DeviceLostError as error:
                self._refusal = partial(DeviceLostError, *error.args)
                raise
            self._refusal = None

    def _settle(self, lowered: Lowered) -> None:
        """Give the graph's instances and carried values their devices, for good."""
        if len(self.placement.replicas) > 1:
            _refuse_state(lowered)
        for state, segments in lowered.states.items():
            home = self.instance_homes.setdefault(state, segments[0].place)
            for segment in segments:
                if segment.place != home:
                    op = next(op for op in segment.ops if op.state == state)
                    raise TraceError(
                        f"an instance of {op.label} lives on {home} but is called on "
                        f"{segment.place}; give each device its own",
                        str(op.line),
                    )
        for name, (segment, op) in [*lowered.carries.items(), *lowered.hands_on.items()]:
            if name in self.parameter_names or "@" in name:
                raise TraceError(
                    f"{name!r} cannot be carried: it is a parameter's name, or has an @",
                    str(op.line),
                )
            self.carried_homes.setdefault(name, segment.place)

    def settled_carried(self) -> Carried:
        """What the next call will find in the main scope."""
        if self.closed or self._refusal or self._replacements != len(self.dispatcher.replaced):
            self.check_whole()
        if self._retyping is not None:
            self.dispatcher.wait(self._retyping)
            self._retyping = None
        return self._carried

    def plan(
        self, pieces: Mapping[int, Lowered], microbatches: int, policy: Policy = _IN_ORDER
    ) -> Plans:
        homes = Homes(
            self.parameter_homes,
            self.carried_homes,
            frozenset(self._carried),
            self.placement.replicas,
        )
        order = partial(ordered_units, policy=policy, topology=self.dispatcher.topology)
        return Plans(self.number, pieces, microbatches, order, homes)

    def start(
        self,
        launch: Launch,
        feeds: Mapping[int, Sequence[Any]],
        conclude: Conclude,
        carried: Carried | None,
    ) -> Call:
        """`feeds` are by rank. `carried` is what a commit leaves, if that is new.

        `conclude` must refer to `launch`, which then lasts until the call has ended.
        """
        if carried is None:
            return self.dispatcher.start(launch.job, feeds, conclude)

        self._retyping = self.dispatcher.start(
            launch.job, feeds, partial(self._retype, conclude, carried)
        )
        return self._retyping

    def _retype(self, conclude: Conclude, carried: Carried, replies: Replies) -> Any:
        result, numbers = conclude(replies)
        if numbers is not None:
            self._carried = carried
        return result, numbers

    def read_parameters(self) -> dict[str, Any]:
        self.check_whole()
        values, owners = {}, defaultdict(list)
        for name in self.parameter_names:
            if name in self.unplaced:
                value = self.unplaced[name]
                values[name] = np.asarray(value) if has_lazies(value) else owned(value)
            else:
                owners[self.parameter_homes[name][0].rank].append(name)

        def read(replies: Replies) -> None:
            for rank, names in owners.items():
                for position, name in enumerate(names):
                    values[name] = owned(fetched(replies, Ticket(rank, position)))

        tags = {rank: (self.number, names) for rank, names in owners.items()}
        self.dispatcher.ask(wire.READ, tags, read, self.number)
        return values

    def _close_branches(self) -> None:
        for branch in [*self.branches]:
            branch.close()

    def close(self) -> None:
        self.closed, self.unplaced = True, {}
        self._close_branches()
        self.dispatcher.cancel_program(self.number)
        self._forget()


class Branch(Program):
    """A scope of its own on each device, in which a program's parameters can be read."""

    def __init__(self, parent: Program) -> None:
        parent.check_whole()
        vars(self).update(vars(parent))
        self._parent = parent
        self._open_scope()
        parent.branches.add(self)
        self._branch_off(self.dispatcher.living)

    def _branch_off(self, ranks: Collection[int]) -> None:
        for rank in ranks:
            self.dispatcher.tell(rank, wire.BRANCH, (self.number, self._parent.number))

    def _equip(self, ranks: Collection[int]) -> None:
        self._branch_off(ranks)
        super()._equip(ranks)
