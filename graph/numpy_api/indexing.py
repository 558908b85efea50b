"""Indices as people write them, brought to the form that GetItem and SetItem take."""

import operator
from typing import Any

import numpy as np

from oarlock.devices.base.errors import TraceError
from oarlock.graph.numpy_api.common import (
    along,
    array,
    cast,
    flat_unless,
    is_traced,
    one_axis,
    operand,
    promoted,
    target_of,
    traces,
)
from oarlock.graph.tracing.traced import Traced, is_size
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.sizes import as_dim, describe
from oarlock.handles.ops.creation import arange
from oarlock.handles.ops.indexing import GetItem, NonZero, SetItem
from oarlock.handles.ops.selection import OPERAND, Index


def parse_index(key: Any) -> tuple[Index, list[Any]]:
    index: list[Any] = []
    operands = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is Ellipsis:
            index.append(item)
        elif isinstance(item, slice):
            start, stop = (None if end is None else as_dim(end) for end in (item.start, item.stop))
            index.append(
                slice(start, stop, None if item.step is None else operator.index(item.step))
            )
        elif is_size(item) and not isinstance(item, bool):
            index.append(as_dim(item))
        else:
            is_empty_list = isinstance(item, list) and not item
            index.append(OPERAND)
            operands.append(operand(np.zeros(0, np.intp) if is_empty_list else item))
    return tuple(index), operands


@traces(operator.getitem)
def _read(x: Any, key: Any) -> Any:
    x = array(x)
    index, operands = parse_index(key)
    result = bind(GetItem(index), x, *operands)
    if not operands:
        result.is_contiguous = x.is_contiguous and _is_one_run(index)
        return result.as_view_of(x, index) if result.ndim or Ellipsis in index else result
    # A Python integer that is only known at run time still gives a view.
    if not (result.ndim and all(map(_is_integer, operands))):
        return result
    return result.as_view_of(
        x, _key(index, operands) if all(i._is_scalar for i in operands) else None
    )


def _key(index: Index, operands: list[Any]) -> tuple[Any, ...]:
    remaining = iter(operands)
    return tuple(next(remaining) if item == OPERAND else item for item in index)


def _is_one_run(index: Index) -> bool:
    """Whether it takes neighbouring elements of an array that lies row by row."""
    *first, last = index or [Ellipsis]
    is_run = not isinstance(last, slice) or last.step in (None, 1)
    return is_run and all(item is None or is_size(item) for item in first)


def _is_integer(x: Any) -> bool:
    return isinstance(x, Traced) and not x.ndim and x.dtype.kind in "iu"


@traces(operator.setitem)
def write(x: Traced, key: Any, value: Any, add: bool = False) -> None:
    if x.spec.weak:
        raise TypeError("a number has no items to be assigned")
    index, operands = parse_index(key)
    if isinstance(value, Traced):
        if not add and value.is_view_of(x, _key(index, operands)):
            return  # `x[i] += v` has already written through its view
        value = value if add else cast(value, x.dtype, is_implied=True)
    x.overwrite(bind(SetItem(index, add), x, operand(value), *operands))


@traces(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dst, src = target_of(dst), operand(src)
    if not np.can_cast(np.result_type(src, dst.dtype), dst.dtype, casting):
        raise TypeError(f"cannot copy {np.result_type(src)} into {dst.dtype}")
    dst[...] = src if where is True else np.where(where, cast(src, dst.dtype), dst)


@traces(np.put)
def _put(a: Any, ind: Any, v: Any) -> None:
    places, values = array(ind).ravel(), array(v).ravel()
    flat = target_of(a).flatten()
    flat[places] = values[arange(places.size) % values.size]
    a[...] = flat.reshape(a.spec.shape)


@traces(np.take)
def _take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a, axis = flat_unless(axis, a)
    indices, size = array(indices), a.shape[axis]
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if indices.dtype == bool or mode != "raise":
        indices = cast(indices, np.intp)
    if mode != "raise":
        indices = indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)
    return a[along(axis, indices)].copy()


@traces(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    (a, axis), mask = flat_unless(axis, a), cast(condition, bool)
    if mask.ndim == 1 and mask.spec.shape[0] == a.spec.shape[axis]:
        return a[along(axis, mask)]
    return a[along(axis, _nonzero(mask)[0])] if mask.ndim == 1 else NotImplemented


traces(np.extract)(lambda condition, arr: _compress(array(condition).ravel(), arr))


@traces(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    choices = [*map(operand, choices)]
    dtype = np.result_type(*choices)  # in which Python's numbers yield to the arrays
    a, *choices = np.broadcast_arrays(array(a), *(promoted(x, dtype) for x in choices))
    # A negative index must fail, and not count from the end.
    index = np.where(a < 0, len(choices), cast(a, np.intp))
    return _take_along_axis(np.stack(choices, -1), index[..., None])[..., 0]


@traces(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    if is_traced(obj):
        return NotImplemented
    arr, axis = flat_unless(axis, arr)
    obj = int(obj) if is_size(obj) else obj
    return arr[along(axis, np.delete(np.arange(arr.shape[axis]), obj))]


def _grid(arr: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    indices = array(indices)
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ValueError(
            f"indices along an axis are integers with as many axes as {describe(arr.spec.shape)}, "
            f"not {indices.dtype} of shape {describe(indices.spec.shape)}"
        )
    return tuple(
        indices if i == axis else arange(size)[(slice(None), *[None] * (arr.ndim - 1 - i))]
        for i, size in enumerate(arr.spec.shape)
    )


@traces(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = flat_unless(axis, arr)
    return arr[_grid(arr, indices, axis)]


@traces(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        return _put(arr, indices, values)
    return write(target_of(arr), _grid(arr, indices, one_axis(axis, arr.ndim)), values)


@traces(np.nonzero)
def _nonzero(a: Any) -> Any:
    a = array(a)
    if not a.ndim:
        raise TraceError("nonzero needs an array with at least one axis")
    indices = bind(NonZero(), a)
    return indices if a.ndim > 1 else (indices,)


traces(np.flatnonzero)(lambda a: _nonzero(a.ravel())[0])
traces(np.argwhere)(lambda a: np.stack(_nonzero(a), 1) if a.ndim else NotImplemented)
