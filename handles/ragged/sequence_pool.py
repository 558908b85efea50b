"""One row for each sequence of a LoDTensor's last level."""

from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import Array, array_module, put_rows, reduce_runs, take_rows
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.layout import Partitioning, Proposal, by_levels, levels_of
from oarlock.handles.ir.op_handle import Emitter, Primitive
from oarlock.handles.ir.sizes import Dim, data_size
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ragged.lod_tensor import LoDTensor, checked_lod
from oarlock.handles.ragged.offsets import coarse_offsets, depth_of

_HOWS = ("sum", "mean", "max", "first", "last")


def _pooled_dtype(dtype: np.dtype[Any], how: str) -> np.dtype[Any]:
    """As NumPy's reductions have it."""
    return getattr(np.ones(1, dtype), how)().dtype if how in ("sum", "mean") else dtype


def _picked(level: Array, how: str) -> tuple[Array, Array]:
    """The sequences that have rows, and the first or last row of each."""
    filled = np.flatnonzero(np.diff(level))
    return filled, level[filled] if how == "first" else level[filled + 1] - 1


def _placed(rows: Array, places: Array, count: int) -> Array:
    """`count` rows, of which those not given are zeros."""
    if len(places) == count:
        return rows
    xp = array_module(rows)
    result = xp.zeros((count, *rows.shape[1:]), rows.dtype)
    put_rows(result, places, rows)
    return result


def _divided(rows: Array, lengths: Array) -> Array:
    divisors = np.maximum(lengths, 1).astype(np.result_type(rows.dtype, np.float32))
    return rows / array_module(rows).asarray(divisors.reshape(-1, *[1] * (rows.ndim - 1)))


def pool(data: Array, offsets: Offsets, how: str) -> Array:
    level = offsets.fitted(len(data)).levels[-1]
    filled, picked = _picked(level, how)
    dtype, lengths = _pooled_dtype(data.dtype, how), np.diff(level)[filled]
    if how in ("first", "last"):
        rows = take_rows(data, picked)
    elif how == "mean":
        wide = data.astype(np.result_type(dtype, np.float32), copy=False)
        rows = _divided(reduce_runs("add", wide, lengths), lengths).astype(dtype, copy=False)
    else:
        name = "add" if how == "sum" else "maximum"
        rows = reduce_runs(name, data.astype(dtype, copy=False), lengths)
    return _placed(rows, filled, len(level) - 1)


def unpool(g: Array, offsets: Offsets, how: str) -> Array:
    """The transpose of a linear `pool`."""
    level = offsets.levels[-1]
    if how in ("first", "last"):
        filled, picked = _picked(level, how)
        return _placed(take_rows(g, filled), picked, offsets.rows)
    lengths = np.diff(level)
    if len(g) != len(lengths):
        raise BadValueError(f"{len(g)} rows cannot be repeated by {len(lengths)} lengths")
    rows = _divided(g, lengths).astype(g.dtype, copy=False) if how == "mean" else g
    return take_rows(rows, np.repeat(np.arange(len(lengths)), lengths))


class SequencePool(Primitive):
    how: str
    allocates_output = True

    def run(self, *values: Any) -> Array:
        return pool(values[0], values[1], self.how)

    def infer(self, *specs: Spec) -> Spec:
        data, offsets = specs
        count = offsets.shape[0] if offsets.depth == 1 else data_size()
        return Spec((count, *data.shape[1:]), _pooled_dtype(data.dtype, self.how))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(pool, *args, how=self.how)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        levels = levels_of(self.inputs[1])
        return by_levels(proposal, [levels[-1:], levels], [levels[-2:-1]])

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        data, offsets = args
        rows = data.spec.shape[0]
        if self.how != "max":
            return bind(Unpool(self.how, rows), g, offsets)
        # Equal maxima share the gradient, as those of np.max do.
        winners = (data == bind(Unpool("sum", rows), out, offsets)).astype(g.dtype)
        shares = g / np.maximum(bind(SequencePool("sum"), winners, offsets), 1)
        return winners * bind(Unpool("sum", rows), shares, offsets)


class Unpool(Primitive):
    how: str
    rows: Dim
    allocates_output = True

    def infer(self, *specs: Spec) -> Spec:
        return specs[0].with_shape((self.rows, *specs[0].shape[1:]))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(unpool, *args, how=self.how)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        levels = levels_of(self.inputs[1])
        return by_levels(proposal, [levels[-2:-1], levels], [levels[-1:]])

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return bind(SequencePool(self.how), g, args[1])


def sequence_pool(x: LoDTensor, how: str) -> Any:
    """The "sum", "mean", "max", "first" or "last" row of each sequence; zeros for an empty one.

    It pools the last level. The result is an array, or a LoDTensor with the levels above.
    """
    depth = depth_of(checked_lod("sequence_pool", x).offsets)
    if not isinstance(how, str) or how not in _HOWS:
        raise BadValueError(f"how must be one of {', '.join(_HOWS)}, not {how!r}")
    pooled = bind(SequencePool(how), x.data, x.offsets)
    return pooled if depth == 1 else LoDTensor.of(pooled, coarse_offsets(x.offsets, depth - 1))
