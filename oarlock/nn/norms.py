"""Layer, RMS and batch normalisation."""

import math
from collections.abc import Sequence

import numpy as np

from oarlock.devices.base.errors import BadValueError, TraceError
from oarlock.devices.base.values import Array
from oarlock.handles.ir.bind import is_tracing
from oarlock.handles.ir.sizes import describe
from oarlock.handles.ir.spec import StandIn
from oarlock.handles.ops.creation import as_shape
from oarlock.handles.ops.elementwise import stop_gradient
from oarlock.nn.operands import check_shape, floats, in_dtype, shape_of


def layer_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    dtype, (x, weight, bias) = floats(input=input, weight=weight, bias=bias)
    axes = _last_axes(x, normalized_shape, weight=weight, bias=bias)
    centred = x - x.mean(axes, keepdims=True)
    scale = 1 / np.sqrt((centred * centred).mean(axes, keepdims=True) + eps)
    return in_dtype(_affine(centred * scale, weight, bias), dtype)


def rms_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    """Without `eps`, it takes the precision of the dtype that it computes in."""
    dtype, (x, weight) = floats(input=input, weight=weight)
    axes = _last_axes(x, normalized_shape, weight=weight)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    scale = 1 / np.sqrt((x * x).mean(axes, keepdims=True) + eps)
    return in_dtype(_affine(x * scale, weight, None), dtype)


def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Over all axes of `(rows, channels, ...)` but the channels.

    With `training`, it takes the whole batch's statistics, and updates the running ones in place.
    """
    running = {"running_mean": running_mean, "running_var": running_var}
    dtype, (x, weight, bias) = floats(input=input, weight=weight, bias=bias)
    if x.ndim < 2:
        raise BadValueError(f"batch_norm takes (rows, channels, ...), not {describe(shape_of(x))}")
    x = np.moveaxis(x, 1, -1)  # where a convolution leaves them, and the kernels sum best
    for name, vector in {"weight": weight, "bias": bias, **running}.items():
        check_shape(name, vector, shape_of(x)[-1:])
    if training:
        axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        if count == 1:
            raise BadValueError("batch_norm needs more than one value of each channel to train")
        mean = x.mean(axes)
        # The variance has no slope in the mean, and without one the backward pass sums only once.
        variance = np.square(x - stop_gradient(mean)).mean(axes)
        for name, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
            _move_towards(name, running[name], stop_gradient(new), momentum)
    elif running_mean is None or running_var is None:
        raise BadValueError("without training=True, batch_norm needs running_mean and running_var")
    else:
        mean, variance = (in_dtype(one, x.dtype) for one in stop_gradient(floats(**running)[1]))
    scale = _affine(1 / np.sqrt(variance + eps), weight, None)
    return np.moveaxis(in_dtype(_affine(x - mean, scale, bias), dtype), -1, 1)


def _move_towards(name: str, running: Array | None, new: Array, momentum: float) -> None:
    if running is None:
        return
    if is_tracing() and not issubclass(type(running), StandIn):
        raise TraceError(f"batch_norm writes to {name}, so that must be among the parameters")
    running[...] = (1 - momentum) * in_dtype(running, new.dtype) + momentum * new


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _last_axes(x: Array, normalized: int | Sequence[int], **others: Array) -> tuple[int, ...]:
    shape = as_shape(normalized)
    check_shape("input", x, (*shape_of(x)[: max(x.ndim - len(shape), 0)], *shape))
    for name, other in others.items():
        check_shape(name, other, shape)
    return tuple(range(x.ndim - len(shape), x.ndim))
