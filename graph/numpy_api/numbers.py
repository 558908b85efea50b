"""Python's own functions of numbers. Their results are Python's numbers, found at run time."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import array, cast, operand, traces
from oarlock.graph.tracing.traced import Traced, is_weak
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.sizes import describe, may_equal
from oarlock.handles.ops.elementwise import Number

_KINDS = {"b": bool, "i": int, "u": int, "c": complex}
_OF_FLOATS = [
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cos"),
    *("cosh", "degrees", "exp", "exp2", "expm1", "fabs", "fmod", "isfinite", "isinf", "isnan"),
    *("log10", "log1p", "log2", "pow", "radians", "sin", "sinh", "sqrt", "tan", "tanh"),
]


def item(x: Any) -> Any:
    x = array(x)
    if not all(may_equal(dim, 1) for dim in x.spec.shape):
        raise ValueError(f"an array of shape {describe(x.spec.shape)} is not one number")
    return bind(Number(_KINDS.get(x.dtype.kind, float)), x.reshape(()))


def _number(kind: type, x: Any) -> Any:
    x = array(x)
    if x.ndim and kind is not bool:
        raise TypeError(f"{kind.__name__}() takes no array of shape {describe(x.spec.shape)}")
    if x.dtype.kind == "c" and kind in (int, float):
        return NotImplemented
    return bind(Number(kind), item(x) if x.ndim else x)


def _of_floats(ufunc: Any, *args: Any) -> Any:
    if len(args) != ufunc.nin:
        return NotImplemented
    with np.errstate(divide="raise", invalid="raise", over="raise"):  # as `math` does
        return item(ufunc(*(cast(_number(float, x), float) for x in args)))


def _log(x: Any, base: Any = None, /) -> Any:
    return _of_floats(np.log, x) if base is None else _log(x) / _log(base)


def _hypot(*coordinates: Any) -> Any:
    return reduce(partial(_of_floats, np.hypot), coordinates, 0.0)


def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _number(int, np.rint(number))
    rounded = np.round(number, ndigits)
    return item(rounded) if is_weak(number) else rounded


def _extreme(beats: np.ufunc, of_all: Any, first: Any, /, *others: Any) -> Any:
    """The first one stays unless another beats it, so a NaN counts only in the first place."""
    if not others and isinstance(first, Traced) and first.ndim == 1:
        return np.where(first[0] != first[0], first[0], of_all(first))
    items = [*map(operand, (first, *others) if others else first)]
    if any(map(np.ndim, items)):
        return NotImplemented
    best = reduce(lambda a, b: array(np.where(beats(b, a), b, a))[()], items)
    return item(best) if all(map(is_weak, items)) else best


for _kind in (bool, int, float, complex):
    traces(_kind)(partial(_number, _kind))
for _name in _OF_FLOATS:
    traces(getattr(math, _name))(partial(_of_floats, getattr(np, _name)))
traces(math.log)(_log)
traces(math.hypot)(_hypot)
traces(math.floor)(lambda x: _number(int, np.floor(x)))
traces(math.ceil)(lambda x: _number(int, np.ceil(x)))
traces(round)(_round)
traces(max)(partial(_extreme, np.greater, np.nanmax))
traces(min)(partial(_extreme, np.less, np.nanmin))
