"""Ufuncs, and other functions of single elements."""

from typing import Any

import numpy as np

from oarlock.devices.errors import TraceError
from oarlock.graph.numpy_api.common import array, cast, operand, paired, traces
from oarlock.graph.numpy_api.indexing import write
from oarlock.graph.traced import FUNCTIONS, Traced
from oarlock.handles.bind import bind
from oarlock.handles.creation import Full
from oarlock.handles.elementwise import Ufunc, Where
from oarlock.handles.spec import spec_of

_UFUNC_METHODS: dict[tuple[np.ufunc, str], Any] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logical_and, "reduce"): np.all,
    (np.logical_or, "reduce"): np.any,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}


@traces(np.ufunc)
def apply_ufunc(ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **options: Any) -> Any:
    if (ufunc, method) == (np.add, "at"):
        target, key, value = args
        return write(_target(target), key, value, add=True)
    if (ufunc, method) in _UFUNC_METHODS:
        result = FUNCTIONS[_UFUNC_METHODS[ufunc, method]](*args, **{"axis": 0} | options)
    elif method == "outer":
        a, b = map(array, args)
        result = ufunc(a[(..., *[None] * b.ndim)], b, **options)
    elif method == "__call__" and ufunc in FUNCTIONS:
        result = FUNCTIONS[ufunc](*args, **options)
    elif method == "__call__" and ufunc.nout == 1 and ufunc.signature is None:
        result = _elementwise(ufunc, *args, **options)
    else:
        name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        raise TraceError(f"{name} cannot be traced; move this code into an @ol.op")
    if out is None:
        return result
    target = _target(out[0])
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot write {ufunc.__name__}'s {result.dtype} into {target.dtype}")
    if result.spec.shape != target.spec.shape:
        result = bind(Full(target.spec.shape, target.dtype), result)
    target.overwrite(cast(result, target.dtype))
    return target


def _target(out: Any) -> Traced:
    if not isinstance(out, Traced):
        raise TraceError(
            "a traced value cannot be written into a plain array. Write `C = C + t` for `C += t`, "
            "or make C with ol.zeros(shape, dtype) or np.zeros_like(t)"
        )
    return out


def _elementwise(ufunc: np.ufunc, *args: Any, dtype: Any = None) -> Any:
    operands = paired([operand(arg) for arg in args])
    if dtype is not None:
        wanted = (*[None] * ufunc.nin, np.dtype(dtype))
        loop = ufunc.resolve_dtypes(
            (*(_spec(x).promotes_as for x in operands), None), signature=wanted
        )
        operands = list(map(cast, operands, loop))
    result = bind(Ufunc(ufunc), *operands)
    if result.dtype.kind in "iu" and int in map(type, operands):
        try:  # on no elements, for NumPy to say whether the numbers fit
            ufunc(*(x if type(x) is int else np.zeros(0, _spec(x).dtype) for x in operands))
        except OverflowError as error:
            raise ValueError(str(error)) from None
    return result


def _spec(x: Any) -> Any:
    return x.spec if isinstance(x, Traced) else spec_of(x)


@traces(np.divmod)
def _divmod(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


@traces(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    x, y = map(operand, choices)
    return bind(Where(), *paired([cast(condition, bool), x, y]))


@traces(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = array(a).copy()
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@traces(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    a = array(a)
    if decimals < 0:
        return cast(np.rint(a / 10**-decimals) * 10**-decimals, a.dtype)
    return a.copy() if a.dtype.kind in "iu" else np.rint(a * 10**decimals) / 10**decimals


@traces(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = array(a), array(b)
    b = b if b.dtype.kind in "fc" else cast(b, float)
    finite = np.isfinite(b)
    close = (abs(a - np.where(finite, b, 0)) <= atol + rtol * abs(b)) & finite | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@traces(np.allclose)
def _allclose(*args: Any, **options: Any) -> Any:
    return _isclose(*args, **options).all()


@traces(np.nan_to_num)
def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = array(x)
    if x.dtype.kind == "c":
        raise TypeError("nan_to_num of complex numbers cannot be traced")
    if x.dtype.kind != "f":
        return x.copy()
    limits = np.finfo(x.dtype)
    y = np.where(np.isnan(x), nan, x)
    y = np.where(x == np.inf, limits.max if posinf is None else posinf, y)
    return cast(np.where(x == -np.inf, limits.min if neginf is None else neginf, y), x.dtype)


@traces(np.astype)
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    result = cast(x, dtype)
    return result.copy() if copy else result


@traces(np.asarray, np.asanyarray, np.ascontiguousarray)
def _asarray(a: Any, dtype: Any = None) -> Any:
    return cast(a, dtype)


@traces(np.array, np.copy)
def _array(a: Any, dtype: Any = None) -> Any:
    return cast(a, dtype).copy()


@traces(np.result_type)
def _result_type(*args: Any) -> Any:
    return np.result_type(*[x.spec.example if isinstance(x, Traced) else x for x in args])
