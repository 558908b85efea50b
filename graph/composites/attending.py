"""Computing attention: in blocks on a CPU, and otherwise by its decomposition."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import numpy as np

from oarlock.devices.backends.cpu.threads import THREADS
from oarlock.devices.base.values import Array, array_module
from oarlock.graph.kernels.cpu.attention import (
    LARGEST_SCORE,
    Adjustments,
    attention_source,
    scratch_elements,
)
from oarlock.graph.kernels.cpu.launch import CpuKernel
from oarlock.graph.kernels.cpu.native import Native, native, packed
from oarlock.graph.kernels.cuda.launch import CudaKernel
from oarlock.graph.kernels.dtypes import DType
from oarlock.graph.kernels.formula import Ints
from oarlock.graph.kernels.fused import Fused

_UNDERFLOW = 800  # exp of minus this is 0, even in float64


def attention(q: Array, k: Array, v: Array, *operands: Array, adjustments: Adjustments) -> Array:
    """The keys are columns."""
    if function := _function_for(adjustments, q, k, v, is_backward=False):
        out = _empty_like(q, _stack_of(q, k, v), v.shape[-1])
        _run(function, adjustments, (q, k.mT, v), operands, [out])
        return out
    return _fused(_weights, adjustments, q @ k, *operands)[0] @ v


def attention_gradients(
    g: Array, q: Array, k: Array, v: Array, *operands: Array, adjustments: Adjustments
) -> tuple[Array, Array, Array]:
    if function := _function_for(adjustments, q, k, v, is_backward=True):
        g_q, g_k, g_v = (_empty_like(x, g.shape[:-2], x.shape[-1]) for x in (q, k.mT, v))
        _run(function, adjustments, (q, k.mT, v), operands, [_by_rows(g, q.dtype), g_q, g_k, g_v])
        return g_q, g_k.mT, g_v
    weights, g_scores = _fused(_weights_and_gradient, adjustments, q @ k, g @ v.mT, *operands)
    return g_scores @ k.mT, q.mT @ g_scores, weights.mT @ g


# The decomposition


def _adjusted(adjustments: Adjustments, scores: Array, operands: Sequence[Array]) -> Array:
    remaining = iter(operands)
    for how, number in adjustments:
        if how == "scale":
            scores = scores * number
        elif how == "add":
            scores = scores + next(remaining) if number > 0 else scores - next(remaining)
        else:
            sides = (scores, number) if how == "show" else (number, scores)
            scores = np.where(next(remaining), *sides)
    return scores


def _weights(adjustments: Adjustments, scores: Array, *operands: Array) -> list[Array]:
    scores = _adjusted(adjustments, scores, operands)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return [shares / shares.sum(-1, keepdims=True)]


def _weights_and_gradient(
    adjustments: Adjustments, scores: Array, g: Array, *operands: Array
) -> list[Array]:
    """From the weights' gradient, that of the scores."""
    (weights,), remaining = _weights(adjustments, scores, *operands), reversed(operands)
    g = weights * (g - (weights * g).sum(-1, keepdims=True))
    for how, number in reversed(adjustments):
        if how == "scale":
            g = g * number
        elif how == "add":
            next(remaining)
        else:
            g = _adjusted(((how, 0.0),), g, [next(remaining)])
    return [weights, g]


def _fused(
    function: Callable[..., list[Array]], adjustments: Adjustments, *arrays: Array
) -> Sequence[Array]:
    kernel = _kernel(function, adjustments, array_module(arrays[0]) is np)
    return kernel(*arrays) or function(adjustments, *arrays)


@cache
def _kernel(function: Callable[..., list[Array]], adjustments: Adjustments, on_cpu: bool) -> Fused:
    return Fused(partial(function, adjustments), CpuKernel if on_cpu else CudaKernel)


# In blocks


def _function_for(adjustments: Adjustments, *arrays: Array, is_backward: bool) -> Native | None:
    if array_module(arrays[0]) is not np or not all(x.size for x in arrays):
        return None
    return _function(adjustments, arrays[0].dtype, is_backward)


@cache
def _function(adjustments: Adjustments, dtype: DType, is_backward: bool) -> Native | None:
    return native(partial(attention_source, adjustments, dtype, is_backward))


def _heeded(adjustments: Adjustments, bound: Array, keys: Array, *operands: Array) -> list[Array]:
    """Each query's first and last key that may have a weight, if no score is above the bound.

    It is enough to try the bound, since no adjustment changes the order of two scores.
    """
    low, high = (_adjusted(adjustments, score, operands) for score in (-bound, bound))
    least = low.max(-1, keepdims=True)
    is_idle = (high - least < -_UNDERFLOW) & np.isfinite(least)
    first = np.where(is_idle, math.inf, keys).min(-1, keepdims=True)
    return [first, np.where(is_idle, 0, keys).max(-1, keepdims=True)]


def _run(
    function: Native,
    adjustments: Adjustments,
    arrays: Sequence[Array],
    operands: Sequence[Array],
    results: Sequence[Array],
) -> None:
    q, k, v = arrays
    dtype, keys, depth = q.dtype, k.shape[-2], max(q.shape[-1], v.shape[-1])
    dtypes = [dtype if how == "add" else np.dtype(bool) for how, _ in adjustments if how != "scale"]
    operands = [_by_rows(x, own, keys) for x, own in zip(operands, dtypes, strict=True)]
    heeded = [np.zeros(1), np.full(1, keys - 1)]
    if operands and keys < 2**24:  # which a float32 can count
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        bound, numbers = (
            np.broadcast_to(x, shape)
            for x in (dtype.type(LARGEST_SCORE), np.arange(keys, dtype=dtype))
        )
        heeded = [*_fused(_heeded, adjustments, bound, numbers, *operands)]
    stacks = [*(_by_rows(x, dtype) for x in arrays), *(x.astype(np.int64) for x in heeded)]
    stacks += [*operands, *results]
    layouts = tuple([(x.shape[:-1], x.strides[:-1]) for x in stacks])
    table, strides = _offsets(results[0].shape[:-2], layouts)
    sizes = packed(q.shape[-2], keys, q.shape[-1], v.shape[-1], *strides)

    def run(start: int, stop: int) -> None:
        scratch = np.empty(scratch_elements(keys, depth), dtype)
        function([scratch, table, *stacks], sizes, start, stop, 0, 0)

    THREADS.share(run, len(table), len(table) * q.shape[-2] * keys * depth // 2)


def _by_rows(x: Array, dtype: DType, columns: int | None = None) -> Array:
    """With so many adjacent columns of that dtype."""
    x = np.asarray(x, dtype)
    if columns is not None and x.shape[-1:] != (columns,):
        x = np.broadcast_to(x, (*x.shape[:-1], columns))
    return x if x.strides[-1] == x.itemsize else np.ascontiguousarray(x)


@lru_cache(256)
def _offsets(stack: Ints, layouts: tuple[tuple[Ints, Ints], ...]) -> tuple[Array, list[int]]:
    """Of each matrix in each array, and each array's row stride. All are broadcast."""
    strides = np.zeros((len(layouts), len(stack) + 1), np.int64)
    for row, (shape, steps) in zip(strides, layouts, strict=True):
        row[len(row) - len(shape) :] = [
            step * (size > 1) for size, step in zip(shape, steps, strict=True)
        ]
    places = np.indices(stack).reshape(len(stack), math.prod(stack))
    return np.ascontiguousarray((strides[:, :-1] @ places).T), strides[:, -1].tolist()


def _stack_of(*arrays: Array) -> Ints:
    return np.broadcast_shapes(*(x.shape[:-2] for x in arrays))


def _empty_like(x: Array, stack: Ints, columns: int) -> Array:
    """With the heads where `x` has them in memory, so that joining them copies nothing."""
    shape, order = (*stack, x.shape[-2], columns), [*range(len(stack) + 2)]
    if x.shape[:-2] == stack:
        order[:-1] = sorted(order[:-1], key=lambda axis: -abs(x.strides[axis]))
    empty = np.empty([shape[axis] for axis in order], x.dtype)
    return empty.transpose([order.index(axis) for axis in range(len(shape))])
