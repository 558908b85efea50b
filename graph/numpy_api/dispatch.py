"""From a call to its rule, and from the result into `out`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import array, cast, target_of, traces
from oarlock.graph.numpy_api.fallback import forward_only
from oarlock.graph.tracing.traced import ANY_FUNCTION, FUNCTIONS
from oarlock.handles.ir.bind import bind
from oarlock.handles.ops.creation import Full

# They add up in the dtype of `out`, where that is the wider one.
_TOTALS = {np.sum, np.prod, np.cumsum, np.cumprod}
_TOTALS |= {np.nansum, np.nanprod, np.nancumsum, np.nancumprod}


@traces(ANY_FUNCTION)
def call(function: Any, /, *args: Any, out: Any = None, **options: Any) -> Any:
    if out is not None and function in _TOTALS and len(args) in (1, 2):
        wider = np.promote_types(array(args[0]).dtype, target_of(out).dtype)
        options = {"dtype": wider} | options
    result = by_rule(FUNCTIONS.get(function), *args, **options)
    if result is NotImplemented:
        name = f"{function.__module__}.{function.__name__}".replace("numpy.", "np.", 1)
        name += f" with {', '.join(options) or 'these arguments'}" * (function in FUNCTIONS)
        result = forward_only(name, function, args, options)
    return result if out is None else written_into(out, result, function.__name__)


def by_rule(rule: Callable[..., Any] | None, /, *args: Any, **options: Any) -> Any:
    if rule is None:
        return NotImplemented
    try:
        return rule(*args, **options)
    except TypeError:
        try:
            inspect.signature(rule).bind(*args, **options)
        except TypeError:
            return NotImplemented
        raise


def written_into(out: Any, result: Any, name: str, casting: Any = "same_kind") -> Any:
    target = target_of(out)
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise TypeError(f"cannot write {name}'s {result.dtype} into {target.dtype}")
    if result.spec.shape != target.spec.shape:
        result = bind(Full(target.spec.shape, result.dtype), result)
    target.overwrite(cast(result, target.dtype, is_implied=True))
    return target
