"""What the driver tells a simulator, beyond what it sends to the devices."""

from collections.abc import Mapping
from typing import Protocol

from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Plan
from oarlock.devices.base.sketch import Sketch
from oarlock.devices.base.topology import Topology


class Simulated(Protocol):
    topology: Topology
    shapes_only: bool

    def clock(self) -> float: ...

    def show_code(self, number: int, sketches: Mapping[str, Sketch]) -> None: ...

    def show_plans(self, number: int, plans: Mapping[Place, Plan]) -> None: ...

    def rewind(self, program: int, steps: int) -> None:
        """A Trainer has gone back to a checkpoint, so faults count its steps from there."""
