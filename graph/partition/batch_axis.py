"""The pass that tags each value of a trace on a micro-batch.

Types show where the batch axis is. Tags add what has been done along it, so that a result is either
put together exactly or refused.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock.graph.graph import Graph
from oarlock.graph.partition import tags as known
from oarlock.graph.partition.tags import INDEPENDENT, REDUCED, Kind, Tag, combine
from oarlock.graph.partition.twin import Twin
from oarlock.graph.tracing.signature import ROW_OFFSET
from oarlock.handles.comm.copy_cross_scope import CarryOpHandle
from oarlock.handles.external.foreign import Foreign
from oarlock.handles.ir.op_handle import AlongAxes, Crossing, OpHandle
from oarlock.handles.ir.sizes import Dim, Size, batch_degree, batch_symbol, hint, symbols
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Full, SizeValue
from oarlock.handles.ops.draw import Draw
from oarlock.handles.ops.elementwise import Cast, Ufunc, Where
from oarlock.handles.ops.indexing import Indexing, SetItem
from oarlock.handles.ops.shapes import Broadcast, Concatenate, Reshape
from oarlock.handles.ragged.offsets import MakeOffsets

_MIXES_STATISTIC = Tag(Kind.MIXED, why="mixes a statistic of the batch into its rows")
_DRAWS_BY_COUNT = Tag(
    Kind.MIXED, why="draws after len(x) has hidden the batch axis (x.shape[0] keeps it in view)"
)


class BatchAnalysis:
    def __init__(self, graph: Graph, twin: Twin) -> None:
        self.twin = twin
        self.assumed: list[Tag] = []  # where tracking went on without proof
        self.may_mix = any(isinstance(op, CarryOpHandle) for op in graph.ops)
        self.tags = {var: self._of_source(var) for var in graph.vars if var.source}
        self._tag(graph.live_ops(graph.outputs))
        for var in graph.outputs:
            # A loop that gives a row for each row may be fine. One that folds them up is not.
            folds = twin.loops and self.tags[var].kind is Kind.MIXED and not twin.growing_axes(var)
            if twin.verdict and not folds:
                self.tags[var] = self._unless_carrying(var, twin.verdict)

    def _tag(self, ops: Sequence[OpHandle]) -> None:
        for op in ops:
            if (body := op.sub_graph) is not None:
                # Its own arguments are rows, and what it shares is tagged already.
                self.tags |= {v: _of_argument(v) for v in body.arguments if v not in self.tags}
                self._tag(body.ops)
            for var in op.outputs:
                self.tags[var] = self._of_result(op, var)

    def _of_source(self, var: VarHandle) -> Tag:
        if var.source is Source.FEED:
            return _own(var)
        spec = var.spec
        if var.source is Source.CONSTANT and spec and spec.is_dense and spec.dtype.kind in "biufc":
            return self._unless_carrying(var, self.twin.tag_constant(var))
        return Tag(Kind.FIXED)

    def _unless_carrying(self, var: VarHandle, tag: Tag) -> Tag:
        return _own(var) if tag.kind is Kind.MIXED and self.may_mix else tag

    def _of_result(self, op: OpHandle, var: VarHandle) -> Tag:
        tags = [self.tags[v] for v in (*op.inputs, *(op.sub_graph.results if op.sub_graph else ()))]
        if op.per_microbatch:
            for v, tag in zip(op.inputs, tags, strict=False):
                if tag.kind is Kind.MIXED and v.producer and v.spec and v.spec.batch_axes:
                    return tag  # those rows were mixed outside the block
            is_fixed = op.pure and all(t.kind in INDEPENDENT and not t.power for t in tags)
            if not (tags and is_fixed) or any(op.symbols()) or self.twin.growing_axes(var):
                return _own(var)
        if not op.pure and var.spec and var.spec.batch_axes:
            tags[: len(op.inputs)] = map(self._trusted, op.inputs)
        for kind in (Kind.MIXED, Kind.LOST):
            for tag in tags:
                if tag.kind is kind:
                    return tag
        if isinstance(op, Draw):
            return self._of_draw(op, var)
        knows_place = any(symbol.name == ROW_OFFSET for symbol in op.symbols())
        if isinstance(op, CarryOpHandle) or op.state is not None or knows_place:
            return _own(var)
        if op.sub_graph is not None:
            return self._unless_carrying(var, _of_loop(op, tags, var))
        tag = _of_size(op.size) if isinstance(op, SizeValue) else self._follow(op, tags, var)
        if tag.why and tag.line is None:
            tag = replace(tag, line=op.line)
        return self._unless_carrying(var, tag)

    def _trusted(self, var: VarHandle) -> Tag:
        """An object has no axes, but an op that declares rows of it has found the batch's again."""
        tag = self.tags[var]
        if var.spec is not None or tag.kind is not Kind.LOST:
            return tag
        self.assumed.append(tag)
        return Tag(Kind.ROWS)

    def _of_draw(self, op: Draw, var: VarHandle) -> Tag:
        axes = var.spec.batch_axes if var.spec else []
        is_placed = self.twin.growing_axes(var) == axes
        if self.may_mix or (is_placed and len(axes) < 2):
            return Tag(Kind.ROWS if axes else Kind.FIXED)
        return replace(known.MIXES_ROWS if is_placed else _DRAWS_BY_COUNT, line=op.line)

    def _follow(self, op: OpHandle, tags: list[Tag], var: VarHandle) -> Tag:
        specs: list[Any] = [v.spec for v in op.inputs]
        has_rows = any(spec and spec.batch_axes for spec in specs)
        crossing = op.crossing(*specs) if has_rows else None
        if crossing is Crossing.SUM and var.spec and var.spec.dtype == bool:
            crossing = Crossing.MAX  # booleans add up by "or"
        axes = var.spec.batch_axes if var.spec else []
        lost = Tag(Kind.LOST, why=f"the batch axis cannot be followed through {op.label}")
        if isinstance(op, Indexing) and self._indexes_by_row_count(op, specs, var):
            return known.USES_ROW_COUNT
        if isinstance(op, Indexing) and crossing is Crossing.LOOKUP:
            number, size = op.row_lookup(specs)
            if tags[number].kind is Kind.POSITIONS and _counts_to(specs[number], size):
                crossing, tags = None, [*tags[:number], Tag(Kind.ROWS), *tags[number + 1 :]]
        kinds = {tag.kind for tag in tags}
        positions = [tag for tag in tags if tag.kind is Kind.POSITIONS]
        is_ragged = any(tag.is_ragged for tag in positions)
        is_offset = Kind.LOCAL in kinds and not is_ragged  # row_offset() counts whole rows only
        if positions and not is_offset and crossing is not Crossing.UNKNOWN:
            stays = (
                (op.rearranges or isinstance(op, Cast))
                and tags[0].kind is Kind.POSITIONS
                and crossing is None
            )
            return tags[0] if stays else Tag(Kind.MIXED, why=positions[0].why)
        if crossing in (Crossing.MIX, Crossing.LOOKUP) or len(axes) > 1:
            return known.MIXES_ROWS
        if op.pure and (mixed := _mixing_of_inputs(op, specs, kinds, bool(has_rows or axes))):
            return mixed
        if isinstance(op, Foreign) and has_rows:
            why = f"{op.label} is taken to treat each row by itself, as it did on samples"
            self.assumed.append(Tag(Kind.LOST, why=why, line=op.line))
        if Kind.LOCAL in kinds:
            return _own(var)
        if isinstance(op, AlongAxes) and self._works_along_hidden_rows(op, specs):
            return known.USES_POSITIONS
        if op.numbers_rows and (has_rows or (var.spec and _ragged_axes(var.spec))):
            return known.RAGGED_POSITIONS
        grows = self.twin.growing_axes(var)
        if isinstance(op, Reshape) and 0 in specs[0].shape and grows == axes:
            return Tag(Kind.ROWS if axes else Kind.FIXED)  # it has no elements to mix
        if isinstance(op, Reshape) and has_rows and self._scatters_rows(op, grows):
            return known.MIXES_ROWS
        if crossing is Crossing.UNKNOWN or (has_rows and not axes and crossing is None):
            return lost
        if (axes and grows != axes) or (not op.pure and not kinds <= {*INDEPENDENT, Kind.ROWS}):
            return lost
        if not has_rows and kinds <= INDEPENDENT:
            grew = any(map(self.twin.growing_axes, op.inputs))
            if grew and (not grows or isinstance(op, SetItem | Concatenate | Foreign)):
                return lost
            if (
                grows
                and not grew
                and op.pure
                and not isinstance(op, Full | Broadcast | MakeOffsets)
            ):
                # Rows from nowhere: an arange, or a slice of something that is not cut.
                return known.POSITIONS if op.numbers_rows else known.USES_POSITIONS
        return combine(op, tags, crossing, bool(axes))

    def _works_along_hidden_rows(self, op: AlongAxes, specs: list[Spec]) -> bool:
        pairs = zip(op.inputs, op.along(*specs), strict=False)
        return any(set(self.twin.growing_axes(var)) & set(axes) for var, axes in pairs)

    def _scatters_rows(self, op: Reshape, grows: list[int]) -> bool:
        """Whether `len(x)` stands in the new shape where the rows are not."""
        twin = self.twin.of(op)
        specs: list[Any] = [v.spec for v in twin.inputs]
        return twin is not op and any(grows) and twin.crossing(*specs) is not None

    def _indexes_by_row_count(self, op: Indexing, specs: list[Spec], var: VarHandle) -> bool:
        if not specs[0].batch_axes and self.twin.growing_axes(var):
            return False  # for the rules on positions to judge
        twin = self.twin.of(op)
        assert isinstance(twin, Indexing)
        return len(op.index) != len(twin.index) or any(
            batch_symbol(op.index[place]) or repr(op.index[place]) != repr(twin.index[place])
            for place in op.beside_rows(specs)
        )


def _own(var: VarHandle) -> Tag:
    return Tag(Kind.ROWS if var.spec and var.spec.batch_axes else Kind.LOCAL)


def _of_argument(var: VarHandle) -> Tag:
    return Tag(Kind.ROWS if var.spec and var.spec.batch_axes else Kind.FIXED)


def _of_loop(op: OpHandle, tags: list[Tag], var: VarHandle) -> Tag:
    """`tags` are those of its inputs, and of its body's results."""
    if any(tag.kind in REDUCED.values() for tag in tags):
        return replace(_MIXES_STATISTIC, line=op.line)
    if any(tag.power or tag.kind is Kind.POSITIONS for tag in tags):
        return replace(known.USES_ROW_COUNT, line=op.line)
    return Tag(Kind.FIXED) if all(tag.kind in INDEPENDENT for tag in tags) else _own(var)


def _of_size(size: Dim) -> Tag:
    if any(symbol.hint is None and not symbol.batch for symbol in symbols(size)):
        return Tag(Kind.LOCAL)
    degree = batch_degree(size) if isinstance(size, Size) else 0
    if hint(size) is None and degree == 1:
        return Tag(Kind.SUM)  # a count of selected rows
    if hint(size) is None or degree is None:
        return known.USES_ROW_COUNT
    return Tag(Kind.FIXED, degree, size if degree == 1 else None)


def _counts_to(positions: Spec, size: Dim) -> bool:
    count: Dim = math.prod(positions.shape)
    if hint(count) is None and hint(size) is None:
        return True  # two selections, which only the data can tell apart
    return hint(count) == hint(size)


def _orders_differ(specs: list[Spec | None]) -> bool:
    """Whether the inputs lay their rows out differently, as (n, t) and (t, n) do once flat."""
    rows = (batch_symbol(spec.shape) for spec in specs if spec and spec.depth is None)
    return len({hint(symbol.runs) for symbol in rows if symbol}) > 1


def _mixing_of_inputs(
    op: OpHandle, specs: list[Any], kinds: set[Kind], has_rows: bool
) -> Tag | None:
    if _orders_differ(specs):
        return known.MIXES_ROWS
    if isinstance(op, Ufunc | Where) and _pairs_unlike_rows(specs):
        return known.PAIRS_UNLIKE_ROWS
    return _MIXES_STATISTIC if has_rows and kinds & set(REDUCED.values()) else None


def _ragged_axes(spec: Spec) -> list[int]:
    """From the right: those that hold rows of the batch whose number the data decides."""
    return [axis - spec.ndim for axis in spec.batch_axes if hint(spec.shape[axis]) is None]


def _pairs_unlike_rows(specs: list[Spec]) -> bool:
    """Whether a broadcast lines such rows up with the batch's own, or with an uncut array's."""
    axes = {axis for spec in specs for axis in _ragged_axes(spec)}
    sizes = (spec.shape[axis] for spec in specs for axis in axes if spec.ndim >= -axis)
    return any(hint(size) is not None and (batch_symbol(size) or hint(size) != 1) for size in sizes)
