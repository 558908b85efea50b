"""Ops that rearrange values: reshape, transpose, broadcast and concatenate."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.values import Array
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import Crossing, Emitter, Primitive, listed
from oarlock.handles.ir.sizes import (
    Dim,
    Shape,
    as_dim,
    batch_symbol,
    describe,
    exact_quotient,
    hint,
    in_runs,
    is_pinned,
    may_equal,
    same,
    size_of,
    substitute,
)
from oarlock.handles.ir.spec import Spec, broadcast_shapes, preferred, result_type


class _Rearrangement(Primitive):
    adds = (0,)
    rearranges = is_view = True


@dataclass(eq=False, repr=False)
class Reshape(_Rearrangement):
    shape: Shape  # may hold one -1

    def infer(self, *specs: Spec) -> Spec:
        (x,) = specs
        return Spec(
            _follow_batch_axis(x, self._resolved(x), self.shape) or self._resolved(x), x.dtype
        )

    def _resolved(self, x: Spec) -> Shape:
        total: Dim = math.prod(x.shape)
        given: Dim = math.prod(dim for dim in self.shape if dim != -1)
        negatives = [dim for dim in self.shape if isinstance(dim, int) and dim < 0]
        if not negatives and may_equal(given, total):
            return self.shape
        if negatives == [-1] and (hint(given) is None or not same(given, 0)):
            rest = total // given
            if may_equal(rest * given, total):
                return tuple(rest if dim == -1 else dim for dim in self.shape)
        raise BadValueError(f"cannot reshape {describe(x.shape)} into {describe(self.shape)}")

    def code(self, emit: Emitter, *args: str) -> str:
        shape, spec = self.shape, self.outputs[0].spec
        if spec is not None and None in map(hint, spec.shape):  # -1 fails on no rows
            shape = tuple(
                d if hint(n) is None else n for d, n in zip(shape, spec.shape, strict=True)
            )
        return emit.call(f"{args[0]}.reshape", emit.literal(shape))

    def crossing(self, *specs: Spec) -> Crossing | None:
        (x,) = specs
        resolved = self._resolved(x)
        if _follow_batch_axis(x, resolved, self.shape) is not None:
            return None
        # Rows that lead and still lead, though regrouped, may well be joined as they are.
        stays_first = x.batch_axes == [0] and not batch_symbol(resolved[1:])
        return Crossing.MIX if batch_symbol(resolved) and not stays_first else Crossing.UNKNOWN

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return np.reshape(g, args[0].shape)


def _follow_batch_axis(x: Spec, resolved: Shape, written: Shape) -> Shape | None:
    """The new shape with the rows' symbol on the axis that holds them; None if no one axis does.

    The user's sizes may not show it: `len(x)` is a plain number, and -1 takes what is left.
    """
    if len(x.batch_axes) != 1:
        return None
    (old_axis,) = x.batch_axes
    rows = batch_symbol(x.shape[old_axis])
    assert rows is not None
    if exact_quotient(x.shape[old_axis], size_of(rows)) is None:
        return None
    plain = size_of(replace(rows, runs=1))
    count: Dim = rows.hint if rows.hint and is_pinned(rows) else plain

    def counted(dim: Dim) -> Dim:
        return substitute(dim, lambda s: count if s.name == rows.name else size_of(s))

    shape = [counted(dim) for dim in resolved]
    runs_before: Dim = counted(math.prod(x.shape[:old_axis]) * rows.runs)
    for axis in sorted(range(len(shape)), key=lambda axis: not batch_symbol(written[axis])):
        runs = _divided(runs_before, math.prod(shape[:axis]))
        each = _divided(shape[axis], count)
        if runs is not None and each is not None and _divided(each, runs) is not None:
            shape[axis] = size_of(replace(rows, runs=runs)) * each
            return tuple(shape)
    return None


def _divided(dividend: Dim, divisor: Dim) -> Dim | None:
    quotient = exact_quotient(dividend, divisor)
    if quotient is not None or batch_symbol((dividend, divisor)):
        return quotient
    # Another pinned size may stand as a symbol on one side and as its number on the other.
    known = hint(dividend) is not None and hint(divisor) and same(dividend % divisor, 0)
    return (1 if same(dividend, divisor) else dividend // divisor) if known else None


@dataclass(eq=False, repr=False)
class Transpose(_Rearrangement):
    axes: tuple[int, ...]

    def infer(self, *specs: Spec) -> Spec:
        return specs[0].with_shape([specs[0].shape[axis] for axis in self.axes])

    def code(self, emit: Emitter, *args: str) -> str:
        if self.axes == (1, 0):
            return f"{args[0]}.T"
        return emit.call(f"{args[0]}.transpose", emit.literal(self.axes))

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return np.transpose(g, [self.axes.index(axis) for axis in range(len(self.axes))])


@dataclass(eq=False, repr=False)
class Broadcast(_Rearrangement):
    shape: Shape

    def infer(self, *specs: Spec) -> Spec:
        return Spec(broadcast_onto(specs[0].shape, self.shape), specs[0].dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("xp.broadcast_to", *args, emit.literal(self.shape))

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return g


def broadcast_onto(shape: Shape, target: Shape) -> Shape:
    """`target`, if `shape` broadcasts to it without making it larger."""
    result = broadcast_shapes(target, shape)
    if len(result) != len(target) or not all(map(may_equal, result, target)):
        raise BadValueError(f"shape {describe(shape)} does not fit into {describe(target)}")
    return tuple(
        new if hint(new) is not None else old for new, old in zip(result, target, strict=True)
    )


def sum_to_shape(g: Array, shape: tuple[int, ...]) -> Array:
    return g.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


@dataclass(eq=False, repr=False)
class SumToShape(Primitive):
    """Undoes a broadcast between sizes that only the data can tell."""

    shape: Shape

    def infer(self, *specs: Spec) -> Spec:
        return specs[0].with_shape(self.shape)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(sum_to_shape, *args, shape=self.shape)


def unbroadcast(g: Array, shape: Shape) -> Array:
    """Sum a gradient over the axes along which its value was broadcast."""
    # Added up row by row, half precision stops growing at 2048 times its terms.
    dtype = np.float32 if g.dtype == np.float16 else None
    if extra := g.ndim - len(shape):
        g = g.sum(tuple(range(extra)), dtype) if extra > 0 else g[(None,) * -extra]
    pairs = enumerate(zip(map(as_dim, g.shape), shape, strict=True))
    differing = [(axis, ours, theirs) for axis, (ours, theirs) in pairs if ours != theirs]
    if any(theirs != 1 and hint(ours - theirs) is None for _, ours, theirs in differing):
        return bind(SumToShape(shape), g)
    axes = tuple(axis for axis, ours, theirs in differing if theirs == 1 or not same(ours, theirs))
    return g.sum(axes, dtype, keepdims=True) if axes else g


class Concatenate(Primitive):
    allocates_output = True

    def __init__(self, axis: int, count: int) -> None:
        self.axis = axis
        self.adds = range(count)

    def infer(self, *specs: Spec) -> Spec:
        return Spec(joined_shape([spec.shape for spec in specs], self.axis), result_type(*specs))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("xp.concatenate", listed(args), axis=self.axis)

    def crossing(self, *specs: Spec) -> Crossing | None:
        along = {self.axis in spec.batch_axes for spec in specs}
        return Crossing.MIX if len(along) > 1 else None

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        return split_like(gs[0], args, wanted, self.axis)


def split_like(g: Array, parts: Sequence[Array], wanted: Sequence[bool], axis: int) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    return [
        g[(*[slice(None)] * axis, slice(*pair))] if is_wanted else None
        for pair, is_wanted in zip(ends, wanted, strict=True)
    ]


def joined_shape(shapes: list[Shape], axis: int) -> Shape:
    result = list(shapes[0])
    for shape in shapes[1:]:
        others = [i for i in range(len(result)) if i != axis]
        if len(shape) != len(result) or not all(may_equal(result[i], shape[i]) for i in others):
            raise BadValueError(
                f"cannot join shapes {describe(shapes[0])} and {describe(shape)} on axis {axis}"
            )
        result = [
            ours + theirs if i == axis else preferred(ours, theirs)
            for i, (ours, theirs) in enumerate(zip(result, shape, strict=True))
        ]
    if len(shapes) > 1 and all(batch_symbol(shape[axis]) for shape in shapes):
        result[axis] = in_runs(result[axis], len(shapes))
    return tuple(result)


@dataclass(eq=False, repr=False)
class Split(Primitive):
    """Into `count` parts, as np.array_split cuts. Its gradient is one concatenation."""

    axis: int
    count: int
    adds = (0,)
    is_view = True

    def _undoes_runs(self, x: Spec) -> bool:
        """Whether the parts are the equal runs of the batch's rows that were concatenated."""
        rows = batch_symbol(x.shape[self.axis])
        is_even = exact_quotient(x.shape[self.axis], self.count) is not None
        return rows is not None and is_even and exact_quotient(rows.runs, self.count) is not None

    def infer(self, *specs: Spec) -> list[Spec]:
        (x,), count = specs, self.count
        size = x.shape[self.axis]
        sizes = [(size + count - 1 - i) // count for i in range(count)]
        if self._undoes_runs(x):
            fewer = substitute(size, lambda s: size_of(replace(s, runs=s.runs // count or 1)))
            sizes = [fewer // count] * count
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        return [x.with_shape((*before, part, *after)) for part in sizes]

    def code(self, emit: Emitter, *args: str) -> str:
        parts = emit.call("xp.array_split", *args, str(self.count), axis=self.axis)
        return parts if self.count > 1 else args[0]

    def crossing(self, *specs: Spec) -> Crossing | None:
        cuts_rows = self.axis in specs[0].batch_axes and self.count > 1
        return Crossing.MIX if cuts_rows and not self._undoes_runs(specs[0]) else None

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        return [np.concatenate(gs, self.axis)]


def sized(x: Array, axis: int, size: int, what: str) -> Array:
    if x.shape[axis] != size:
        raise BadValueError(f"{what}: {x.shape[axis]} is not {size}")
    return x


@dataclass(eq=False, repr=False)
class Sized(_Rearrangement):
    """Its input, once an axis that only the data can tell is known to have `size`."""

    axis: int
    size: Dim
    what: str  # is wrong otherwise

    def infer(self, *specs: Spec) -> Spec:
        shape = specs[0].shape
        return specs[0].with_shape((*shape[: self.axis], self.size, *shape[self.axis + 1 :]))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(sized, *args, axis=self.axis, size=self.size, what=self.what)

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return bind(Sized(self.axis, args[0].spec.shape[self.axis], self.what), g)
