"""Layers and losses, most of them by `ol.nn`."""

import math
from functools import partial
from typing import Any

import numpy as np

from oarlock import nn, random
from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.values import Array
from oarlock.graph.numpy_api.common import along
from oarlock.handles.ir.bind import bind, is_tracing
from oarlock.handles.ops.creation import arange, zeros
from oarlock.handles.ops.elementwise import Identity, StopGradient
from oarlock.handles.ops.embedding import embedding
from oarlock.nn.operands import floats, operand
from oarlock.nn.windows import avg_pool, convolve, max_pool
from oarlock.pytorch.aten.table import aten, promoted

_REDUCTIONS = ("none", "mean", "sum")  # by ATen's numbers


@aten("stop_gradient detach")
def constant(x: Array) -> Array:
    """Unlike `ol.stop_gradient` it copies nothing in a plain call, where nothing writes to it."""
    return bind(StopGradient(), x) if is_tracing() else x


aten("_local_scalar_dense item")(lambda x: constant(x).reshape(())[()])


class UnknownGradient(Identity):
    why: str

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        raise TraceError(self.why)


aten("unknown_gradient")(lambda x, why: bind(UnknownGradient(why), x))


@aten("embedding")
def _embedding(
    table: Array, ids: Array, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Array:
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq")
    rows = embedding(table if sparse else bind(Identity(), table), ids)
    return rows if padding < 0 else np.where((ids == padding)[..., None], constant(rows), rows)


@aten("embedding_bag")
def _embedding_bag(
    table: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Array | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    """The modes are sum, mean and max. The other results are for its own backward op."""
    if mode == 2:
        raise NotImplementedError('mode="max"')
    ids, offsets = operand("ids", ids), operand("offsets", offsets)
    rows = _embedding(table, ids, -1, by_frequency, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    # What belongs to no bag goes to a spare one at the end.
    count = offsets.shape[0] - has_end
    bags: Array = np.searchsorted(offsets, arange(ids.shape[0]), "right") - 1
    bags = bags if padding is None else np.where(ids == padding % table.shape[0], count, bags)
    sums, sizes = zeros((count + 1, table.shape[1]), rows.dtype), zeros((count + 1, 1), int)
    np.add.at(sums, bags, rows)
    np.add.at(sizes, bags, 1)
    return (sums / np.maximum(sizes, 1).astype(sums.dtype) if mode else sums)[:-1], None, None, None


@promoted("native_dropout")
def _dropout(x: Array, rate: float, train: bool | None) -> tuple[Array, Array]:
    """The exported mode has decided, so it also drops within `evaluate`."""
    return random.dropped(x, 0 if train is False else rate)


@aten("scaled_dot_product_attention")
def _attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    return nn.attention(q, k, v, mask=attn_mask, causal=is_causal, scale=scale, dropout=dropout_p)


promoted("softmax _softmax")(lambda x, dim, *_: nn.softmax(x, dim) if x.ndim else x * 0 + 1)
promoted("log_softmax _log_softmax")(lambda x, dim, *_: nn.log_softmax(x, dim) if x.ndim else x * 0)

# Norms

aten("rms_norm")(nn.rms_norm)


@aten("layer_norm")
def _layer_norm(
    x: Array, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Array:
    return nn.layer_norm(x, shape, weight, bias, eps)


@aten("group_norm")
def _group_norm(
    x: Array, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Array:
    x, weight, bias = floats(input=x, weight=weight, bias=bias)[1]
    size = math.prod(x.shape[1:]) // groups
    x = nn.layer_norm(x.reshape(x.shape[0], groups, size), size, eps=eps).reshape(x.shape)
    channels = (..., *[None] * (x.ndim - 2))
    x = x if weight is None else x * weight[channels]
    return x if bias is None else x + bias[channels]


@aten("_native_batch_norm_legit_functional")
def _batch_norm(x: Array, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> Any:
    """The two results that only its own backward op would read are left out."""
    mean, var = (None if one is None else operand("running", one).copy() for one in (mean, var))
    return nn.batch_norm(x, mean, var, weight, bias, *options), None, None, mean, var


@aten("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(x: Array, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> Any:
    return _batch_norm(x, weight, bias, mean, var, False, *options)[:3]


@aten("_native_batch_norm_legit")
def _batch_norm_with_no_statistics(x: Array, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *options)[:3]


# Windows


@aten("convolution")
def _convolution(x: Array, weight: Array, bias: Any, *options: Any) -> Array:
    stride, padding, dilation, transposed, more, groups = options
    more = more if transposed else None
    return convolve(weight.ndim - 2, x, weight, bias, stride, padding, dilation, groups, more)


def _max_pool(
    axes: int,
    x: Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    return max_pool(axes, x, size, stride or None, padding, dilation, ceil_mode)


def _avg_pool(
    axes: int,
    x: Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    return avg_pool(axes, x, size, stride or None, padding, ceil_mode, counts_padding, divisor)


def _adaptive_avg_pool(x: Array, sizes: Any) -> Array:
    """Each axis in turn is multiplied by a matrix of its windows' shares."""
    if all(size == 1 for size in sizes):
        return x.mean(tuple(range(-len(sizes), 0)), keepdims=True)
    for axis, count in enumerate(map(int, sizes), x.ndim - len(sizes)):
        length, edges = int(x.shape[axis]), np.arange(count + 1) * int(x.shape[axis])
        places = np.arange(length)[:, None]
        inside = (edges[:-1] // count <= places) & (places < -(-edges[1:] // count))
        shares = (inside / inside.sum(0)).astype(x.dtype)
        x = x if count == length else np.moveaxis(np.moveaxis(x, axis, -1) @ shares, -1, axis)
    return x


def _adaptive_max_pool(x: Array, sizes: Any) -> Any:
    """The last axis is first, as ties are broken. The places are left out."""
    for axis, count in reversed(list(enumerate(map(int, sizes), x.ndim - len(sizes)))):
        length, parts = x.shape[axis], []
        for i in range(count):
            part = x[along(axis, slice(i * length // count, -(-(i + 1) * length // count)))]
            parts.append(np.take_along_axis(part, part.argmax(axis, keepdims=True), axis))
        x = np.concatenate(parts, axis)
    return x, None


for _axes in (1, 2, 3):
    aten(f"adaptive_max_pool{_axes}d")(_adaptive_max_pool)
    aten(f"max_pool{_axes}d")(partial(_max_pool, _axes))
    aten(f"avg_pool{_axes}d")(partial(_avg_pool, _axes))
    promoted(f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d")(_adaptive_avg_pool)

# Losses


@aten("cross_entropy_loss")
def _cross_entropy(
    x: Array,
    target: Array,
    weight: Array | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return nn.cross_entropy(x, target, weight, reduction=_REDUCTIONS[reduction], **options)


@promoted("binary_cross_entropy")
def _binary_cross_entropy(p: Array, target: Array, weight: Any = None, reduction: int = 1) -> Array:
    """PyTorch bounds its logarithms at -100, and its slope's divisor at 1e-12."""
    fixed = constant(p)
    logs = [np.where(x > 0, np.log(np.where(x > 0, x, 1)), -100) for x in (fixed, 1 - fixed)]
    losses = -target * np.maximum(logs[0], -100) - (1 - target) * np.maximum(logs[1], -100)
    slope = constant((fixed - target) / np.maximum(fixed * (1 - fixed), 1e-12))
    losses = (losses + (p - fixed) * slope) * (1 if weight is None else weight)
    return losses if not reduction else getattr(losses, _REDUCTIONS[reduction])()
