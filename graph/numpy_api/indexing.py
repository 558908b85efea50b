"""Indices as people write them, brought to the form that GetItem and SetItem take."""

import operator
from typing import Any

import numpy as np

from oarlock.devices.errors import TraceError
from oarlock.graph.numpy_api.common import (
    along,
    array,
    cast,
    flat_unless,
    one_axis,
    operand,
    paired,
    traces,
)
from oarlock.graph.traced import Traced, is_size
from oarlock.handles.bind import bind
from oarlock.handles.creation import arange
from oarlock.handles.indexing import OPERAND, GetItem, Index, NonZero, SetItem
from oarlock.handles.sizes import as_dim, describe


def _parse(key: Any) -> tuple[Index, list[Any]]:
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
    are_integers = all(getattr(x, "dtype", None) != np.dtype(bool) for x in operands)
    return tuple(index), paired(operands) if are_integers else operands


@traces(operator.getitem)
def _read(x: Any, key: Any) -> Any:
    x = array(x)
    index, operands = _parse(key)
    result = bind(GetItem(index), x, *operands)
    if not operands:
        return result.as_view_of(x, index) if result.ndim or Ellipsis in index else result
    # A Python integer that is only known at run time still gives a view.
    return result.as_view_of(x) if result.ndim and all(map(_is_integer, operands)) else result


def _is_integer(x: Any) -> bool:
    return isinstance(x, Traced) and not x.ndim and x.dtype.kind in "iu"


@traces(operator.setitem)
def write(x: Traced, key: Any, value: Any, add: bool = False) -> None:
    if x.spec.weak:
        raise TypeError("a number has no items to be assigned")
    index, operands = _parse(key)
    if isinstance(value, Traced):
        if not add and value.is_view_of(x, index):
            return  # `x[i] += v` has already written through its view
        value = value if add else cast(value, x.dtype)
    x.overwrite(bind(SetItem(index, add), x, operand(value), *operands))


@traces(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a, axis = flat_unless(axis, a)
    indices = array(indices)
    return a[along(axis, cast(indices, np.intp) if indices.dtype == bool else indices)].copy()


@traces(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = flat_unless(axis, arr)
    indices = array(indices)
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ValueError(
            f"take_along_axis needs integers with as many axes as {describe(arr.spec.shape)}, "
            f"not {indices.dtype} of shape {describe(indices.spec.shape)}"
        )
    grid = [
        indices if i == axis else arange(size)[(slice(None), *[None] * (arr.ndim - 1 - i))]
        for i, size in enumerate(arr.spec.shape)
    ]
    return arr[tuple(grid)]


@traces(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = np.moveaxis(a, (one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)), (-2, -1))
    a = a[..., max(-offset, 0) :, max(offset, 0) :]
    steps = arange(min(a.spec.shape[-2:]))
    return a[..., steps, steps].as_view_of(a)


traces(np.trace)(lambda a, *args, **options: diagonal(a, *args, **options).sum(-1))


@traces(np.nonzero)
def _nonzero(a: Any) -> Any:
    a = array(a)
    if not a.ndim:
        raise TraceError("nonzero needs an array with at least one axis")
    indices = bind(NonZero(), a)
    return indices if a.ndim > 1 else (indices,)


traces(np.flatnonzero)(lambda a: _nonzero(a.ravel())[0])
traces(np.argwhere)(lambda a: np.stack(_nonzero(a), 1))
