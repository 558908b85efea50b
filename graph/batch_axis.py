"""How each value on a micro-batch relates to the same value on the whole batch.

Types show where the batch axis is. This pass adds what has been done along it, so that a result is
either put together exactly or refused.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from oarlock.graph.recorder import identical
from oarlock.graph.signature import ROW_OFFSET
from oarlock.graph.trace import Trace
from oarlock.handles.copy_cross_scope import CarryOpHandle
from oarlock.handles.creation import Full, SizeValue
from oarlock.handles.indexing import GetItem, SetItem
from oarlock.handles.line import Line
from oarlock.handles.op_handle import Crossing, OpHandle
from oarlock.handles.reductions import Reduce
from oarlock.handles.shapes import Broadcast
from oarlock.handles.sizes import Dim, Size, batch_degree, hint, symbols
from oarlock.handles.var_handle import Source, VarHandle


class Kind(Enum):
    ZERO = auto()
    FIXED = auto()  # the same on every micro-batch as on the whole
    ROWS = auto()  # the whole's is the micro-batches', joined on the batch axis
    POSITIONS = auto()  # numbers the micro-batch's rows from 0
    SUM = auto()  # the whole's is the sum of the micro-batches'
    MAX = auto()
    MIN = auto()
    LOCAL = auto()  # meant to be each micro-batch's own
    LOST = auto()  # tracking lost the axis
    MIXED = auto()  # known to differ from the whole's


@dataclass(frozen=True)
class Tag:
    kind: Kind
    # The value is its kind's times the number of rows to this power: a mean is a SUM with -1.
    power: int = 0
    count: Dim | None = None  # the size that a mean divided by
    why: str = ""  # for LOST and MIXED
    line: Line | None = None

    @property
    def degree(self) -> int:
        """How the value grows with the batch. Only equal degrees add up to the whole's."""
        return self.power + (self.kind is Kind.SUM)


_REDUCED = {Crossing.SUM: Kind.SUM, Crossing.MAX: Kind.MAX, Crossing.MIN: Kind.MIN}
_INDEPENDENT = {Kind.ZERO, Kind.FIXED}
USES_ROW_COUNT = "uses the number of rows, which in a micro-batch is not the whole batch's"
_USES_POSITIONS = "numbers the rows from 0 in each micro-batch (add ol.row_offset())"


class BatchAnalysis:
    """Tags a trace's values. `doubled` is its twin on twice the rows, if it pins their number."""

    def __init__(self, trace: Trace, doubled: Trace | None) -> None:
        graph, signature = trace.graph, trace.signature
        self._uses_offset = signature.uses_offset
        self._twins: dict[VarHandle, VarHandle] = {}
        self._pin: Tag | None = None  # set if what the pin led to cannot be told
        if doubled is not None:
            self._twins.update(zip(graph.outputs, doubled.graph.outputs, strict=False))
        if doubled is not None and _labels(doubled) == _labels(trace):
            self._twins.update(zip(graph.vars, doubled.graph.vars, strict=False))
        elif (rows := signature.pinned_rows) is not None:
            line = signature.guards.pinned[rows.name]
            self._pin = Tag(Kind.LOST, why="Python takes the number of rows", line=line)
        ops = graph.live_ops(graph.outputs)
        self.may_mix = any(isinstance(op, CarryOpHandle) for op in graph.ops)
        self.tags = {var: self._of_source(var) for var in graph.vars if var.source}
        for op in ops:
            for var in op.outputs:
                self.tags[var] = self._of_result(op, var)

    def growing_axes(self, var: VarHandle) -> list[int]:
        """The axes that grow with the batch, whether or not they still show its symbol."""
        twin = self._twins.get(var)
        if var.spec is None or var.spec.batch_axes or twin is None or twin.spec is None:
            return var.spec.batch_axes if var.spec else []
        pairs = enumerate(zip(var.spec.shape, twin.spec.shape, strict=False))
        return [axis for axis, (ours, theirs) in pairs if hint(ours) != hint(theirs)]

    def _of_source(self, var: VarHandle) -> Tag:
        if var.source is Source.FEED:
            return Tag(Kind.ROWS if var.spec and var.spec.batch_axes else Kind.LOCAL)
        if var.source is not Source.CONSTANT or var.spec is None or var.spec.height is not None:
            return Tag(Kind.FIXED)
        twin = self._twins.get(var, var)
        if twin is var or identical(var.value, twin.value):
            return self._pin or Tag(Kind.FIXED if _any(var.value) else Kind.ZERO)
        return self._of_row_count(var, np.asarray(var.value), np.asarray(twin.value))

    def _of_row_count(self, var: VarHandle, ours: Any, doubled: Any) -> Tag:
        """A constant that Python computed from the number of rows."""
        line = var.readers[0].line if var.readers else None
        axes = self.growing_axes(var)
        first = tuple(slice(1 if axis in axes else None) for axis in range(ours.ndim))
        if doubled.ndim == ours.ndim and (doubled == doubled[first]).all():
            ours, doubled = ours[first], doubled[first]
            for power in (0, 1, -1):
                if ours.shape == doubled.shape and np.allclose(doubled, ours * 2.0**power, 1e-6, 0):
                    return Tag(Kind.FIXED if ours.any() else Kind.ZERO, power)
            return self._allowed(var, Tag(Kind.MIXED, why=USES_ROW_COUNT, line=line))
        if identical(doubled.ravel(), np.arange(doubled.size, dtype=doubled.dtype)):
            return Tag(Kind.POSITIONS, why=_USES_POSITIONS, line=line)
        return self._allowed(var, Tag(Kind.MIXED, why=_USES_POSITIONS, line=line))

    def _own(self, var: VarHandle) -> Tag:
        return Tag(Kind.ROWS if var.spec and var.spec.batch_axes else Kind.LOCAL)

    def _allowed(self, var: VarHandle, tag: Tag) -> Tag:
        """Code that carries may mix rows, and code that asks for the offset knows where it is."""
        is_known = self._uses_offset and tag.why in (_USES_POSITIONS, USES_ROW_COUNT)
        return self._own(var) if tag.kind is Kind.MIXED and (self.may_mix or is_known) else tag

    def _of_result(self, op: OpHandle, var: VarHandle) -> Tag:
        tags = [self.tags[v] for v in op.inputs]
        if op.per_microbatch:
            for v, tag in zip(op.inputs, tags, strict=True):
                if tag.kind is Kind.MIXED and v.producer and v.spec and v.spec.batch_axes:
                    return tag  # those rows were mixed outside the block
            is_fixed = op.pure and all(t.kind in _INDEPENDENT and not t.power for t in tags)
            if not (tags and is_fixed) or self.growing_axes(var) or isinstance(op, CarryOpHandle):
                return self._own(var)
        for kind in (Kind.MIXED, Kind.LOST):
            for tag in tags:
                if tag.kind is kind:
                    return tag
        if isinstance(op, CarryOpHandle) or op.state is not None:
            return self._own(var)
        tag = _of_size(op.size) if isinstance(op, SizeValue) else self._follow(op, tags, var)
        if tag.why and tag.line is None:
            tag = replace(tag, line=op.line)
        return self._allowed(var, tag)

    def _follow(self, op: OpHandle, tags: list[Tag], var: VarHandle) -> Tag:
        specs: list[Any] = [v.spec for v in op.inputs]
        has_rows = any(spec and spec.batch_axes for spec in specs)
        crossing = op.crossing(*specs) if has_rows else None
        kinds = {tag.kind for tag in tags}
        axes = var.spec.batch_axes if var.spec else []
        if Kind.POSITIONS in kinds:
            if crossing is not Crossing.LOOKUP:
                stays = op.rearranges and tags[0].kind is Kind.POSITIONS and crossing is None
                return tags[0] if stays else Tag(Kind.MIXED, why=_USES_POSITIONS)
            crossing = None
            tags = [Tag(Kind.ROWS) if tag.kind is Kind.POSITIONS else tag for tag in tags]
        if crossing is Crossing.MIX and self._pin and isinstance(op, GetItem | SetItem):
            return self._pin  # it may be a loop over the rows
        if crossing in (Crossing.MIX, Crossing.LOOKUP) or len(axes) > 1:
            return Tag(Kind.MIXED, why="mixes rows of the batch with other rows")
        if kinds & set(_REDUCED.values()) and (has_rows or axes) and op.pure:
            return Tag(Kind.MIXED, why="mixes a statistic of the batch into its rows")
        if Kind.LOCAL in kinds:
            return self._own(var)
        lost = Tag(Kind.LOST, why=f"the batch axis cannot be followed through {op.label}")
        if crossing is Crossing.UNKNOWN or (has_rows and not axes and crossing is None):
            return lost
        if not op.pure and not (kinds <= {*_INDEPENDENT, Kind.ROWS}):
            return lost
        if not has_rows and kinds <= _INDEPENDENT:
            grew, grows = any(map(self.growing_axes, op.inputs)), self.growing_axes(var)
            if grew and not grows:
                return lost
            if grows and not grew and op.pure and not isinstance(op, Full | Broadcast):
                return _of_positions(op)
        return _combine(op, tags, crossing, bool(axes))


def _labels(trace: Trace) -> list[str]:
    return [op.label for op in trace.graph.ops]


def _any(value: Any) -> bool:
    return np.asarray(value).dtype.kind not in "biufc" or bool(np.any(value))


def _of_size(size: Dim) -> Tag:
    found = list(symbols(size))
    if any(
        symbol.name == ROW_OFFSET or (symbol.hint is None and not symbol.batch) for symbol in found
    ):
        return Tag(Kind.LOCAL)
    degree = batch_degree(size) if isinstance(size, Size) else 0
    if hint(size) is None and degree == 1:
        return Tag(Kind.SUM)  # a count of selected rows
    if hint(size) is None or degree is None:
        return Tag(Kind.MIXED, why=USES_ROW_COUNT)
    return Tag(Kind.FIXED, degree, size if degree == 1 else None)


def _of_positions(op: OpHandle) -> Tag:
    """Rows that come from nowhere: an arange, or a slice of something that is not cut."""
    return Tag(Kind.MIXED if op.inputs else Kind.POSITIONS, why=_USES_POSITIONS)


def _combine(op: OpHandle, tags: list[Tag], crossing: Crossing | None, has_rows: bool) -> Tag:
    """The tag of a result whose inputs are rows, reductions of rows, or independent of them."""
    reduced = [tag for tag in tags if tag.kind in _REDUCED.values()]
    if crossing is not None:
        kind = _REDUCED[crossing]
    else:
        kind = Kind.ROWS if has_rows else reduced[0].kind if reduced else Kind.FIXED
    if not reduced and not any(tag.power for tag in tags) and not (crossing and op.adds):
        is_zero = op.adds and all(tags[i].kind is Kind.ZERO for i in op.adds)
        return Tag(Kind.ZERO if is_zero and kind is Kind.FIXED else kind)
    if kind in (Kind.MAX, Kind.MIN):
        goes_on = isinstance(op, Reduce) and _REDUCED.get(op.combines_by) is kind
        if (goes_on or op.rearranges) and reduced == tags[:1] == [Tag(kind)]:
            return Tag(kind)
    elif (op.scales or op.adds) and all(tag.kind is Kind.SUM for tag in reduced):
        linear = (_product if op.scales else _sum)(op, tags, kind)
        if linear is not None:
            return linear
    if not reduced:
        return Tag(Kind.MIXED, why=USES_ROW_COUNT)
    return Tag(
        Kind.MIXED,
        why=f"applies {op.label} to a statistic of the batch{_MEAN_ADVICE.get(op.label, '')}",
    )


_MEAN_ADVICE = {"divide": " (for a mean over selected rows, return ol.Mean(total, count))"}


def _product(op: OpHandle, tags: list[Tag], kind: Kind) -> Tag | None:
    factors = list(zip(op.scales, tags, strict=True))
    if [exponent for exponent, tag in factors if tag.kind is Kind.SUM] not in ([], [1]):
        return None
    counts = [tag.count for _, tag in factors if tag.power]
    power = sum(exponent * tag.power for exponent, tag in factors)
    return Tag(kind, power, counts[0] if len(counts) == 1 else None)


def _sum(op: OpHandle, tags: list[Tag], kind: Kind) -> Tag | None:
    if any(tag.power or tag.kind is Kind.SUM for i, tag in enumerate(tags) if i not in op.adds):
        return None
    terms = [tags[i] for i in op.adds if tags[i].kind is not Kind.ZERO]
    if kind is Kind.SUM:  # rows that this op sums count as their sum
        terms = [replace(tag, kind=kind) if tag.kind is Kind.ROWS else tag for tag in terms]
    degrees = {tag.degree for tag in terms}
    if len(degrees) > 1:
        if kind is not Kind.SUM:
            return None
        return Tag(
            Kind.MIXED,
            why="adds a mean or a batch-independent term to a sum over the batch, where it would "
            'count once for each micro-batch (use np.mean and reduction="mean" throughout)',
        )
    counts = {tag.count for tag in terms if tag.power}
    power = max(degrees, default=0) - (kind is Kind.SUM)
    return Tag(kind, power, counts.pop() if len(counts) == 1 else None)
