"""New arrays: conversions, copies, and those made in another's likeness.

A layout in memory changes no value, so `order` is taken and left aside.
"""

import operator
from functools import partial
from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import array, cast, is_traced, operand, promoted, traces
from oarlock.graph.tracing.traced import TracedSize
from oarlock.handles.ir.bind import bind
from oarlock.handles.ops.creation import Full, arange, as_shape


@traces(np.astype)
def _astype(x: Any, dtype: Any, *, copy: bool = True, device: Any = None) -> Any:
    return x.astype(dtype, copy=copy)


@traces(np.asarray, np.asanyarray)
def _asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Any:
    result = cast(a, dtype)
    if not result.ndim and not issubclass(result.__class__, np.ndarray):  # a scalar
        return bind(Full((), result.dtype), result)
    if copy:
        return result.copy()
    # Whether another order takes a copy depends on the layout.
    return result.copy().as_view_of(result) if order in ("C", "F") else result


traces(np.ascontiguousarray)(lambda a, dtype=None: np.atleast_1d(_asarray(a, dtype, "C")))
traces(np.copy)(lambda a, order="K", subok=False: array(a).copy())


@traces(np.array)
def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = None, ndmin: int = 0
) -> Any:
    a = _asarray(object, dtype, order, copy=copy)
    return a[(None,) * (ndmin - a.ndim)] if ndmin > a.ndim else a


@traces(np.full_like)
def _full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    *,
    shape: Any = None,
    device: Any = None,
) -> Any:
    a = array(a)
    shape = a.spec.shape if shape is None else as_shape(shape)
    return bind(Full(shape, np.dtype(a.dtype if dtype is None else dtype)), operand(fill_value))


@traces(np.full)
def _full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None
) -> Any:
    result = _full_like(fill_value, fill_value, dtype, shape=shape)
    result.is_contiguous = order == "C"
    return result


def _filled_like(
    fill: int, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: Any = None
) -> Any:
    return _full_like(a, fill, dtype, shape=shape)


def _filled(
    fill: int, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None
) -> Any:
    return _full(shape, fill, float if dtype is None else dtype, order)


traces(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
traces(np.ones_like)(partial(_filled_like, 1))
traces(np.zeros, np.empty)(partial(_filled, 0))
traces(np.ones)(partial(_filled, 1))


@traces(np.arange)
def _arange(stop: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
    return cast(arange(stop), dtype) if type(stop) in (int, TracedSize) else NotImplemented


@traces(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True) -> Any:
    if is_traced(num) or not (is_traced(start) or is_traced(stop)):
        return NotImplemented
    dtype, count = np.result_type(operand(start), operand(stop), 1.0), operator.index(num)
    start, stop = np.broadcast_arrays(promoted(start, dtype), promoted(stop, dtype))
    steps = arange(count)[(..., *[None] * start.ndim)]
    values = start + cast(steps, dtype) * ((stop - start) / max(count - endpoint, 1))
    return np.where(steps == count - 1, stop, values) if endpoint and count > 1 else values


@traces(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    places = list(range(len(xi)))
    places[:2] = places[:2] if indexing == "ij" else places[1::-1]
    grids = [
        array(x).ravel()[tuple(slice(None) if i == place else None for i in range(len(xi)))]
        for x, place in zip(xi, places, strict=True)
    ]
    return tuple(
        x.copy() if copy else x for x in (grids if sparse else np.broadcast_arrays(*grids))
    )
