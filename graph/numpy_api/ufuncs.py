"""Ufuncs: their calls, options and methods."""

from typing import Any

import numpy as np

from oarlock.devices.base.errors import TraceError
from oarlock.graph.numpy_api.common import array, cast, operand, target_of, traces
from oarlock.graph.numpy_api.dispatch import by_rule, written_into
from oarlock.graph.numpy_api.fallback import forward_only
from oarlock.graph.numpy_api.indexing import parse_index, write
from oarlock.graph.numpy_api.reductions import log_sum_exp
from oarlock.graph.tracing.traced import FUNCTIONS, Traced
from oarlock.handles.external.foreign import HostUfunc, cupy_has
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.op_handle import one_or_all
from oarlock.handles.ir.spec import spec_of
from oarlock.handles.ops.elementwise import Ufunc
from oarlock.handles.ops.indexing import UfuncAt

_METHODS: dict[tuple[np.ufunc, str], Any] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.fmax, "reduce"): np.nanmax,
    (np.fmin, "reduce"): np.nanmin,
    (np.logical_and, "reduce"): np.all,
    (np.logical_or, "reduce"): np.any,
    (np.logaddexp, "reduce"): log_sum_exp,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}


@traces(np.ufunc)
def apply_ufunc(ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **options: Any) -> Any:
    if method == "at":
        return _at(ufunc, *args)
    if method == "outer":
        a, b = map(array, args)
        return ufunc(a[(..., *[None] * b.ndim)], b, **options, **({"out": out} if out else {}))
    casting = options.pop("casting", "same_kind")
    mask = options.pop("where", True) if method == "__call__" else True
    if mask is not True:  # what is left out must cause neither a warning nor a NaN in the gradient
        args = tuple(_ones_unless(mask, operand(x)) for x in args)
    results = _results(ufunc, method, args, options)
    if out is None:
        return results
    finished = []
    for target, result in zip(out, results if len(out) > 1 else [results], strict=True):
        if target is not None and mask is not True:
            if np.can_cast(result.dtype, target_of(target).dtype, casting):
                result = cast(result, target.dtype)
            result = np.where(mask, result, target)
        finished.append(
            result if target is None else written_into(target, result, ufunc.__name__, casting)
        )
    return one_or_all(finished)


def _ones_unless(mask: Any, x: Any) -> Any:
    spec = _spec(x)
    return x if spec.weak else np.where(array(mask), x, np.ones((), spec.dtype))


def _results(ufunc: np.ufunc, method: str, args: Any, options: dict[str, Any]) -> Any:
    if method != "__call__":
        rule = _METHODS.get((ufunc, method))
        results = by_rule(FUNCTIONS.get(rule, rule), *args, **{"axis": 0} | options)
    elif ufunc in FUNCTIONS or ufunc.signature is not None:
        results = by_rule(FUNCTIONS.get(ufunc), *args, **options)
    else:
        results = by_rule(elementwise, ufunc, *args, **options)
    if results is not NotImplemented:
        return results
    name = f"{ufunc.__name__}.{method}".removesuffix(".__call__")
    return forward_only(
        name, ufunc if method == "__call__" else getattr(ufunc, method), args, options
    )


def elementwise(ufunc: np.ufunc, *args: Any, dtype: Any = None, order: str = "K") -> Any:
    operands = [operand(arg) for arg in args]
    if dtype is not None:
        wanted = (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)
        given = (*(_spec(x).promotes_as for x in operands), *[None] * ufunc.nout)
        operands = list(map(cast, operands, ufunc.resolve_dtypes(given, signature=wanted)))
    kind = Ufunc if cupy_has(ufunc, [_spec(x) for x in operands]) else HostUfunc
    results = bind_all(kind(ufunc), *operands)
    if results[0].dtype.kind in "iu" and int in map(type, operands):
        try:  # on no elements, for NumPy to say whether the numbers fit
            ufunc(*(x if type(x) is int else np.zeros(0, _spec(x).dtype) for x in operands))
        except OverflowError as error:
            raise ValueError(str(error)) from None
    return one_or_all(results)


def _spec(x: Any) -> Any:
    return x.spec if isinstance(x, Traced) else spec_of(x)


@traces(np.divmod)
def _divmod(a: Any, b: Any, **options: Any) -> Any:
    return np.floor_divide(a, b, **options), np.remainder(a, b, **options)


@traces(np.sign)
def _sign(x: Any, *, dtype: Any = None) -> Any:
    if _spec(operand(x)).dtype.kind != "c":
        return elementwise(np.sign, x, dtype=dtype)
    x = cast(x, dtype)  # a complex sign is no step, and has a gradient
    is_edge = (x == 0) | np.isinf(x)
    return np.where(is_edge, elementwise(np.sign, x), x / np.where(is_edge, 1, abs(x)))


def _at(ufunc: np.ufunc, target: Any, key: Any, *values: Any) -> None:
    target, name = target_of(target), ufunc.__name__
    if ufunc is np.add or (ufunc is np.subtract and target.dtype.kind in "fc"):
        write(target, key, values[0] if ufunc is np.add else -cast(values[0], target.dtype), True)
    elif values and getattr(np, name, None) is ufunc:
        index, operands = parse_index(key)
        target.overwrite(bind(UfuncAt(index, name=name), target, operand(values[0]), *operands))
    else:
        raise TraceError(f"{name}.at cannot be traced; write `x[key] = {name}(x[key])`")
