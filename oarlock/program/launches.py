"""Plans that are installed on the devices, and the command that starts them."""

import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from oarlock.devices.base.plan import Code, Purpose
from oarlock.devices.driver.call import Command
from oarlock.devices.driver.dispatcher import Dispatcher
from oarlock.devices.transport import wire
from oarlock.graph.codegen.lower import Lowered
from oarlock.graph.planning.plans import Plans
from oarlock.handles.comm.copy_cross_scope import Put

if TYPE_CHECKING:
    from oarlock.program.program import Program


class Launch(Command):
    """The command to follow plans, which the devices hold until this object is dropped."""

    def __init__(self, program: "Program", plans: Plans, lowered_of: Mapping[int, Lowered]) -> None:
        dispatcher = program.dispatcher
        self.number = dispatcher.new_number()
        # Holding these keeps their scopes and code on the devices.
        self._owner = program
        self.lowered_of = lowered_of
        self.plans = plans.finished()
        self.feeds = {place.rank: plans.feeds[place] for place in self.plans}
        super().__init__(
            wire.CALL,
            dict.fromkeys(self.feeds, self.number),
            sum(plan.replies for plan in self.plans.values()),
            [place.rank for place, plan in self.plans.items() if plan.commit],
            program.number,
        )
        graphs = dict.fromkeys(lowered_of.values())
        homes = (place for x in graphs for place in program.state.places_of_instances(x))
        self.changed = {*self.voters, *(place.rank for place in homes)}  # where it leaves state
        may_repeat = plans.purpose is Purpose.CALL and not self.changed
        if program.rescue and may_repeat and not any(map(_has_effects, graphs)):
            self.rescue = partial(program.rescue, program)
        forget_when_dropped(self, dispatcher, list(self.feeds))
        if dispatcher.simulation is not None:
            dispatcher.simulation.show_plans(self.number, self.plans)
        self.install(self.feeds)
        program.launches.add(self)

    def install(self, ranks: Collection[int]) -> None:
        for place, plan in self.plans.items():
            if place.rank in ranks:
                self._owner.dispatcher.install(place.rank, self.number, self._owner.number, plan)


class SentCode:
    """A graph's code, pickled once, since the user may change the objects that it refers to."""

    def __init__(self, program: "Program", lowered: Lowered) -> None:
        self._dispatcher, self._replicas = program.dispatcher, program.placement.replicas
        self._numbers, codes = (lowered.number, program.number), lowered.code
        if (simulation := self._dispatcher.simulation) is not None:
            adapted = Code.shape_only if simulation.shapes_only else Code.telling
            codes = {place: adapted(code) for place, code in codes.items()}
        self._codes = {place: wire.pickled(code) for place, code in codes.items()}

    def install(self, ranks: Collection[int]) -> None:
        for mirror in self._replicas:
            moved = {ours.rank: theirs.rank for ours, theirs in mirror.items() if ours != theirs}
            for place, code in self._codes.items():
                if (rank := mirror[place].rank) in ranks:
                    self._dispatcher.install(rank, *self._numbers, _Mirrored(code, moved))


@dataclass
class _Mirrored:
    """It arrives as the Code of one replica."""

    code: wire.Pickled
    ranks: dict[int, int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _mirrored, (self.code, self.ranks)


def _mirrored(code: wire.Pickled, ranks: dict[int, int]) -> Code:
    opened: Code = wire.opened(code)
    return replace(opened, ranks=ranks)


def _has_effects(lowered: Lowered) -> bool:
    ops = (op for outer in lowered.graph.ops for op in outer.with_sub_graphs() if not op.sub_graph)
    return not all(op.pure or op.repeatable or isinstance(op, Put) for op in ops)


def forget_when_dropped(item: Any, dispatcher: Dispatcher, ranks: list[int]) -> Callable[[], Any]:
    finalizer = weakref.finalize(item, dispatcher.forget, item.number, ranks)
    finalizer.atexit = False
    return finalizer
