"""np.linalg. Axes before a matrix's two may be the batch's."""

import functools
import operator
from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import array, cast, is_traced, many_axes, root, squared, traces
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.sizes import describe, may_equal
from oarlock.handles.ir.spec import broadcast_shapes
from oarlock.handles.ops.linalg import Linalg


def _applied(name: str, a: Any, **options: Any) -> Any:
    results = bind(Linalg(name, options), array(a))
    if type(results) is not tuple:
        return results
    return type(getattr(np.linalg, name)([[1.0]]))(*results)  # with NumPy's names for them


def _lower(a: Any, triangle: str) -> Any:
    if triangle.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {triangle!r}")
    return a.mT.conj() if triangle.upper() == "U" else a


traces(np.linalg.inv)(lambda a: _applied("inv", a))
traces(np.linalg.det)(lambda a: _applied("det", a))
traces(np.linalg.slogdet)(lambda a: _applied("slogdet", a))
traces(np.linalg.eigvalsh)(lambda a, UPLO="L": _applied("eigvalsh", _lower(a, UPLO)))
traces(np.linalg.svdvals)(lambda x: _applied("svd", x, compute_uv=False))


@traces(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> Any:
    # The triangle decides the vectors' signs, so the upper one cannot be mirrored.
    return _applied("eigh", a) if UPLO.upper() == "L" else NotImplemented


@traces(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    return _applied("cholesky", a.mT).mT if upper else _applied("cholesky", a)


@traces(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None) -> Any:
    if is_traced(rcond) or np.ndim(rcond):
        return NotImplemented
    return _applied("pinv", a, **({} if rcond is None else {"rcond": float(rcond)}))


@traces(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = array(a), array(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    stacks = a.spec.shape[:-2], b.spec.shape[:-2]
    if stacks[0] != stacks[1] and min(a.ndim, b.ndim) > 1:  # CuPy does not broadcast them
        a, b = (np.broadcast_to(x, broadcast_shapes(*stacks) + x.spec.shape[-2:]) for x in (a, b))
    return bind(Linalg("solve"), a, b)


def _is_square(a: Any) -> bool:
    return a.ndim > 1 and may_equal(*a.spec.shape[-2:])


@traces(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    values = _applied("svd", a, compute_uv=False)
    if not compute_uv:
        return values
    is_full = bool(full_matrices) and not _is_square(a)
    results = _applied("svd", a, full_matrices=is_full)
    return results._replace(S=values) if is_full else results  # so that these have a gradient


@traces(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r") or a.ndim < 2:
        return NotImplemented
    m, n = a.spec.shape[-2:]
    if m != n and m < n:  # the first columns decide Q
        results = _applied("qr", a[..., :m])
        rest = results.Q.mT.conj() @ cast(a[..., m:], results.Q.dtype)
        results = results._replace(R=np.concatenate([results.R, rest], -1))
    else:
        results = _applied("qr", a, mode="complete" if mode == "complete" and m != n else "reduced")
    return results.R if mode == "r" else results


@traces(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    if not _is_square(a):
        raise ValueError(f"matrix_power cannot take {describe(a.spec.shape)}")
    if is_traced(n):
        return NotImplemented
    n = operator.index(n)
    if n <= 0:
        return _matrix_power(np.linalg.inv(a), -n) if n else np.triu(np.tril(np.ones_like(a)))
    if n == 1:
        return a
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


traces(np.linalg.multi_dot)(lambda arrays: functools.reduce(np.dot, map(array, arrays)))


def _inexact(x: Any) -> Any:
    x = array(x)
    return x if x.dtype.kind in "fc" else cast(x, float)


def _extreme(sign: Any, x: Any, axis: Any, keepdims: bool) -> Any:
    if sign > 0:
        return np.max(x, axis, keepdims=keepdims, initial=0)
    return np.min(x, axis, keepdims=keepdims)


@traces(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = _inexact(x)
    if ord in (None, 2):
        return root(squared(x).sum(axis, keepdims=keepdims))
    if ord == 0:
        return cast(x != 0, x.real.dtype).sum(axis, keepdims=keepdims)
    if ord == 1:
        return abs(x).sum(axis, keepdims=keepdims)
    if abs(ord) == np.inf:
        return _extreme(ord, abs(x), axis, keepdims)
    power = float(ord)
    terms = root(abs(x), 1 / power) if 0 < power < 1 else abs(x) ** power
    return root(terms.sum(axis, keepdims=keepdims), power)


@traces(np.linalg.matrix_norm)
def _matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    x = _inexact(x)
    if ord in (None, "fro", "f"):
        norm = _vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        norm = np.linalg.svdvals(x).sum(-1)
    elif ord in (2, -2):
        norm = _extreme(ord, np.linalg.svdvals(x), -1, False)
    elif ord in (1, -1, np.inf, -np.inf):
        norm = _extreme(ord, abs(x).sum(-2 if abs(ord) == 1 else -1), -1, False)
    else:
        raise ValueError(f"matrices have no norm with ord={ord!r}")
    return norm[..., None, None] if keepdims else norm


@traces(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = many_axes(axis, x.ndim)
    if len(axes) == 1 or ord is None:
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"a norm with ord={ord!r} is over one axis or two, not {len(axes)}")
    norm = _matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord)
    return np.expand_dims(norm, axes) if keepdims else norm


# The array API's spellings, which work on the last axes.
traces(np.linalg.matmul)(lambda x1, x2: np.matmul(x1, x2))
traces(np.linalg.outer)(lambda x1, x2: np.outer(x1, x2))
traces(np.linalg.matrix_transpose)(lambda x: x.mT)
traces(np.linalg.cross)(lambda x1, x2, *, axis=-1: np.cross(x1, x2, axis=axis))
traces(np.linalg.tensordot)(lambda x1, x2, *, axes=2: np.tensordot(x1, x2, axes))
traces(np.linalg.diagonal)(lambda x, *, offset=0: x.diagonal(offset, -2, -1))
traces(np.linalg.trace)(lambda x, *, offset=0, dtype=None: x.trace(offset, -2, -1, dtype))
