"""The stand-in for a SelectedRows."""

from typing import Any

from oarlock.devices.base.errors import TraceError
from oarlock.graph.tracing.traced import Traced
from oarlock.handles.comm.gather import SelectedRowsMember
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.spec import Spec


class TracedRows(Traced):
    """A SelectedRows that does not exist yet."""

    __slots__ = ()
    _is_scalar = False

    @property
    def spec(self) -> Spec:
        raise TraceError("NumPy does not take a SelectedRows; use its .value or .to_dense()")

    @property
    def height(self) -> int | None:
        return super().spec.height

    @property
    def rows(self) -> Any:
        return bind(SelectedRowsMember("rows"), self)

    @property
    def value(self) -> Any:
        return bind(SelectedRowsMember("value"), self).as_view_of(self)

    def merged(self) -> Any:
        return bind(SelectedRowsMember("merged()"), self)

    def to_dense(self) -> Any:
        return bind(SelectedRowsMember("to_dense()"), self)
