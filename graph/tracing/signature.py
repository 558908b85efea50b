"""Which sizes of a function's inputs are symbols, and which later inputs its trace will serve."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from oarlock.handles.ir.line import Line
from oarlock.handles.ir.sizes import (
    Dim,
    Guards,
    Size,
    Symbol,
    batch_symbol,
    data_size,
    hint,
    size_of,
    substitute,
    symbols,
)
from oarlock.handles.ir.spec import Spec

ROW_OFFSET = "row_offset"

Question = Callable[[Dim, Dim], bool]
_Branch = tuple[Question, Dim, Dim]


class Inputs(NamedTuple):
    """The actual types that one micro-batch runs on."""

    specs: Sequence[Spec | None]  # of the run-time arguments
    carried: Mapping[str, Spec | None]  # of what `carry` would find
    offset: int  # of its first row
    total: int  # rows in the whole batch


class SizeHistory:
    """Remembers which sizes have been seen to change. Those are worth a symbol."""

    def __init__(self) -> None:
        self._first: dict[Hashable, object] = {}
        self.changing: set[Hashable] = set()

    def observe(self, specs: Iterable[tuple[Hashable, Spec | None]]) -> None:
        """Each spec comes with its key: an argument's number, or a carried value's name."""
        for key, spec in specs:
            for axis, size in enumerate(spec.shape if spec else ()):
                if self._first.setdefault((key, axis), size) != size:
                    self.changing.add((key, axis))


class Signature:
    """Grows while a function is traced on `inputs`; afterwards `match` tells where it holds."""

    def __init__(
        self, inputs: Inputs, has_rows: Sequence[bool], cut: bool, history: SizeHistory
    ) -> None:
        self.guards = Guards()
        self._inputs = inputs
        self._cut = cut
        self._history = history
        # Sizes that start equal share a symbol, which keeps their arithmetic simple.
        self._symbols: dict[tuple[bool, int], Size] = {}
        self._carried: dict[str, tuple[Spec | None, Spec | None]] = {}  # its type, and its init's
        self._branches: list[_Branch] = []
        self.specs = [
            self._admit(i, spec, rows)
            for i, (spec, rows) in enumerate(zip(inputs.specs, has_rows, strict=True))
        ]

    def _admit(self, key: Hashable, spec: Spec | None, has_rows: bool = False) -> Spec | None:
        if spec is None:
            return None
        shape = list(spec.shape)
        for axis, size in enumerate(shape):
            is_rows = has_rows and axis == 0
            if size is None:
                shape[axis] = data_size(batch=is_rows and self._cut)
            elif is_rows or (key, axis) in self._history.changing:
                shape[axis] = self._symbol(is_rows, size)
        return spec.with_shape(shape)

    def _symbol(self, is_rows: bool, value: int) -> Size:
        if (is_rows, value) not in self._symbols:
            number = sum(kind == is_rows for kind, _ in self._symbols)
            name = f"{'n' if is_rows else 's'}{number or ''}"
            symbol = Symbol(name, value, self.guards, batch=is_rows and self._cut)
            self._symbols[is_rows, value] = size_of(symbol)
        return self._symbols[is_rows, value]

    def admit_carried(self, name: str, init: Spec | None) -> Spec | None:
        """The type that `carry` gives: that of the value on its way, if there is one."""
        if name in self._inputs.carried:
            spec = self._admit(name, self._inputs.carried[name])
        else:
            spec = init
            self._history.observe([(name, init and init.with_shape([*map(hint, init.shape)]))])
        self._carried[name] = (spec, init)
        return spec

    def row_offset(self) -> Size:
        return size_of(Symbol(ROW_OFFSET, self._inputs.offset, self.guards))

    @property
    def carries(self) -> bool:
        return bool(self._carried)

    @property
    def pin_of_rows(self) -> tuple[int, Line] | None:
        """The rows of a cut batch, if Python has seen their number, and where it did."""
        for (_, rows), size in self._symbols.items():
            symbol = batch_symbol(size)
            if symbol is not None and symbol.name in self.guards.pin_lines:
                return rows, self.guards.pin_lines[symbol.name]
        return None

    def note_branch(self, question: Question, a: Dim, b: Dim) -> None:
        """A question about the rows is harmless while the whole batch would answer it alike."""
        rows = batch_symbol((a, b))
        if rows is None or self.guards.per_microbatch:
            return
        hints = {symbol.name: symbol.hint or 0 for symbol in symbols((a, b))}
        if _answered_alike((question, a, b), hints, self._inputs.total):
            self._branches.append((question, a, b))
        else:
            operator.index(size_of(rows))

    def match(self, inputs: Inputs) -> dict[str, int] | None:
        """The symbols' values for `inputs`, or None if the trace does not hold for them."""
        if inputs.total != self._inputs.total and self.pin_of_rows:
            return None  # it was checked against the plain call on that many rows
        values = {ROW_OFFSET: inputs.offset}
        pairs = zip(self.specs, inputs.specs, strict=True)
        if not all(_unify(ours, actual, values) for ours, actual in pairs):
            return None
        for name, (ours, init) in self._carried.items():
            actual = inputs.carried[name] if name in inputs.carried else init and init.at(values)
            if not _unify(ours, actual, values):
                return None
        holds = self.guards.hold(values) and all(
            _answered_alike(branch, values, inputs.total) for branch in self._branches
        )
        return values if holds else None


def _unify(ours: Spec | None, actual: Spec | None, values: dict[str, int]) -> bool:
    if ours is None or actual is None:
        return ours is actual
    if ours.with_shape([0] * ours.ndim) != actual.with_shape([0] * actual.ndim):
        return False
    for dim, size in zip(ours.shape, actual.shape, strict=True):
        if hint(dim) is None:
            continue
        if size is None:
            return False
        if isinstance(dim, Size) and dim.symbol is not None:
            values.setdefault(dim.symbol.name, size)
        if (dim.at(values) if isinstance(dim, Size) else dim) != size:
            return False
    return True


def _answered_alike(branch: _Branch, values: Mapping[str, int], total: int) -> bool:
    def on_own(symbol: Symbol) -> int:
        return values[symbol.name]

    def on_whole(symbol: Symbol) -> int:
        return total if symbol.batch else 0 if symbol.name == ROW_OFFSET else on_own(symbol)

    question, a, b = branch
    return len({question(substitute(a, at), substitute(b, at)) for at in (on_own, on_whole)}) == 1
