"""Ops that make, rearrange and index tensors. An exported graph writes nothing in place."""

import itertools
import math
import operator
import sys
from typing import Any

import numpy as np

from oarlock import random
from oarlock.devices.base.values import Array
from oarlock.graph.numpy_api.common import along
from oarlock.graph.tracing.traced import is_size
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.sizes import as_dim
from oarlock.handles.ops.creation import Full, arange, as_shape
from oarlock.handles.ops.embedding import CheckedRows, embedding
from oarlock.nn.operands import in_dtype, operand
from oarlock.pytorch.aten.table import aten, makes, promoted

# Making


@makes("full")
def _full(size: Any, fill: Any = 0, *, dtype: Any) -> Array:
    if size == [] and type(fill) in (bool, int, float):
        return dtype.type(fill)  # which the compiler knows for a constant
    return bind(Full(as_shape(size), dtype), fill)


makes("scalar_tensor")(lambda number, dtype: _full([], number, dtype=dtype))
makes("empty empty_strided empty_permuted")(lambda size, *_, dtype: _full(size, dtype=dtype))
makes("full_like fill")(lambda x, fill, dtype: _full(list(x.shape), fill, dtype=dtype))


@makes("arange")
def _arange(*bounds: Any, dtype: Any) -> Array:
    start, stop, step = (*(0, *bounds)[-max(len(bounds), 2) :], 1)[:3]
    if all(map(is_size, (start, stop, step))):
        count = -((start - stop) // step)
    else:
        count = math.ceil((float(stop) - float(start)) / float(step))
    numbers = arange(count)
    numbers = numbers if type(step) is int and step == 1 else numbers * step
    return numbers if type(start) is int and start == 0 else numbers + start


def _drawn_in(dtype: Any) -> Any:
    return dtype if dtype == np.float64 else np.float32


makes("rand")(lambda size, dtype: random.uniform(size, _drawn_in(dtype)))
makes("randn")(lambda size, dtype: random.normal(size, _drawn_in(dtype)))
makes("rand_like")(lambda x, dtype: random.uniform(x.shape, _drawn_in(dtype)))
makes("randn_like")(lambda x, dtype: random.normal(x.shape, _drawn_in(dtype)))
makes("randperm")(lambda n, dtype: np.argsort(random.uniform(n)))
aten("bernoulli")(lambda x, p=None: random.uniform(x.shape, np.float32) < (x if p is None else p))
aten("uniform")(lambda x, low=0, high=1: random.uniform(x.shape) * (high - low) + low)
aten("exponential")(lambda x, lambd=1: -np.log1p(-random.uniform(x.shape)) / lambd)
aten("normal_functional")(lambda x, mean=0, std=1: random.normal(x.shape) * std + mean)


@makes("randint")
def _randint(*args: Any, dtype: Any) -> Array:
    low, high, size = (0, *args)[-3:]
    return np.floor(random.uniform(size) * (high - low)) + low


makes("randint_like")(lambda x, *bounds, dtype: _randint(*bounds, x.shape, dtype=dtype))
aten("tril_indices")(lambda n, m, offset=0: np.stack(np.tril_indices(int(n), int(offset), int(m))))
aten("triu_indices")(lambda n, m, offset=0: np.stack(np.triu_indices(int(n), int(offset), int(m))))

# Rearranging

aten("alias clone lift_fresh_copy")(lambda x: x)
aten("sym_size")(lambda x, dim: x.shape[dim])
aten("sym_numel")(lambda x: x.size)
aten("permute")(lambda x, dims: x.transpose(dims) if dims else x)
aten("unsqueeze")(lambda x, dim: np.expand_dims(x, dim))
aten("select")(lambda x, dim, index: x[along(dim % x.ndim, index)])
aten("flip")(lambda x, dims: np.flip(x, tuple(dims)) if x.ndim else x)
aten("roll")(lambda x, shifts, dims=(): np.roll(x, shifts, tuple(dims) or None))
aten("diagonal")(lambda x, offset=0, dim1=0, dim2=1: np.diagonal(x, offset, dim1, dim2))
aten("copy")(lambda x, source: np.broadcast_to(operand("src", source), x.shape))
promoted("stack")(lambda tensors, dim=0: np.stack([operand("x", x) for x in tensors], dim))


@aten("view _unsafe_view")
def _view(x: Array, size: Any) -> Array:
    if not isinstance(size, list):
        raise NotImplementedError("another dtype")
    return x.reshape(size)


@aten("expand")
def _expand(x: Array, size: Any, implicit: bool = False) -> Array:
    given = [*[1] * (len(size) - x.ndim), *x.shape]
    pairs = zip(given, size, strict=True)
    return np.broadcast_to(x, [old if type(new) is int and new < 0 else new for old, new in pairs])


@aten("squeeze")
def _squeeze(x: Array, dim: Any = None) -> Array:
    axes = range(x.ndim) if dim is None or not x.ndim else dim if isinstance(dim, list) else [dim]
    return x.squeeze(tuple(axis for axis in axes if x.shape[axis] == 1))


@aten("repeat")
def _repeat(x: Array, repeats: Any) -> Array:
    """By broadcasting, since `np.tile` would pin a count that is the batch's rows."""
    pairs = list(zip(repeats, [*[1] * (len(repeats) - x.ndim), *x.shape], strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    copies = np.broadcast_to(spread, [*itertools.chain(*pairs)])
    return copies.reshape([count * size for count, size in pairs])


@promoted("cat")
def _cat(tensors: list[Array], dim: int = 0) -> Array:
    """An empty vector goes with any shape."""
    kept = [x for x in tensors if not (x.ndim == 1 and type(x.size) is int and not x.size)]
    return np.concatenate(kept, dim) if len(kept) > 1 else (kept or tensors)[0]


def _run(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    end = None if type(end) is int and end >= sys.maxsize else end
    start = None if type(start) is int and start == 0 else start
    return along(dim % x.ndim, slice(start, end, None if step == 1 else step))


aten("slice")(lambda x, *args, **kwargs: x[_run(x, *args, **kwargs)])


@aten("split_with_sizes")
def _split(x: Array, sizes: Any, dim: int = 0) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[_run(x, dim, *pair)] for pair in ends]


@aten("unfold")
def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    dim %= x.ndim
    places = arange((x.shape[dim] - size) // step + 1)[:, None] * step + arange(size)
    return np.moveaxis(x[along(dim, places)], dim + 1, -1)


@aten("constant_pad_nd")
def _pad(x: Array, pad: Any, value: Any = 0) -> Array:
    """From the last axis backwards. A negative width crops."""
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        x = x[_run(x, axis, max(-before, 0), x.shape[axis] + after if after < 0 else None)]
        first, last = (
            [_full([*x.shape[:axis], width, *x.shape[axis + 1 :]], value, dtype=x.dtype)]
            if width > 0
            else []
            for width in (before, after)
        )
        x = _cat([*first, x, *last], axis)
    return x


# Reading by index


def _index(indices: list[Array | None]) -> tuple[Any, ...]:
    is_mask = (index is not None and index.dtype == np.uint8 for index in indices)
    return tuple(
        slice(None) if index is None else index != 0 if masks else index
        for index, masks in zip(indices, is_mask, strict=True)
    )


def _grid(index: Array, dim: int) -> tuple[Array, ...]:
    """Unlike NumPy's, PyTorch's index may be shorter than its tensor, and is not broadcast."""
    return tuple(
        index
        if axis == dim % index.ndim
        else arange(size)[(..., *[None] * (index.ndim - 1 - axis))]
        for axis, size in enumerate(index.shape)
    )


aten("index _unsafe_index")(lambda x, indices: x[_index(indices)])
aten("masked_select")(lambda x, mask: operator.getitem(*np.broadcast_arrays(x, mask)))
aten("nonzero")(lambda x: np.argwhere(x))


def _checked(index: Array, x: Array, dim: int) -> Array:
    """Unlike in brackets, PyTorch takes no negative index here."""
    return bind(CheckedRows(as_dim(x.shape[dim]), False), np.atleast_1d(index))


@aten("gather")
def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    x = np.atleast_1d(x)
    return x[_grid(_checked(index, x, dim), dim)].reshape(index.shape)


@aten("index_select")
def _index_select(x: Array, dim: int, index: Array) -> Array:
    return x[along(dim % x.ndim, _checked(index, x, dim))] if x.ndim else x


@aten("one_hot")
def _one_hot(labels: Array, num_classes: int = -1) -> Array:
    if num_classes < 0:
        raise NotImplementedError("no num_classes")
    classes = arange(num_classes)
    return embedding(classes, labels)[..., None] == classes  # which checks the labels


@aten("sort")
def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    if descending:  # equal values stay in order
        places = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, stable=True), dim)
    else:
        places = np.argsort(x, dim, stable=True)
    return np.take_along_axis(x, places, dim), places


@aten("topk")
def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    places = _sort(x, dim, largest)[1][_run(x, dim, 0, k)]
    return np.take_along_axis(x, places, dim), places


@aten("searchsorted")
def _searchsorted(
    edges: Array, x: Array, out_int32: bool = False, right: bool = False, **options: Any
) -> Array:
    if edges.ndim != 1 or options.get("sorter") is not None:
        raise NotImplementedError("several sequences, or a sorter")
    return np.searchsorted(edges, x, options.get("side") or ("right" if right else "left"))


aten("bucketize")(lambda x, edges, **options: _searchsorted(operand("edges", edges), x, **options))

# Writing by index


def _with(x: Array, index: Any, values: Any, ufunc: Any = None) -> Array:
    x = x.copy()
    if ufunc is None:
        x[index] = values
    else:
        ufunc.at(x, index, values)
    return x


aten("select_scatter")(lambda x, new, dim, index: _with(x, along(dim % x.ndim, index), new))
aten("slice_scatter")(lambda x, new, *args, **kwargs: _with(x, _run(x, *args, **kwargs), new))
aten("masked_scatter")(lambda x, mask, new: _masked_scatter(x, np.broadcast_to(mask, x.shape), new))


def _masked_scatter(x: Array, mask: Array, new: Array) -> Array:
    return _with(x, mask, new.reshape(-1)[np.cumsum(mask[mask]) - 1])


@aten("index_put _unsafe_index_put")
def _index_put(x: Array, indices: Any, values: Array, accumulate: bool = False) -> Array:
    return _with(x, _index(indices), in_dtype(values, x.dtype), np.add if accumulate else None)


_COMBINED_BY: dict[Any, Any] = {
    None: None,
    **dict.fromkeys(("add", "sum", "mean"), np.add),
    **dict.fromkeys(("multiply", "prod"), np.multiply),
    "amax": np.maximum,
    "amin": np.minimum,
}


@aten("scatter")
def _scatter(x: Array, dim: int, index: Array, new: Any, reduce: str | None = None) -> Array:
    new = new[tuple(map(slice, index.shape))] if getattr(new, "ndim", 0) else new
    return _with(x, _grid(_checked(index, x, dim), dim), new, _COMBINED_BY[reduce])


aten("scatter_add")(lambda x, dim, index, new: _scatter(x, dim, index, new, "add"))


@aten("scatter_reduce")
def _scatter_reduce(
    x: Array, dim: int, index: Array, new: Array, reduce: str, include_self: bool = True
) -> Array:
    if not include_self:
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
        least, most = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        x = _scatter(x, dim, index, {"prod": 1, "amax": least, "amin": most}.get(reduce, 0))
    total = _scatter(x, dim, index, new, reduce)
    if reduce != "mean":
        return total
    counts = _scatter(np.full_like(x, include_self), dim, index, 1, "add")
    return total / np.maximum(counts, 1) if x.dtype.kind == "f" else total // np.maximum(counts, 1)
