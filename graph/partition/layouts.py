"""Deciding, op by op, how each value lies over the pieces. Nothing is rewritten here."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from enum import Enum, auto

import numpy as np

from oarlock.graph.constructs.bodies import Cell
from oarlock.graph.constructs.loop import LoopOpHandle
from oarlock.graph.simplify import identity
from oarlock.graph.tracing.signature import Signature
from oarlock.handles.control.one_branch import Decide
from oarlock.handles.ir.layout import (
    REPLICATED,
    Layout,
    Partial,
    Partitioning,
    Positions,
    Split,
)
from oarlock.handles.ir.op_handle import OpHandle, SubScope
from oarlock.handles.ir.sizes import (
    Dim,
    Size,
    data_size,
    data_symbols,
    exact_quotient,
    quotient,
    renamed,
    same,
    symbols,
)
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Measure

_DEEPEST = 8  # ops that are compared to see that two values are equal


class Unsplit(Enum):
    FREE = auto()  # it follows from no piece, so that each can compute it for itself
    ONCE = auto()  # it is computed once, from the whole batch


FREE, ONCE = Unsplit


class Layouts:
    """The whole has `total` rows, and a piece has `rows` of them from `offset` on."""

    def __init__(
        self,
        total: Size,
        rows: Size,
        offset: Size,
        differentiated: Collection[VarHandle] = (),
        unsplit: Collection[int] = (),  # the ids of ops that must run once
    ) -> None:
        self.total, self.rows, self._offset = total, rows, offset
        self._differentiated, self._unsplit = differentiated, unsplit
        self._of: dict[VarHandle, Split | Unsplit] = {}
        self._splits: dict[Dim, Split] = {}  # of the sizes that the data decides
        self._parts: defaultdict[Hashable, Size] = defaultdict(data_size)
        self._split_cells: set[SubScope] = set()
        self._agreed: set[Dim] = set()  # the rows of branches that all pieces take, or none

    def __getitem__(self, var: VarHandle) -> Split | Unsplit:
        return self._of.get(var, FREE)

    def __setitem__(self, var: VarHandle, layout: Split | Unsplit) -> None:
        self._of[var] = layout
        if isinstance(layout, Split) and var.spec and data_symbols(var.shape[layout.axis]):
            self._splits.setdefault(var.shape[layout.axis], Split(0, layout.part, layout.runs))

    def decide(self, op: OpHandle) -> Partitioning | None:
        """How the op runs piece by piece, if it can. Its results get their layouts."""
        may_split = id(op) not in self._unsplit and self._is_split(op.sub_scope)
        ways = (self.way(op, *lead) for lead in self._leads(op)) if may_split else ()
        way = next(filter(None, ways), None)
        is_free = op.pure and not op.sub_graph and all(self[var] is FREE for var in op.inputs)
        for number, var in enumerate(op.outputs):
            layout = way.outputs[number] if way else None
            self[var] = layout if isinstance(layout, Split) else FREE if is_free else ONCE
        if isinstance(op, LoopOpHandle):
            self._enter(op.cell, way.arguments if way else None)
        elif isinstance(op, Decide) and may_split:
            self._agreed.update(var.shape[0] for var in op.outputs)
        return way

    def _enter(self, cell: Cell, arguments: Sequence[Layout] | None) -> None:
        for number, var in enumerate(cell.arguments):
            layout = arguments[number] if arguments else ONCE
            self[var] = layout if isinstance(layout, Split) else ONCE if layout else FREE
        self._split_cells.update([cell.scope] if arguments else [])

    def through(self, cell: Cell, arguments: Sequence[Layout]) -> list[Layout]:
        """A trial, which leaves behind only what deciding the cell's ops will replace."""
        known = self._splits.copy(), self._split_cells.copy(), self._agreed.copy()
        self._enter(cell, arguments)
        for op in cell.body().ops:
            if not isinstance(op, Measure):
                self.decide(op)
        results = list(map(self._as_result, cell.results))
        self._splits, self._split_cells, self._agreed = known
        return results

    def _as_result(self, var: VarHandle) -> Layout:
        """Zeros or a draw with the batch's rows are made in pieces."""
        if not isinstance(layout := self[var], Unsplit):
            return layout
        if layout is ONCE:
            return Partial(np.add)
        splits = ((axis, self.split_of(n)) for axis, n in enumerate(var.shape) if symbols(n))
        return next((split.on(axis) for axis, split in splits if split), REPLICATED)

    def _is_split(self, scope: SubScope | None) -> bool:
        if scope is None or scope.rows is None:
            return scope is None or scope in self._split_cells
        return scope.rows in self._agreed or self.split_of(scope.rows) is not None

    def _leads(self, op: OpHandle) -> Iterator[tuple[int, Split]]:
        """Its inputs that are split. With none, a layer splits again what has been joined."""
        given = [self[var] for var in op.inputs]
        yield from ((at, layout) for at, layout in enumerate(given) if isinstance(layout, Split))
        if given.count(ONCE) == 1 == len(given) - given.count(FREE) and op.costly:
            at = given.index(ONCE)
            for axis, size in enumerate(op.inputs[at].shape):
                if split := self.split_of(size):
                    yield at, split.on(axis)

    def way(self, op: OpHandle, at: int, split: Split) -> Partitioning | None:
        """What the op's rule makes of a proposal, if that is exact and joins none of its inputs."""
        given = [x if isinstance(x := self[var], Split) else REPLICATED for var in op.inputs]
        way = op.partition_rule(_Proposal(op, at, split, given, self))
        if way is None or not all(map(self.fits, op.inputs, way.inputs)):
            return None
        # Equal maxima share a gradient, and a piece cannot know how many the others have.
        pairs = zip(op.outputs, way.outputs, strict=True)
        extremes = (var for var, x in pairs if isinstance(x, Partial) and x.ufunc is not np.add)
        return None if any(var in self._differentiated for var in extremes) else way

    def fits(self, var: VarHandle, wanted: Layout) -> bool:
        """Whether a piece can be given `var` like this, without gathering it first."""
        if isinstance(wanted, Positions):
            return self._is_whole_of(var.shape[wanted.split.axis], wanted.split)
        if isinstance(self[var], Split) or not isinstance(wanted, Split):
            return wanted == (self[var] if isinstance(self[var], Split) else REPLICATED)
        is_array = var.spec is not None and var.spec.is_dense
        return is_array and not wanted.private and self._is_whole_of(var.shape[wanted.axis], wanted)

    def _is_whole_of(self, size: Dim, split: Split) -> bool:
        if data_symbols((size, split.size)):
            return size in self._splits and self._splits[size].size == split.size
        return same(size, renamed(split.size, {str(self.rows): self.total}))

    def split_of(self, size: Dim) -> Split | None:
        if data_symbols(size):
            return self._splits.get(size)
        each = quotient(size, self.total)
        is_linear = each and self.total.symbol not in symbols(each)
        return Split(0, self.rows * each) if each and is_linear else None

    def start_of(self, split: Split) -> Dim | None:
        each = exact_quotient(split.part, self.rows)
        is_known = each is not None and split.runs == 1 and not split.private
        return self._offset * each if each is not None and is_known else None

    def part_by(self, var: VarHandle, *key: Hashable) -> Size:
        return self._parts[_formula(var, _DEEPEST), *key]


def _formula(var: VarHandle, depth: int) -> Hashable:
    """Equal for values that are computed alike, as `y > 0` is in `a[y > 0] - b[y > 0]`."""
    op = var.producer
    if op is None or not depth or op.cse_key is None:
        return identity(var)
    inputs = (_formula(x, depth - 1) for x in op.inputs)
    return op.cse_key, op.per_microbatch, op.outputs.index(var), *inputs


class _Proposal:
    def __init__(
        self, op: OpHandle, at: int, split: Split, given: Sequence[Layout], layouts: Layouts
    ) -> None:
        self.at, self.split, self.layouts = at, split, given
        self._op, self._known = op, layouts

    def through(self, arguments: Sequence[Layout]) -> list[Layout]:
        assert isinstance(self._op, LoopOpHandle)
        return self._known.through(self._op.cell, arguments)

    def part_by(self, var: VarHandle, *key: Hashable) -> Size:
        return self._known.part_by(var, *key)

    def split_of(self, size: Dim) -> Split | None:
        return self._known.split_of(size)

    def start_of(self, split: Split) -> Dim | None:
        return self._known.start_of(split)


def argument_splits(signature: Signature) -> dict[str, Split]:
    """By name, for the arguments that have the batch's rows."""
    splits: dict[str, Split] = {}
    between: defaultdict[Hashable, Size] = defaultdict(data_size)  # a lod's inner levels
    rows: Dim = signature.rows  # of the last argument, which for offsets is their data
    for (name, source, has_rows, lod, _), spec in zip(
        signature.arguments, signature.specs, strict=True
    ):
        if spec is None or not has_rows or source is not Source.FEED:
            continue
        inner = [between[lod, level] for level in range(1, spec.depth or 0)]
        if spec.shape[0] == signature.rows or data_symbols(spec.shape[0]):
            splits[name] = Split(0, spec.shape[0], 1, (*inner, rows) if spec.depth else ())
        rows = spec.shape[0]
    return splits
