"""What the simulator must know of a segment, beyond its code. The compiler provides it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from oarlock.devices.base.plan import Variables
from oarlock.devices.base.topology import Work

Sizes = dict[str, int]  # the symbols' values in one micro-batch


class Cost(NamedTuple):
    work: Work
    # For a simulator of shapes: what the segment sends, and the sparse gradients that it lists.
    sent: Variables
    rows: list[tuple[str, Any]]


class Need(NamedTuple):
    """A value that a segment takes from its micro scope. Each op comes as a description."""

    writer: str
    reader: str
    sent_as: str  # its name in the sender's scope, if it comes from another device


class Order(NamedTuple):
    """Two ops that conflict, of which the first is in another `segment` and must run first."""

    segment: str
    first: str
    second: str


class Sketch(Protocol):
    backward: bool

    @property
    def adds_gradients(self) -> bool: ...

    @property
    def depends_on_data(self) -> bool:
        """Whether some of its sizes show only once it has run."""

    @property
    def constant_bytes(self) -> int:
        """Of the arrays in the device's code that it is the first to read."""

    @property
    def needs(self) -> Mapping[str, Need]: ...

    @property
    def takes(self) -> Mapping[str, str]:
        """The reader of each parameter and carried value, by the names under which that is sent."""

    @property
    def hands_on(self) -> Mapping[str, str]:
        """The writer of each value for the next micro-batch, likewise."""

    @property
    def follows(self) -> Sequence[Order]: ...

    @property
    def instances(self) -> Sequence[tuple[Hashable, str]]:
        """The stateful ops that it calls, in order."""

    @property
    def flaws(self) -> Sequence[str]:
        """Races within its own code, which no timing can avoid."""

    def observe(self, micro: Variables, sizes: Sizes) -> None:
        """Add to `sizes` what these values show: its scope's, or its own local variables."""

    def least_step(self, sizes: Sizes) -> Work:
        """Of one step of its loops."""

    def cost(self, sizes: Sizes) -> Cost:
        """Adds to `sizes` an estimate of each that is still missing."""
