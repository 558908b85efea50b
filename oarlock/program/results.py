"""Putting the micro-batches' outputs together into results that the caller owns."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import NUMBERS, SelectedRows, ShapeOnlyArray, copied
from oarlock.devices.driver.call import Replies
from oarlock.devices.transport.edges.arena import own
from oarlock.devices.transport.wire import SMALL_BYTES, Pickled, opened
from oarlock.graph.partition.joins import Join
from oarlock.graph.planning.plans import ResultRef
from oarlock.graph.tracing.recorder import identical
from oarlock.handles.comm.gather import gather_parts
from oarlock.handles.ir.spec import Spec, spec_of


def fetched(replies: Replies, ticket: ResultRef) -> Any:
    """A fetched value. Its arrays are still the channel's, and read-only."""
    value = replies[ticket.rank].values[ticket.position]
    return copied(opened(value)) if type(value) is Pickled else value


def owned(value: Any) -> Any:
    kind = type(value)
    if kind is ndarray:
        return own(value) if value.nbytes > SMALL_BYTES else value.copy()
    if kind is ShapeOnlyArray:
        return Spec(value.shape, value.dtype)
    return copied(value) if kind is SelectedRows else value


def joined(join: Join, values: Sequence[Any], weights: Sequence[int]) -> Any:
    """`weights` are the micro-batches' rows, or for a mean what it is a mean of.

    Where the values' shapes do not allow the join, they are listed.
    """
    if join.how == "once" and all(_same(value, values[0]) for value in values[1:]):
        return owned(values[0])
    if type(values[0]) is ShapeOnlyArray:
        return _joined_spec(join, values)
    if isinstance(values[0], Offsets):
        return values[0] if join.how == "once" else Offsets.joined(values)
    if join.how == "maybe rows":
        lengths = [spec and spec.shape[join.axis] for spec in map(spec_of, values)]
        join = join._replace(how="rows" if lengths == list(weights) else "stack")
    shapes = {_what_must_agree(join, value) for value in values}
    is_sparse = isinstance(values[0], SelectedRows)
    if len(shapes) > 1 or None in shapes or (is_sparse and join.how != "rows"):
        return [owned(value) for value in values]
    match join.how:
        case "rows":
            return gather_parts(*values) if is_sparse else np.concatenate(values, join.axis)
        case "sum":
            return sum(values[1:], owned(values[0]))
        case "mean":
            return _weighted_mean(values, weights)
        case "max" | "min":
            return owned(functools.reduce(np.maximum if join.how == "max" else np.minimum, values))
    return np.stack(values)


def _joined_spec(join: Join, values: Sequence[ShapeOnlyArray]) -> Spec:
    shape = list(values[0].shape)
    if join.how in ("rows", "maybe rows"):
        shape[join.axis] = sum(value.shape[join.axis] for value in values)
    return Spec([len(values), *shape] if join.how == "stack" else shape, values[0].dtype)


def _what_must_agree(join: Join, value: Any) -> tuple[int | None, ...] | None:
    spec = spec_of(value)
    if spec is None:
        return None
    free = join.axis if join.how == "rows" else None
    return spec.height, *(size for axis, size in enumerate(spec.shape) if axis != free)


def _same(a: Any, b: Any) -> bool:
    is_dense = all(isinstance(value, (np.ndarray, np.generic, *NUMBERS)) for value in (a, b))
    return is_dense and identical(a, b)


def _weighted_mean(values: Sequence[Any], weights: Sequence[int]) -> Any:
    total = sum(weights)
    if not total:
        return owned(values[0])
    wide = np.result_type(values[0], np.float64)
    # A mean of nothing is NaN, but weighs nothing.
    terms = [
        np.multiply(v, w / total, dtype=wide) for v, w in zip(values, weights, strict=True) if w
    ]
    return sum(terms[1:], terms[0]).astype(np.result_type(*values))
