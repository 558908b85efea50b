"""Joining and splitting."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.graph.numpy_api.common import along, array, cast, flat_unless, one_axis, traces
from oarlock.graph.tracing.traced import TracedSize
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.sizes import Dim, as_dim, describe, may_equal, same
from oarlock.handles.ops.shapes import Concatenate


@traces(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [flat_unless(axis, cast(a, dtype)) for a in arrays]
    return bind(Concatenate(parts[0][1]), *(part for part, _ in parts))


@traces(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    first, *others = parts = [array(a) for a in arrays]
    for part in others:
        if part.ndim != first.ndim or not all(map(may_equal, part.spec.shape, first.spec.shape)):
            shapes = f"{describe(first.spec.shape)} and {describe(part.spec.shape)}"
            raise ValueError(f"cannot stack shapes {shapes}")
    return _concatenate([np.expand_dims(part, axis) for part in parts], axis, dtype=dtype)


def _stacked(ndim: int, axis: int, tup: Any, *, dtype: Any = None) -> Any:
    parts = [getattr(np, f"atleast_{ndim}d")(array(a)) for a in tup]
    return _concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype)


traces(np.vstack)(partial(_stacked, 2, 0))
traces(np.hstack)(partial(_stacked, 1, 1))
traces(np.dstack)(partial(_stacked, 3, 2))


@traces(np.block)
def _block(arrays: Any) -> Any:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    def joined(x: Any) -> Any:
        if isinstance(x, list):
            return _concatenate(list(map(joined, x)), -depth(x))
        return array(x)[(*[None] * (ndim - np.ndim(x)), ...)]

    ndim = max(depth(arrays), *map(np.ndim, tree.flatten(arrays)[0]))
    return joined(arrays).copy()


@traces(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return _concatenate([a if a.ndim > 1 else a.reshape(a.size, 1) for a in map(array, tup)], 1)


traces(np.append)(lambda arr, values, axis=None: _concatenate([arr, values], axis))


def _split(must_be_even: bool, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = one_axis(axis, ary.ndim)
    size = ary.spec.shape[axis]
    cuts: Sequence[Dim]
    if isinstance(indices_or_sections, TracedSize) or np.ndim(indices_or_sections) == 0:
        count = operator.index(indices_or_sections)
        if count <= 0 or (must_be_even and not same(size % count, 0)):
            raise ValueError(f"cannot split a size of {describe(size)} into {count} equal parts")
        longer = 0 if must_be_even else size % count
        cuts = [i * (size // count) + min(i, longer) for i in range(1, count)]
    else:
        cuts = [as_dim(cut) for cut in indices_or_sections]
    return [ary[along(axis, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]


traces(np.split)(partial(_split, True))
traces(np.array_split)(partial(_split, False))
traces(np.vsplit)(partial(_split, True))
traces(np.hsplit)(
    lambda ary, indices_or_sections: _split(True, ary, indices_or_sections, min(1, ary.ndim - 1))
)
traces(np.dsplit)(partial(_split, True, axis=2))
traces(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))
