"""Reading and writing through NumPy's indices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.values import Array, array_module, map_arrays, on_host
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import Crossing, Emitter, Primitive
from oarlock.handles.ir.sizes import (
    Dim,
    Shape,
    batch_symbol,
    data_size,
    describe,
    hint,
    is_pinned,
    may_equal,
    same,
    symbols,
)
from oarlock.handles.ir.spec import Spec, broadcast_shapes
from oarlock.handles.ops.creation import arange, zeros
from oarlock.handles.ops.shapes import broadcast_onto

OPERAND = "operand"  # in an index: the op's next input, an array of integers or booleans
Index = tuple[Any, ...]  # of sizes, slices of sizes, None, Ellipsis and OPERAND


class _Part(NamedTuple):
    """One item of an index, with its array's type and the axes that it consumes."""

    item: Any
    operand: Spec | None
    axes: range


def _parts(shape: Shape, index: Index, operands: Sequence[Spec]) -> Iterator[_Part]:
    remaining = iter(operands)
    arrays = [next(remaining) if item == OPERAND else None for item in index]
    widths = [
        array.ndim if array is not None and array.dtype == bool else item not in (None, Ellipsis)
        for item, array in zip(index, arrays, strict=True)
    ]
    spare = len(shape) - sum(widths)
    if spare < 0 or index.count(Ellipsis) > 1:
        raise BadValueError(f"too many indices for shape {describe(shape)}")
    axis = 0
    for item, array, width in zip(index, arrays, widths, strict=True):
        end = axis + (spare if item is Ellipsis else width)
        yield _Part(item, array, range(axis, end))
        axis = end
    yield _Part(Ellipsis, None, range(axis, len(shape)))


def slice_length(part: slice, size: Dim) -> Dim:
    step = 1 if part.step is None else part.step
    if step == 0:
        raise BadValueError("a slice's step cannot be zero")
    if part.start is None and part.stop is None and abs(step) == 1:
        return size
    if any(hint(dim) is None for dim in (size, part.start, part.stop) if dim is not None):
        return data_size(batch=batch_symbol(size) is not None)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        bound = bound + size if bound < 0 else bound
        return low if bound < low else high if bound > high else bound

    if step > 0:
        span = clamped(part.stop, high) - clamped(part.start, low)
    else:
        span = clamped(part.start, high) - clamped(part.stop, low)
    length: Dim = 0 if span < 0 else (span + abs(step) - 1) // abs(step)
    return length


def _selected_shape(shape: Shape, index: Index, operands: Sequence[Spec]) -> Shape:
    result: list[Dim] = []
    advanced: dict[int, Shape] = {}  # by the item's place in the index
    first = 0
    for place, (item, operand, axes) in enumerate(_parts(shape, index, operands)):
        sizes = shape[axes.start : axes.stop]
        if item is None or item is Ellipsis:
            result += sizes if item is Ellipsis else [1]
        elif isinstance(item, slice):
            result.append(slice_length(item, sizes[0]))
        else:
            first = first if advanced else len(result)
            advanced[place] = _picked_shape(item, operand, sizes, axes.start)
    if advanced:
        # NumPy's rule: the arrays' axes stay in place if they stand together, else they lead.
        together = max(advanced) - min(advanced) == len(advanced) - 1
        at = first if together else 0
        result[at:at] = broadcast_shapes(*advanced.values())
    return tuple(result)


def _picked_shape(item: Any, operand: Spec | None, sizes: Shape, axis: int) -> Shape:
    if operand is None:
        if hint(item - sizes[0]) is not None and not -sizes[0] <= item < sizes[0]:
            raise BadValueError(
                f"index {describe(item)} is out of bounds for axis {axis} "
                f"of size {describe(sizes[0])}"
            )
        return ()
    if operand.dtype.kind in "iu":
        return operand.shape
    if operand.dtype != bool:
        raise BadTypeError(f"an index must hold integers or booleans, not {operand.dtype}")
    if not all(map(may_equal, operand.shape, sizes)):
        raise BadValueError(
            f"a mask of shape {describe(operand.shape)} does not fit sizes {describe(sizes)}"
        )
    return (data_size(batch=batch_symbol(operand.shape[:1]) is not None),)


def _takes_all(part: slice, size: Dim) -> bool:
    from_start = part.start in (None, 0) and part.step in (None, 1)
    if not from_start or part.stop is None or part.stop == size:
        return from_start
    # x[:len(x)] takes all rows of any batch, but x[:8] only those of a small one.
    rows = batch_symbol(size)
    return rows is not None and is_pinned(rows) and same(part.stop, size)


def _source(emit: Emitter, index: Index, operands: Sequence[str]) -> str:
    remaining = iter(operands)

    def source(item: Any) -> str:
        if isinstance(item, slice):
            bounds = [
                "" if b is None else emit.literal(b) for b in (item.start, item.stop, item.step)
            ]
            return ":".join(bounds).removesuffix(":")
        return next(remaining) if item == OPERAND else emit.literal(item)

    return ", ".join(map(source, index)) or "()"


@dataclass(eq=False, repr=False)
class Indexing(Primitive):
    """The first input is the array, and the last ones are the index's operands."""

    index: Index
    reads_all = False

    def _parts(self, specs: Sequence[Spec]) -> Iterator[tuple[_Part, list[int]]]:
        """Each item of the index, with the batch axes that it consumes."""
        operands = specs[len(specs) - self.index.count(OPERAND) :]
        for part in _parts(specs[0].shape, self.index, operands):
            yield part, [axis for axis in specs[0].batch_axes if axis in part.axes]

    def crossing(self, *specs: Spec) -> Crossing | None:
        for (item, operand, axes), batch_axes in self._parts(specs):
            for axis in batch_axes:
                size = specs[0].shape[axis]
                if item is Ellipsis or (isinstance(item, slice) and _takes_all(item, size)):
                    continue
                if any(symbol.runs != 1 for symbol in symbols(size)):
                    return Crossing.UNKNOWN
                if operand is None:
                    return Crossing.MIX
                if operand.dtype != bool:
                    return Crossing.LOOKUP
                if axis != axes.start or not operand.batch_axes:
                    return Crossing.UNKNOWN
        return None

    def row_lookup(self, specs: Sequence[Spec]) -> tuple[int, Dim]:
        """For a LOOKUP: which input indexes the batch axis, and that axis's size."""
        place, axes = next(
            (i, on) for i, (p, on) in enumerate(self._parts(specs)) if on and p.operand
        )
        return len(specs) - self.index[place:].count(OPERAND), specs[0].shape[axes[0]]

    def beside_rows(self, specs: Sequence[Spec]) -> list[int]:
        """The places in the index of the items that leave the batch axis alone."""
        parts = zip(range(len(self.index)), self._parts(specs), strict=False)
        return [place for place, (_, batch_axes) in parts if not batch_axes]


@dataclass(eq=False, repr=False)
class GetItem(Indexing):
    adds = (0,)
    rearranges = True

    def infer(self, *specs: Spec) -> Spec:
        self.is_view = not any(operand.ndim for operand in specs[1:])
        return Spec(_selected_shape(specs[0].shape, self.index, specs[1:]), specs[0].dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        return f"{args[0]}[{_source(emit, self.index, args[1:])}]"

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        x, *operands = args
        may_repeat = any(map(_may_repeat, operands))
        return bind(SetItem(self.index, add=may_repeat), zeros(x.shape, g.dtype), g, *operands)


def _may_repeat(operand: Any) -> bool:
    return not isinstance(operand, int) and operand.ndim > 0 and operand.dtype != bool


def assign(x: Array, index: Any, value: Array) -> Array:
    x[index] = value
    return x


def add_at(x: Array, index: Any, value: Array) -> Array:
    if type(x) is not np.ndarray and x.dtype.char not in "efdiIlL":  # CuPy's atomics take no other
        return ufunc_at(x, index, value, "add")
    if _picks_rows(x, index):  # NumPy is several times as quick at it on one axis
        width, shape = x[0].size, index.shape + x.shape[1:]
        places = index.astype(np.intp)[..., None] * width + np.arange(width)
        np.add.at(x.reshape(-1), places.ravel(), np.broadcast_to(value, shape).ravel())
    else:
        array_module(x).add.at(x, index, value)
    return x


def _picks_rows(x: Array, index: Any) -> bool:
    """Whether `index` is many rows that exist, of a NumPy array that lies row by row."""
    if not (type(x) is type(index) is np.ndarray and index.dtype.kind in "iu" and x.ndim > 1):
        return False
    is_worthwhile = x.flags.c_contiguous and x.size and 2048 <= index.size * x[0].size <= 1 << 22
    return bool(is_worthwhile and -len(x) <= int(index.min()) and int(index.max()) < len(x))


def ufunc_at(x: Array, index: Any, value: Array, name: str) -> Array:
    """In host memory: CuPy has few of these, and its maximum and minimum drop a NaN."""
    target, index, value = map_arrays(on_host, (x, index, value))
    getattr(np, name).at(target, index, value)
    return array_module(x).asarray(target)


@dataclass(eq=False, repr=False)
class SetItem(Indexing):
    """A new version of an array. The second input is the values."""

    add: bool = False  # as np.add.at does, so that repeated indices add up
    allocates_output = True
    overwrites = (0,)
    adds = (0, 1)

    def infer(self, *specs: Spec) -> Spec:
        x, value, *operands = specs
        selected = _selected_shape(x.shape, self.index, operands)
        shape = value.shape
        while len(shape) > len(selected) and shape[0] == 1:
            shape = shape[1:]
        broadcast_onto(shape, selected)
        return x

    def code(self, emit: Emitter, *args: str) -> str:
        x, value, *operands = args
        index = f"xp.s_[{_source(emit, self.index, operands)}]"
        return emit.call(add_at if self.add else assign, emit.out or f"xp.array({x})", index, value)

    def crossing(self, *specs: Spec) -> Crossing | None:
        x, value, *operands = specs
        if not x.batch_axes:
            return Crossing.SUM if self.add else Crossing.UNKNOWN
        is_masked = self.index == (OPERAND,) and operands[0].dtype == bool
        if is_masked and not value.ndim and operands[0].batch_axes == x.batch_axes:
            return None  # one number for all, so the order of the mask's elements does not matter
        return super().crossing(*specs)

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        operands = args[2:]
        if index == 0:
            return g if self.add else bind(SetItem(self.index), g, 0, *operands)
        picked = bind(GetItem(self.index), g, *operands)
        if self.add or not any(map(_may_repeat, operands)):
            return picked
        # Of several writes to one element, only the one that stayed has a gradient.
        writes = arange(math.prod(picked.shape)).reshape(picked.shape)
        stayed = bind(SetItem(self.index), zeros(g.shape, np.intp), writes, *operands)
        return np.where(bind(GetItem(self.index), stayed, *operands) == writes, picked, 0)


@dataclass(eq=False, repr=False)
class UfuncAt(SetItem):
    """`at` of one of NumPy's ufuncs other than add."""

    name: str = ""

    def __post_init__(self) -> None:
        self.adds = ()  # type: ignore[assignment]

    @property
    def label(self) -> str:
        return f"{self.name}.at"

    def code(self, emit: Emitter, *args: str) -> str:
        x, value, *operands = args
        index = f"xp.s_[{_source(emit, self.index, operands)}]"
        return emit.call(ufunc_at, emit.out or f"xp.array({x})", index, value, name=self.name)

    def crossing(self, *specs: Spec) -> Crossing | None:
        if specs[0].batch_axes:
            return super().crossing(*specs)
        return {"maximum": Crossing.MAX, "minimum": Crossing.MIN}.get(self.name, Crossing.MIX)

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        if self.name not in ("maximum", "minimum"):
            return Primitive.grad(self, index, g, out, *args)
        x, value, *operands = args
        stays, wins = x == out, value == bind(GetItem(self.index), out, *operands)
        counts = bind(SetItem(self.index, True), stays.astype(g.dtype), wins, *operands)
        share = g / counts
        return wins * bind(GetItem(self.index), share, *operands) if index else stays * share


@dataclass(eq=False, repr=False)
class NonZero(Primitive):
    allocates_output = True

    def infer(self, *specs: Spec) -> list[Spec]:
        count = data_size(batch=bool(specs[0].batch_axes))
        return [Spec((count,), np.intp)] * specs[0].ndim

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("xp.nonzero", *args) + ("[0]" if len(self.outputs) == 1 else "")

    def crossing(self, *specs: Spec) -> Crossing:
        return Crossing.MIX
