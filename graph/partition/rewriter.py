"""Rewriting the whole batch's ops for its pieces. What has no rule that fits runs once.

So a rule that is missing costs speed, and never changes a result.
"""

from collections.abc import Sequence

import numpy as np

from oarlock.graph.constructs.loop import LoopOpHandle
from oarlock.graph.partition.builder import Builder
from oarlock.graph.partition.layouts import FREE, ONCE, Layouts, Unsplit
from oarlock.graph.partition.sums import as_sum
from oarlock.handles.ir.layout import REPLICATED, Layout, Partial, Partitioning, Positions, Split
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Arange, Measure
from oarlock.handles.ops.elementwise import Cast, Identity
from oarlock.handles.ops.indexing import GetItem
from oarlock.handles.ops.shapes import Reshape

View = Layout | Unsplit  # how a piece gets a value, or ONCE for the value itself
_DEEPEST = 24  # ops that are made again at a piece's size, before the rest is sliced


class Rewriter:
    def __init__(self, builder: Builder, layouts: Layouts) -> None:
        self._builder, self._layouts = builder, layouts
        self._views: dict[tuple[VarHandle, View], VarHandle] = {}
        # Ops that will have to run once after all, in another attempt.
        self.unsplittable: list[OpHandle] = []

    def define(self, var: VarHandle, view: View, new: VarHandle) -> None:
        self._views[var, view] = new

    def rewrite(self, op: OpHandle) -> Partitioning | None:
        self._builder.at = op
        way = self._layouts.decide(op)
        if way is not None:
            self._copy(op, way.inputs, way.outputs, way)
            return way
        is_free = op.outputs and self._layouts[op.outputs[0]] is FREE
        for view in (ONCE, REPLICATED) if is_free else (ONCE,):  # what nobody reads is dropped
            self._copy(op, [view] * len(op.inputs), [view] * len(op.outputs))
        return None

    def _copy(
        self,
        op: OpHandle,
        inputs: Sequence[View],
        outputs: Sequence[View],
        way: Partitioning | None = None,
        depth: int = 0,
    ) -> None:
        builder, once = self._builder, way is None and REPLICATED not in outputs
        own = len(op.inputs) - (len(op.shared) if isinstance(op, LoopOpHandle) else 0)
        given = [
            self.get(var, view, depth) for var, view in zip(op.inputs[:own], inputs, strict=False)
        ]
        specs = list(map(_spec_of, op.outputs, outputs))
        if isinstance(op, LoopOpHandle):
            made = self._copy_loop(op, given, specs, way)
        else:
            made = builder.copy(op, given, specs, once, **way.changes if way else {})
        for var, view, new in zip(op.outputs, outputs, made, strict=True):
            if isinstance(view, Partial):
                self.define(var, ONCE, self._combined(new, view, var))
            else:
                self.define(var, view, new)

    def _combined(self, piece: VarHandle, partial: Partial, var: VarHandle) -> VarHandle:
        whole = self._builder.gather(piece, partial, piece.spec)
        assert var.spec is not None
        return (
            self._builder.apply(Cast(var.spec.dtype), whole, once=True) if partial.dtype else whole
        )

    def _copy_loop(
        self,
        op: LoopOpHandle,
        inputs: list[VarHandle],
        specs: list[Spec | None],
        way: Partitioning | None,
    ) -> list[VarHandle]:
        cell, builder = op.cell, self._builder
        views: Sequence[View] = way.arguments if way else [ONCE] * len(cell.arguments)
        wanted: Sequence[View] = way.results if way else [ONCE] * len(cell.results)

        def result(var: VarHandle, view: View) -> VarHandle:
            if isinstance(view, Partial):
                is_whole = self._layouts[var] is ONCE
                found = as_sum(builder, self.get(var, ONCE)) if is_whole else None
            else:
                fits = isinstance(view, Unsplit) or self._layouts.fits(var, view)
                found = self.get(var, view) if fits else None
            self.unsplittable += [] if found else [op]
            return found or self.get(var, ONCE)

        def rewrite(arguments: list[VarHandle]) -> list[VarHandle]:
            for var, view, new in zip(cell.arguments, views, arguments, strict=True):
                self.define(var, view, new)
                if isinstance(view, Partial):
                    self.define(var, ONCE, self._combined(new, view, var))
                elif view is REPLICATED:  # what nobody reads is dropped
                    self.define(var, ONCE, builder.gather(new, Partial(np.maximum), var.spec))
            for inner in cell.body().ops:
                if not isinstance(inner, Measure):
                    self.rewrite(inner)
            builder.at = op
            return list(map(result, cell.results, wanted))

        arguments = list(map(_spec_of, cell.arguments, views))
        made = builder.copy_loop(op, inputs, specs, way is None, arguments, rewrite)
        copy = made[0].producer
        if way and copy and any(inner.once for inner in copy.with_sub_graphs()):
            self.unsplittable.append(op)
        return made

    def get(self, var: VarHandle, view: View, depth: int = 0) -> VarHandle:
        """The new graph's value for this view of a traced one."""
        if (var, view) not in self._views:
            self.define(var, view, self._converted(var, view, depth))
        return self._views[var, view]

    def _converted(self, var: VarHandle, view: View, depth: int) -> VarHandle:
        builder, layout = self._builder, self._layouts[var]
        if isinstance(view, Positions):
            size = view.split.size
            shape = tuple(size if axis == view.split.axis else 1 for axis in range(len(var.shape)))
            positions = builder.apply(Arange(size), once=False, beside=builder.size(size))
            return builder.apply(Reshape(shape), positions, once=False)
        if isinstance(layout, Split):
            if view is not ONCE:
                assert var.source is Source.FEED
                return builder.source(var, False, _spec_of(var, layout))
            if layout.private and var.producer:
                self.unsplittable.append(var.producer)
            return builder.gather(self.get(var, layout), layout, var.spec)
        if not isinstance(view, Split):
            return (
                builder.source(var, view is ONCE)
                if var.source
                else builder.scatter(self.get(var, ONCE))
            )
        if layout is FREE and (made := self._made_in_pieces(var, view, depth)):
            return made
        if layout is FREE and (start := self._layouts.start_of(view)) is not None:
            index = (*[slice(None)] * view.axis, slice(start, start + view.size))
            return builder.apply(
                GetItem(index), self.get(var, REPLICATED), once=False, spec=_spec_of(var, view)
            )
        whole = self.get(var, ONCE)
        return builder.scatter(
            whole if whole.producer else builder.apply(Identity(), whole, once=True), view
        )

    def _made_in_pieces(self, var: VarHandle, split: Split, depth: int) -> VarHandle | None:
        """Zeros or random numbers for the whole batch need never exist."""
        op = var.producer
        if op is None or len(op.outputs) > 1 or depth > _DEEPEST:
            return None
        way = self._layouts.way(op, len(op.inputs), split)
        if way is None or way.outputs[0] != split:
            return None
        self._copy(op, way.inputs, way.outputs, way, depth + 1)
        return self._views[var, split]


def _spec_of(var: VarHandle, view: View) -> Spec | None:
    return view.of(var.spec) if var.spec and isinstance(view, Split | Partial) else var.spec
