"""Cross entropy."""

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.values import Array
from oarlock.handles.ops.creation import arange
from oarlock.handles.ops.embedding import embedding
from oarlock.nn.activations import log_softmax
from oarlock.nn.operands import check_shape, floats, in_dtype, operand, shape_of


def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """`input` has scores, `(rows, classes, ...)`. `target` has labels, or a probability for each.

    The mean is over the labels that are not `ignore_index`, each counted with its class's `weight`.
    """
    if reduction not in ("mean", "sum", "none"):
        raise BadValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if not 0 <= label_smoothing <= 1:
        raise BadValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    dtype, (scores, weight) = floats(input=input, weight=weight)
    target = operand("target", target)
    if not scores.ndim or target.dtype == bool:
        raise BadTypeError(
            "cross_entropy takes a score for each class, and labels or probabilities"
        )
    if target.dtype.kind not in "iu":
        check_shape("a target of probabilities", target, shape_of(scores))
        target = np.moveaxis(target, 1, -1) if target.ndim > 2 else target
    logs = log_softmax(np.moveaxis(scores, 1, -1) if scores.ndim > 2 else scores)
    check_shape("weight", weight, shape_of(logs)[-1:])
    if target.dtype.kind in "iu":
        losses, counts = _of_labels(logs, target, weight, ignore_index, label_smoothing)
    else:
        shares = in_dtype(target, logs.dtype) * (1 - label_smoothing)
        shares = shares + label_smoothing / logs.shape[-1]
        losses, counts = -(_weighted(logs, weight) * shares).sum(-1), None
    if reduction == "mean":
        losses = losses.mean() if counts is None else losses.sum() / counts.sum()
    return in_dtype(losses.sum() if reduction == "sum" else losses, dtype)


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * weight


def _of_labels(
    logs: Array, target: Array, weight: Array | None, ignored: int, smoothing: float
) -> tuple[Array, Array]:
    """Each label's loss, and how much it counts."""
    check_shape("target", target, shape_of(logs)[:-1])
    classes, counts = logs.shape[-1], target != ignored
    labels = embedding(arange(classes), np.where(counts, target, 0))  # a negative one is an error
    own = None if weight is None else weight[labels]
    losses = -_weighted(np.take_along_axis(logs, labels[..., None], -1)[..., 0], own)
    if smoothing:
        losses = losses * (1 - smoothing) - _weighted(logs, weight).mean(-1) * smoothing
    return np.where(counts, losses, 0), _weighted(counts.astype(logs.dtype), own)
