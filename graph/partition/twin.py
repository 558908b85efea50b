"""What came of `len(x)`.

Once Python has the number of rows, it may turn up in any constant or branch. So the function is
traced again on the whole batch's rows, as the plain call would run, and the two are compared.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.devices.base.errors import TraceValueError
from oarlock.graph.graph import Graph
from oarlock.graph.partition import tags
from oarlock.graph.partition.tags import Kind, Tag
from oarlock.graph.tracing.recorder import identical
from oarlock.graph.tracing.signature import ROW_OFFSET, Inputs
from oarlock.graph.tracing.trace import Subject, Trace, trace
from oarlock.handles.ir.op_handle import Crossing, OpHandle
from oarlock.handles.ir.sizes import hint
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.indexing import Indexing
from oarlock.handles.ops.shapes import Broadcast, Reshape

_OPTIONAL = (Broadcast, Reshape)  # left out of a trace where they happen to change nothing


class Twin:
    """A trace's counterpart on the whole batch. Without a pin, each value is its own twin."""

    def __init__(self, subject: Subject, inputs: Inputs, traced: Trace) -> None:
        self.verdict: Tag | None = None  # on every output, if the two cannot be compared
        self.loops = False  # whether that is because of a loop over the rows
        self._vars: dict[VarHandle, VarHandle] = {}
        self._ops: dict[int, OpHandle] = {}
        self._knows_offset = ROW_OFFSET in traced.signature.guards.pinned
        pin = traced.signature.pin_of_rows
        if pin is None:
            return
        rows, line = pin
        self._ratio = inputs.total / rows if inputs.total > rows else 2
        self.verdict = Tag(Kind.LOST, why="Python takes the number of rows", line=line)
        try:
            twin = trace(subject, _whole(subject, inputs, self._ratio))
        except Exception as error:
            # Code that carries, or checks its own sizes, may be written for micro-batches only.
            is_real = (
                inputs.total > rows and not traced.signature.carries and not self._knows_offset
            )
            if isinstance(error, TraceValueError) and is_real:
                raise
            return
        graph, whole = traced.graph, twin.graph
        if _labels(whole) == _labels(graph):
            self.verdict = None
            pairs = zip(_all_ops(graph), _all_ops(whole), strict=True)
            if not all(self._pair(*ops) for ops in pairs):
                self.verdict = replace(tags.USES_ROW_COUNT, line=line)
        elif _labels(whole, _OPTIONAL) != _labels(graph, _OPTIONAL):
            # A draw for each row would be the same in every micro-batch.
            draws_alike = _labels(whole).count("Draw") == _labels(graph).count("Draw")
            self.loops = draws_alike and _picks_rows(whole)
            if not (self.loops or inputs.total == rows or self._knows_offset):
                self.verdict = replace(tags.USES_ROW_COUNT, line=line)
        self._vars.update(zip(graph.outputs, whole.outputs, strict=False))

    def _pair(self, op: OpHandle, twin: OpHandle) -> bool:
        """By their ops, since the traces need not have equally many constants.

        False if one constant stands for two different ones.
        """
        self._ops[id(op)] = twin
        for edges in zip(_edges(op), _edges(twin), strict=True):
            for ours, theirs in zip(*edges, strict=False):
                known = self._vars.setdefault(ours, theirs)
                if known is not theirs and not identical(known.value, theirs.value):
                    return False
        return True

    def of(self, op: OpHandle) -> OpHandle:
        return self._ops.get(id(op), op)

    def growing_axes(self, var: VarHandle) -> list[int]:
        """The axes that grow with the batch, whether or not they still show its symbol."""
        twin = self._vars.get(var)
        if var.spec is None or twin is None or twin.spec is None:
            return var.spec.batch_axes if var.spec else []
        pairs = enumerate(zip(var.spec.shape, twin.spec.shape, strict=False))
        return [
            axis
            for axis, (ours, theirs) in pairs
            if hint(ours) != hint(theirs) or (hint(ours) is None and axis in var.spec.batch_axes)
        ]

    def tag_constant(self, var: VarHandle) -> Tag:
        ours, whole = np.asarray(var.value), np.asarray(self._vars.get(var, var).value)
        if var not in self._vars or identical(ours, whole):
            return Tag(Kind.FIXED if ours.any() else Kind.ZERO)
        if self._knows_offset:
            return Tag(Kind.LOCAL)
        tag = self._tag_differing(ours, whole, self.growing_axes(var))
        return replace(tag, line=var.readers[0].line) if tag.why and var.readers else tag

    def _tag_differing(self, ours: Any, whole: Any, axes: list[int]) -> Tag:
        if len(axes) > 1:
            return tags.MIXES_ROWS
        first = tuple(slice(1 if axis in axes else None) for axis in range(ours.ndim))
        if whole.ndim != ours.ndim or not (whole == whole[first]).all():
            counts_up = whole.dtype.kind in "iu" and (whole.ravel() == np.arange(whole.size)).all()
            counts_up = counts_up and (ours.ravel() == np.arange(ours.size)).all()
            return tags.POSITIONS if counts_up else tags.USES_POSITIONS
        for power in (0, 1, -1):
            scaled = whole[first] / self._ratio**power
            if ours[first].shape == scaled.shape and np.allclose(ours, scaled, 1e-6, 0):
                return Tag(Kind.FIXED if ours.any() else Kind.ZERO, power)
        return tags.USES_ROW_COUNT


def _whole(subject: Subject, inputs: Inputs, ratio: float) -> Inputs:
    specs = [
        spec.with_shape((round(ratio * spec.shape[0]), *spec.shape[1:]))
        if spec and argument.has_rows and spec.shape[0] is not None
        else spec
        for argument, spec in zip(subject.arguments, inputs.specs, strict=True)
    ]
    return inputs._replace(specs=specs, offset=0)


def _all_ops(graph: Graph) -> list[OpHandle]:
    return [inner for op in graph.ops for inner in op.with_sub_graphs()]


def _edges(op: OpHandle) -> list[Sequence[VarHandle]]:
    body = op.sub_graph
    return [op.inputs, op.outputs, *((body.arguments, body.results) if body else ())]


def _labels(graph: Graph, ignored: tuple[type, ...] = ()) -> list[str]:
    return [op.label for op in _all_ops(graph) if not isinstance(op, ignored)]


def _picks_rows(graph: Graph) -> bool:
    """If so, the graphs may differ by a loop over the rows, and not by a branch."""
    for op in graph.ops:
        specs: list[Any] = [var.spec for var in op.inputs]
        if isinstance(op, Indexing) and specs[0].batch_axes and op.crossing(*specs) is Crossing.MIX:
            return True
    return False
