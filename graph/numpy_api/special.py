"""The functions of `scipy.special` that are no ufuncs, and that models use."""

from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import array, cast, operand, traces
from oarlock.graph.numpy_api.reductions import log_sum_exp
from oarlock.handles.ops.elementwise import stop_gradient


def _shift(x: Any, axis: Any) -> Any:
    top = np.max(stop_gradient(x), axis, keepdims=True)
    return np.where(np.isfinite(top), top, 0)


@traces("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    exps = np.exp(x - np.max(x, axis, keepdims=True))
    return exps / np.sum(exps, axis, keepdims=True)


@traces("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = x - _shift(x, axis)
    with np.errstate(divide="ignore"):
        return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@traces("scipy.special.logsumexp")
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    dtype = np.result_type(operand(a), 1.0, *([] if b is None else [operand(b)]))
    if dtype.kind == "c":
        return NotImplemented
    a = np.atleast_1d(cast(a, dtype))
    if b is None and not return_sign:
        return log_sum_exp(a, axis, keepdims=keepdims)
    a, b = np.broadcast_arrays(a, cast(1 if b is None else b, dtype))
    top = _shift(np.where(b == 0, -np.inf, a), axis)
    with np.errstate(all="ignore"):
        # A term with no weight adds nothing, even if it is infinite.
        is_left_out = (b == 0) & ~np.isfinite(np.exp(a - top))
        total = np.sum(b * np.exp(np.where(is_left_out, 0, a - top)), axis, keepdims=True)
        results = np.log(abs(total) if return_sign else total) + top, np.sign(total)
    logs, signs = (x if keepdims else array(x).squeeze(axis)[()] for x in results)
    return (logs, signs) if return_sign else logs


traces("scipy.special.softplus")(lambda x: np.logaddexp(0, x))
