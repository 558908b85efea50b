"""A graph of what a call does around its segments, such as summing gradients and updating.

Its values lie in the devices' main scopes. It is written for the first replica, and all run it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Apply, Load, Variables
from oarlock.graph.graph import Graph
from oarlock.graph.planning.plans import Plans
from oarlock.handles.ir.op_handle import BuiltIn
from oarlock.handles.ir.var_handle import Source, VarHandle

# For each variable that an op reads: its own name, and those of other devices' values of it.
Names = Mapping[str, Sequence[str]]


class When(Enum):
    BEFORE = auto()  # the segments
    AFTER = auto()
    COMMIT = auto()  # only if the call has succeeded on all devices


class MainOp(BuiltIn):
    """It works in place on its device's main scope, and so is given that and not its values."""

    when = When.AFTER

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        """The kernel. In a commit, `numbers` come with the driver's verdict."""
        raise NotImplementedError

    def outline(self, replica: int, names: Names, main: Variables) -> None:
        """Stands for the kernel on a simulator of shapes."""

    def load(self, replica: int, names: Names) -> Load:
        return Load()

    def temporaries(self, replica: int) -> Iterable[str]:
        """What it leaves in the main scope until the call ends."""
        return ()

    def describe(self, names: Names) -> str:
        return self.label

    def step(self, replica: int, names: Names) -> Apply:
        op = self.detached()
        load = op.load(replica, names)._replace(outline=partial(op.outline, replica, names))
        return Apply(op.describe(names), partial(op.apply, replica, names), load)

    def lower(self, plans: Plans, names: Sequence[Names]) -> None:
        """`names` are by replica. A collective adds sends and waits too."""
        for replica, place in enumerate(self.places(plans)):
            step, plan = self.step(replica, names[replica]), plans.by_place[place]
            if self.when is When.BEFORE:
                plans.prepare(place, step)
            else:
                (plan.commit if self.when is When.COMMIT else plan.steps).append(step)
            plan.temporaries += self.temporaries(replica)

    def places(self, plans: Plans) -> list[Place]:
        assert self.place is not None
        return plans.mirrors(self.place)


class MainGraph(Graph):
    """A variable has its own versions on each device. The first is what the scope has by then."""

    def __init__(self) -> None:
        super().__init__()
        self._versions: dict[tuple[str, Place], VarHandle] = {}

    def on(self, place: Place, name: str) -> VarHandle:
        if (name, place) not in self._versions:
            var = self._versions[name, place] = self.add_source(name, None, Source.PARAMETER)
            var.place = place
        return self._versions[name, place]

    def run(
        self,
        op: MainOp,
        place: Place,
        reads: Iterable[str | VarHandle] = (),
        writes: Sequence[str] = (),
    ) -> None:
        """It reads what it writes. A name is of a variable on its own device."""
        edges = (self.on(place, x) if isinstance(x, str) else x for x in (*writes, *reads))
        op.place = place
        outputs = self.append_typed(op, [*dict.fromkeys(edges)], [None] * len(writes))
        for name, var in zip(writes, outputs, strict=True):
            var.name, var.place, var.version = name, place, self.on(place, name).version + 1
            self._versions[name, place] = var

    def lower(self, plans: Plans) -> None:
        """Values cross between devices all together, so each must be made before any is read."""
        arrived: Mapping[Place, Names] = {}
        for op in self.ops:
            assert isinstance(op, MainOp)
            guests = {var.name for var in op.inputs if var.place != op.place}
            if guests and not arrived:
                arrived = plans.exchange("gradients", self._crossing(plans))
            own = {var.name: [var.name] for var in op.inputs}
            names = (
                own | {name: [name, *arrived[place][name]] for name in guests} if guests else own
                for place in op.places(plans)
            )
            op.lower(plans, [*names])

    def _crossing(self, plans: Plans) -> dict[tuple[Place, Place], list[str]]:
        sent: defaultdict[tuple[Place, Place], list[str]] = defaultdict(list)
        for op in self.ops:
            for var in op.inputs:
                if var.place and op.place and var.place != op.place:
                    for route in zip(
                        plans.mirrors(var.place), plans.mirrors(op.place), strict=True
                    ):
                        sent[route].append(var.name)
        return sent
