"""Reductions, running totals and orderings."""

import math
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
    traces,
)
from oarlock.handles.bind import bind
from oarlock.handles.creation import SizeValue
from oarlock.handles.offsets import Level, level_of
from oarlock.handles.reductions import Reduce, Scan, SearchSorted


def _dtype(dtype: Any) -> np.dtype[Any] | None:
    return None if dtype is None else np.dtype(dtype)


def _total(
    method: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    a = array(a)
    return bind(Reduce(method, many_axes(axis, a.ndim), bool(keepdims), _dtype(dtype)), a)


def _extreme(method: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _total(method, a, axis, keepdims=keepdims)


def _place_of(method: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    flat, one = flat_unless(axis, a)
    result = bind(Reduce(method, (one,), bool(keepdims)), flat)
    return result.reshape((1,) * array(a).ndim) if keepdims and axis is None else result


def _running(method: str, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a, axis = flat_unless(axis, a)
    return bind(Scan(method, axis, _dtype(dtype)), a)


traces(np.sum)(partial(_total, "sum"))
traces(np.prod)(partial(_total, "prod"))
traces(np.max, np.amax)(partial(_extreme, "max"))
traces(np.min, np.amin)(partial(_extreme, "min"))
traces(np.any)(partial(_extreme, "any"))
traces(np.all)(partial(_extreme, "all"))
traces(np.argmax)(partial(_place_of, "argmax"))
traces(np.argmin)(partial(_place_of, "argmin"))
traces(np.cumsum)(partial(_running, "cumsum"))
traces(np.cumprod)(partial(_running, "cumprod"))


def _count(a: Any, axis: Any) -> Any:
    """How many elements go into each result. It stays symbolic even where sizes are pinned."""
    count = math.prod(a.spec.shape[i] for i in many_axes(axis, a.ndim))
    return count if isinstance(count, int) else bind(SizeValue(count))


@traces(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = array(a)
    if dtype is None and a.dtype == np.float16:
        return cast(_mean(a, axis, np.float32, keepdims=keepdims), np.float16)
    if dtype is None and a.dtype.kind in "biu":
        dtype = float
    return cast(a.sum(axis, dtype, keepdims=keepdims) / _count(a, axis), dtype)


@traces(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Any:
    a = cast(a, dtype)
    deviation = a - a.mean(axis, keepdims=True)
    squares = np.square(abs(deviation) if a.dtype.kind == "c" else deviation)
    count = _count(a, axis)
    if ddof:
        count = (count - ddof) * (count > ddof)
    return squares.sum(axis, keepdims=keepdims) / count


def _root(squares: Any) -> Any:
    """Goes around the infinite slope at 0, so that a norm's gradient there is 0 and not NaN."""
    is_zero = squares == 0
    return np.sqrt(np.where(is_zero, 1, squares)) * ~is_zero


@traces(np.std)
def _std(*args: Any, **options: Any) -> Any:
    return _root(_var(*args, **options))


@traces(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = array(a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights = array(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind in "biu"))
    a, weights = cast(a, dtype), cast(weights, dtype)
    if weights.ndim != a.ndim:
        weights = weights[(..., *[None] * (a.ndim - 1 - one_axis(axis, a.ndim)))]
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


@traces(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@traces(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return cast(a, bool).sum(axis, keepdims=keepdims)


@traces(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = array(x)
    x = x if x.dtype.kind in "fc" else cast(x, float)
    of_vectors = len(many_axes(axis, x.ndim)) == 1
    if ord in (None, 2 if of_vectors else "fro"):
        squares = np.square(abs(x) if x.dtype.kind == "c" else x).sum(axis, keepdims=keepdims)
        return _root(squares)
    if not of_vectors or ord == 0:
        raise TraceError(f"this norm with ord={ord!r} cannot be traced; move it into an @ol.op")
    if abs(ord) == np.inf:
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


@traces(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = array(a)
    axis = one_axis(axis, a.ndim)
    if n and (level := level_of(a)):  # lengths, which unlike offsets are the same when cut
        a, n = bind(Level(level[0], as_lengths=True), level[1]), n - 1
    differ = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = differ(a[along(axis, slice(1, None))], a[along(axis, slice(None, -1))])
    return a


@traces(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _running("argsort", a, axis)


@traces(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = flat_unless(axis, a)
    return np.take_along_axis(a, a.argsort(axis), axis)


@traces(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    return bind(SearchSorted(side), array(a), array(v))
