"""Which ops can be divided among the devices of a stage, and in what ways."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from oarlock.graph.placement.sharding import units_of
from oarlock.handles.comm.copy_cross_scope import Take
from oarlock.handles.comm.state import WriteState
from oarlock.handles.ir.layout import REPLICATED, Layout, Partial, Partitioning, Positions, Split
from oarlock.handles.ir.op_handle import OpHandle, Primitive
from oarlock.handles.ir.sizes import (
    Dim,
    Size,
    data_size,
    data_symbols,
    hint,
    renamed,
    same,
    symbols,
)
from oarlock.handles.ir.var_handle import DummyVarHandle, VarHandle
from oarlock.handles.ops.creation import Measure
from oarlock.handles.ops.embedding import Embedding
from oarlock.handles.ops.indexing import GetItem
from oarlock.handles.ops.selection import OPERAND


def runs_on_all(op: OpHandle) -> bool:
    """Any other op runs on the first device alone, so that it runs as often as it did."""
    if not isinstance(op, Primitive) or isinstance(op, Take | Measure) or op.crosses:
        return False
    is_ordered = op.signals or any(isinstance(var, DummyVarHandle) for var in op.waits)
    shows_a_size = any(isinstance(x, Measure) for var in op.outputs for x in var.readers)
    is_dense = all(var.spec and var.spec.is_dense for var in (*op.inputs, *op.outputs))
    return is_dense and not (op.sub_graph or op.sub_scope or is_ordered or shows_a_size)


def looks_up_split_rows(op: OpHandle, table: Layout) -> bool:
    """Then each device finds the rows that it has, and gives zeros for the others."""
    is_lookup = type(op) is Embedding or (type(op) is GetItem and op.index == (OPERAND,))
    if not (is_lookup and isinstance(table, Split) and table.axis == 0):
        return False
    rows, ids = (var.spec.dtype.kind if var.spec else "O" for var in op.inputs)
    return rows in "biufc" and ids in "iu"  # the devices' rows are added up


def way_of(
    op: OpHandle,
    at: int,
    split: Split,
    layouts: Sequence[Layout],
    differentiated: Collection[VarHandle],
) -> Partitioning | None:
    """How it runs if one of its inputs, or then of its results, is split so."""
    if isinstance(op, WriteState):
        return Partitioning([split], [])
    if at == 0 and looks_up_split_rows(op, split):
        return Partitioning([split, REPLICATED], [Partial(np.add)])
    way = op.partition_rule(_Proposal(at, split, layouts))
    if way is None:
        return None
    for var, layout in zip((*op.inputs, *op.outputs), (*way.inputs, *way.outputs), strict=True):
        if isinstance(layout, Positions) or (isinstance(layout, Split) and not _fits(var, layout)):
            return None
        # Equal maxima share a gradient, and a device cannot know how many the others have.
        if isinstance(layout, Partial) and layout.ufunc is not np.add and var in differentiated:
            return None
    return way


def _fits(var: VarHandle, split: Split) -> bool:
    size, units = var.shape[split.axis], units_of(split)
    if split.private or not (units and units.hint) or data_symbols((size, split.size)):
        return False
    if type(size) is int and len(symbols(split.size)) == 1:
        return size == hint(split.size)  # as below, but far sooner
    return same(size, renamed(split.size, {units.name: units.hint}))


class _Proposal:
    """Sizes that the data decides are never split."""

    def __init__(self, at: int, split: Split, layouts: Sequence[Layout]) -> None:
        self.at, self.split, self.layouts = at, split, layouts

    def part_by(self, var: VarHandle, *key: Hashable) -> Size:
        return data_size()

    def split_of(self, size: Dim) -> Split | None:
        return None

    def start_of(self, split: Split) -> Dim | None:
        return None

    def through(self, *_: Any) -> Any:
        raise AssertionError("a loop runs on the first device alone")
