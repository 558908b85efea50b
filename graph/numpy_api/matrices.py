"""Diagonals and triangles."""

from functools import partial
from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import array, one_axis, target_of, traces
from oarlock.handles.ops.creation import arange, zeros


@traces(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = np.moveaxis(a, (one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)), (-2, -1))
    a = a[..., max(-offset, 0) :, max(offset, 0) :]
    steps = arange(min(a.spec.shape[-2:]))
    return a[..., steps, steps].as_view_of(a)


@traces(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@traces(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not {v.spec}")
    if v.ndim == 2:
        return _diagonal(v, k)
    (size,) = v.spec.shape
    matrix, steps = zeros((size + abs(k),) * 2, v.dtype), arange(size)
    matrix[steps + max(-k, 0), steps + max(k, 0)] = v
    return matrix


traces(np.diagflat)(lambda v, k=0: _diag(v.ravel(), k))


@traces(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if target_of(a).ndim < 2:
        raise ValueError(f"fill_diagonal takes a matrix, not {a.spec}")
    steps, values = arange(min(a.spec.shape)), array(val)
    # NumPy repeats the values as often as it takes.
    a[(steps,) * a.ndim] = values.ravel()[steps % values.size] if values.ndim else values


def _triangle(keep: Any, m: Any, k: int = 0) -> Any:
    rows, columns = (m.spec.shape * 2)[-2:]
    mask = keep(arange(columns) - k, arange(rows)[:, None])
    return np.where(mask, m, np.zeros((), m.dtype))


traces(np.tril)(partial(_triangle, np.less_equal))
traces(np.triu)(partial(_triangle, np.greater_equal))
