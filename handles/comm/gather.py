"""SelectedRows in a graph, and `gather`, which brings parts from many devices to one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError, MixedDtypesError
from oarlock.devices.base.values import Array, SelectedRows, concatenate, numbers_of
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.layout import Partitioning, Proposal, by_labels, labels_except
from oarlock.handles.ir.op_handle import Emitter, Primitive
from oarlock.handles.ir.sizes import data_size, describe, may_equal
from oarlock.handles.ir.spec import Spec, StandIn, preferred, spec_of
from oarlock.handles.ops.shapes import joined_shape, split_like


class GatherOpHandle(Primitive):
    """Concatenates its inputs in order, into fresh memory on its own device.

    SelectedRows are neither sorted nor summed, so the result stands for the sum of the parts. As
    for any op, each input from another device is awaited through its producer's event.
    """

    def run(self, *values: Any) -> Any:
        return gather_parts(*values)

    def infer(self, *specs: Spec | None) -> Spec | None:
        known = [spec for spec in specs if spec is not None]
        return _gathered_spec(known) if len(known) == len(specs) else None

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(gather_parts, *args)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        split = proposal.split
        is_dense = all(var.spec and var.spec.is_dense for var in self.inputs)
        return (
            Partitioning([split] * len(self.inputs), [split]) if split.axis and is_dense else None
        )

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        # A SelectedRows' gradient is that of its `value`.
        return split_like(gs[0], [numbers_of(arg) for arg in args], wanted, 0)


def _gathered_spec(specs: Sequence[Spec]) -> Spec:
    if not specs:
        raise BadValueError("gather needs at least one part")
    first = specs[0]
    for number, spec in enumerate(specs):
        if (spec.height is None) != (first.height is None):
            raise BadTypeError(f"of parts 0 and {number}, one is dense and one is a SelectedRows")
        if spec.height != first.height:
            raise BadValueError(f"part {number} has height {spec.height}, not {first.height}")
        if spec.dtype != first.dtype:
            raise MixedDtypesError(f"part {number} has dtype {spec.dtype}, not {first.dtype}")
        if spec.ndim == 0:
            raise BadValueError(f"part {number} has no axis to be joined on")
    return first.with_shape(joined_shape([spec.shape for spec in specs], 0))


def gather_parts(*parts: Any) -> Any:
    specs = [spec_of(part) for part in parts]
    for number, spec in enumerate(specs):
        if spec is None:
            kind = type(parts[number]).__name__
            raise BadTypeError(f"part {number} is a {kind}, not an array or a SelectedRows")
    height = _gathered_spec([spec for spec in specs if spec is not None]).height
    if height is None:
        return concatenate(parts)
    rows, value = concatenate([p.rows for p in parts]), concatenate([p.value for p in parts])
    return SelectedRows.of_valid_rows(rows, value, height)


def gather(parts: Iterable[Any]) -> Any:
    """SelectedRows, or dense arrays, from any stages, concatenated in order on the current one."""
    if isinstance(parts, SelectedRows | StandIn):
        raise BadTypeError("gather takes a list of parts: gather([a, b])")
    return bind(GatherOpHandle(), *parts)


class MakeSelectedRows(Primitive):
    height: int

    def infer(self, *specs: Spec) -> Spec:
        rows, value = specs
        if rows.dtype.kind not in "iu" and rows.shape != (0,):
            raise BadTypeError(f"rows must be integers, not {rows.dtype}")
        if rows.ndim != 1 or value.ndim == 0 or not may_equal(rows.shape[0], value.shape[0]):
            raise BadValueError(
                f"rows of shape {describe(rows.shape)} need one row of value each, "
                f"but value has shape {describe(value.shape)}"
            )
        count = preferred(rows.shape[0], value.shape[0])
        return Spec((count, *value.shape[1:]), value.dtype, height=self.height)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(SelectedRows, *args, height=self.height)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        labels = labels_except(self.inputs[1], range(1, len(self.inputs[1].shape)))
        return by_labels(proposal, [[0], labels], [labels]) if proposal.split.runs == 1 else None

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return g


class SelectedRowsMember(Primitive):
    """One of `rows`, `value`, `merged()` and `to_dense()`."""

    member: str

    def __post_init__(self) -> None:
        self.is_view = not self.member.endswith("()")

    def infer(self, *specs: Spec) -> Spec:
        (x,) = specs
        match self.member:
            case "rows":
                return Spec(x.shape[:1], np.int64)
            case "value":
                return Spec(x.shape, x.dtype)
            case "merged()":
                return x.with_shape((data_size(), *x.shape[1:]))
        return Spec((x.height, *x.shape[1:]), x.dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        return f"{args[0]}.{self.member}"

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        split = proposal.split
        return Partitioning([split], [split]) if self.is_view and not split.axis else None

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        if self.member == "value":
            return g
        rows = args[0].rows
        return g[rows if self.member == "to_dense()" else np.searchsorted(out.rows, rows)]
