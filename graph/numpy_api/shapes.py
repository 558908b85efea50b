"""Reshaping, joining, splitting, and arrays made in another's likeness."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.devices.errors import TraceError
from oarlock.graph.numpy_api.common import (
    along,
    array,
    cast,
    flat_unless,
    many_axes,
    one_axis,
    operand,
    traces,
)
from oarlock.graph.traced import Traced, TracedSize
from oarlock.handles.bind import bind
from oarlock.handles.creation import Full, arange, as_shape
from oarlock.handles.offsets import coarse_offsets, level_of
from oarlock.handles.sequence_pool import Unpool
from oarlock.handles.shapes import Broadcast, Concatenate, Reshape, Transpose
from oarlock.handles.sizes import Dim, as_dim, batch_symbol, describe, hint, may_equal, same
from oarlock.handles.spec import broadcast_shapes, ragged_size

traces(np.shape)(lambda a: a.shape)
traces(np.ndim)(lambda a: a.ndim)
traces(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])


@traces(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    a, shape = array(a), as_shape(shape)
    if order == "F":
        return reshape(a.T, shape[::-1]).T
    if order != "C":
        raise TraceError(f"order={order!r} depends on the layout in memory; use 'C' or 'F'")
    return a if shape == a.spec.shape else bind(Reshape(shape), a).as_view_of(a)


@traces(np.ravel)
def _ravel(a: Any, order: str = "C") -> Any:
    return reshape(a, math.prod(array(a).spec.shape), order)


@traces(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    a = array(a)
    order = many_axes(axes, a.ndim)[:: -1 if axes is None else 1]
    if len(order) != a.ndim:
        raise ValueError(f"axes {axes} do not fit an array of shape {describe(a.spec.shape)}")
    return a if order == tuple(range(a.ndim)) else bind(Transpose(order), a).as_view_of(a)


@traces(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    i, j = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    order[i], order[j] = j, i
    return transpose(a, order)


traces(np.matrix_transpose)(lambda x: _swapaxes(x, -1, -2))


@traces(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    moved = dict(zip(many_axes(destination, a.ndim), many_axes(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return transpose(a, [moved[i] if i in moved else next(others) for i in range(a.ndim)])


@traces(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    a = array(a)
    ndim = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new = many_axes(axis, ndim)
    return a[(*(None if i in new else slice(None) for i in range(max(new, default=-1) + 1)), ...)]


@traces(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    shape = a.spec.shape
    if axis is None:
        # A micro-batch of one row keeps the axis that the whole batch would keep.
        axis = tuple(i for i, dim in enumerate(shape) if not batch_symbol(dim) and same(dim, 1))
    gone = many_axes(axis, a.ndim)
    if not all(may_equal(shape[i], 1) for i in gone):
        raise ValueError(f"cannot squeeze axis {axis} of shape {describe(shape)}")
    return reshape(a, [dim for i, dim in enumerate(shape) if i not in gone])


def _at_least(ndim: int, a: Any) -> Any:
    a = array(a)
    return a[(None,) * (ndim - a.ndim)] if a.ndim < ndim else a


traces(np.atleast_1d)(partial(_at_least, 1))
traces(np.atleast_2d)(partial(_at_least, 2))


@traces(np.broadcast_to)
def _broadcast_to(a: Any, shape: Any) -> Any:
    a, shape = array(a), as_shape(shape)
    return a if shape == a.spec.shape else bind(Broadcast(shape), a).as_view_of(a)


@traces(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> Any:
    arrays = [array(a) for a in args]
    shape = broadcast_shapes(*(a.spec.shape for a in arrays))
    if hint(math.prod(shape)) is None:  # only an op's result can show which size the data gives
        shape = functools.reduce(
            np.logical_or, (_filled_like(0, a, bool) for a in arrays)
        ).spec.shape
    return tuple(_broadcast_to(a, shape) for a in arrays)


@traces(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [flat_unless(axis, cast(a, dtype)) for a in arrays]
    return bind(Concatenate(parts[0][1], len(parts)), *(part for part, _ in parts))


@traces(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    first, *others = parts = [array(a) for a in arrays]
    for part in others:
        if part.ndim != first.ndim or not all(map(may_equal, part.spec.shape, first.spec.shape)):
            shapes = f"{describe(first.spec.shape)} and {describe(part.spec.shape)}"
            raise ValueError(f"cannot stack shapes {shapes}")
    return _concatenate([_expand_dims(part, axis) for part in parts], axis, dtype=dtype)


@traces(np.vstack)
def _vstack(arrays: Any) -> Any:
    return _concatenate([_at_least(2, a) for a in arrays])


@traces(np.hstack)
def _hstack(arrays: Any) -> Any:
    parts = [_at_least(1, a) for a in arrays]
    return _concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@traces(np.column_stack)
def _column_stack(arrays: Any) -> Any:
    return _concatenate([a if a.ndim > 1 else a.reshape(-1, 1) for a in map(array, arrays)], 1)


traces(np.append)(lambda arr, values, axis=None: _concatenate([arr, values], axis))


def _split(must_be_even: bool, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = one_axis(axis, ary.ndim)
    size = ary.spec.shape[axis]
    cuts: Sequence[Dim]
    if isinstance(indices_or_sections, TracedSize) or np.ndim(indices_or_sections) == 0:
        count = operator.index(indices_or_sections)
        if count <= 0 or (must_be_even and not same(size % count, 0)):
            raise ValueError(f"cannot split a size of {describe(size)} into {count} equal parts")
        longer = 0 if must_be_even else size % count
        cuts = [i * (size // count) + min(i, longer) for i in range(1, count)]
    else:
        cuts = [as_dim(cut) for cut in indices_or_sections]
    return [ary[along(axis, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]


traces(np.split)(partial(_split, True))
traces(np.array_split)(partial(_split, False))
traces(np.vsplit)(partial(_split, True))
traces(np.hsplit)(lambda ary, sections: _split(True, ary, sections, min(1, ary.ndim - 1)))


@traces(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    flipped = many_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in flipped else None) for i in range(m.ndim))]


@traces(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reshape(_roll(a.ravel(), shift, 0), a.spec.shape)
    for step, i in np.broadcast(shift, axis):
        i = one_axis(i, a.ndim)
        size = a.spec.shape[i]
        cut = 0 if same(size, 0) else -int(step) % size
        a = _concatenate([a[along(i, slice(cut, None))], a[along(i, slice(None, cut))]], i)
    return a


def _repeated(a: Any, axis: int, count: Any, each: bool) -> Any:
    """Repeat each element along an axis, or else the whole axis."""
    shape, new = a.spec.shape, axis + each
    spread = _broadcast_to(_expand_dims(a, new), (*shape[:new], count, *shape[new:]))
    return reshape(spread, (*shape[:axis], shape[axis] * count, *shape[axis + 1 :]))


@traces(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = flat_unless(axis, a)
    if level := level_of(repeats, as_lengths=True):  # a row for each sequence, onto its elements
        offsets = coarse_offsets(level[1], level[0] + 1)
        rows = bind(Unpool("sum", ragged_size(offsets.spec)), np.moveaxis(a, axis, 0), offsets)
        return np.moveaxis(rows, 0, axis)
    if isinstance(repeats, Traced) or np.ndim(repeats) == 0:
        return _repeated(a, axis, as_dim(repeats), each=True).copy()
    return a[along(axis, np.repeat(np.arange(a.shape[axis]), repeats))]


@traces(np.tile)
def _tile(a: Any, reps: Any) -> Any:
    counts = as_shape(reps)
    a = _at_least(len(counts), a)
    for axis, count in enumerate(counts, a.ndim - len(counts)):
        a = a if count == 1 else _repeated(a, axis, count, each=False)
    return a.copy()


@traces(np.pad)
def _pad(a: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode != "constant":
        raise TraceError(f"np.pad with mode={mode!r} cannot be traced; use np.concatenate")
    widths = np.broadcast_to(pad_width, (a.ndim, 2)).tolist()
    fills = np.broadcast_to(constant_values, (a.ndim, 2)).tolist()
    for axis in range(a.ndim):
        if any(widths[axis]):
            before, after = (
                bind(Full((*a.spec.shape[:axis], width, *a.spec.shape[axis + 1 :]), a.dtype), fill)
                for width, fill in zip(widths[axis], fills[axis], strict=True)
            )
            a = _concatenate([before, a, after], axis)
    return a.copy()


def _triangle(keep: Any, m: Any, k: int = 0) -> Any:
    rows, columns = (m.spec.shape * 2)[-2:]
    mask = keep(arange(columns) - k, arange(rows)[:, None])
    return np.where(mask, m, np.zeros((), m.dtype))


traces(np.tril)(partial(_triangle, np.less_equal))
traces(np.triu)(partial(_triangle, np.greater_equal))


@traces(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    shape = a.spec.shape if shape is None else as_shape(shape)
    return bind(Full(shape, np.dtype(a.dtype if dtype is None else dtype)), operand(fill_value))


@traces(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, **_layout: Any) -> Any:
    return _full_like(array(fill_value), fill_value, dtype, shape=shape)


def _filled_like(fill: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full_like(a, fill, dtype, shape=shape)


def _filled(fill: int, shape: Any, dtype: Any = None, **_layout: Any) -> Any:
    return _full(shape, fill, float if dtype is None else dtype)


traces(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
traces(np.ones_like)(partial(_filled_like, 1))
traces(np.zeros, np.empty)(partial(_filled, 0))
traces(np.ones)(partial(_filled, 1))
