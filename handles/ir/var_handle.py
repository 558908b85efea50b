"""The edges of a graph."""

from enum import Enum
from typing import TYPE_CHECKING, Any

from oarlock.devices.base.place import Place
from oarlock.handles.ir.spec import Spec

if TYPE_CHECKING:
    from oarlock.handles.ir.op_handle import OpHandle


class Source(Enum):
    """Where a value comes from that no op produces."""

    FEED = "feed"  # the driver sends it with each micro-batch
    WHOLE = "whole"  # the driver sends it once, for all micro-batches
    PARAMETER = "parameter"  # it stays in the main scope
    CONSTANT = "constant"  # it is part of the code


class VarHandle:
    """One version of a variable: written by at most one op, read by any number."""

    requested_axes: tuple[int | None, ...] = ()  # by `ol.shard`, of which the last counts

    def __init__(
        self,
        name: str,
        spec: Spec | None = None,
        version: int = 0,
        source: Source | None = None,
        value: Any = None,
    ) -> None:
        self.name = name
        self.version = version
        self.spec = spec
        self.source = source
        self.value = value  # a constant's
        self.is_frozen = False  # a parameter that gets no gradient
        self.once = False  # it belongs to the whole batch, and not to each micro-batch
        self.graph: object = None
        self.place: Place | None = None  # until the graph is placed
        self.producer: OpHandle | None = None
        self.readers: list[OpHandle] = []

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of a scalar, if its type is not known."""
        return self.spec.shape if self.spec else ()

    def __repr__(self) -> str:
        version = f".{self.version}" if self.version else ""
        return f"{self.name}{version}" + (f"@{self.place}" if self.place else "")


class DummyVarHandle(VarHandle):
    """An edge that carries no data: its readers only wait for its producer."""
