"""Which NumPy calls treat each row of a ragged argument by itself, and so keep its lod.

The call decides, and never the result's shape, which may match the rows by chance.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.values import Array
from oarlock.handles.ir.sizes import as_dim, hint


@dataclass(frozen=True)
class Ragged(tree.Leaf):
    """In a call's arguments: a LoDTensor's data."""

    data: Array

    @property
    def ndim(self) -> int:
        return int(self.data.ndim)


def _ndim(value: Any) -> int:
    return int(value.ndim if hasattr(value, "ndim") else np.ndim(value))


def _broadcasts_along_rows(*args: Any, **options: Any) -> bool:
    operands = [*args, *options.values()]
    ndims = {x.ndim for x in operands if isinstance(x, Ragged)}
    return len(ndims) == 1 and max(map(_ndim, operands)) in ndims


def _is_product_of_rows(a: Any, b: Any, *_: Any, **__: Any) -> bool:
    if not isinstance(a, Ragged) or a.ndim < 2:
        return False
    return not isinstance(b, Ragged) and _ndim(b) <= a.ndim


def _is_matmul_of_rows(a: Any, b: Any, **_: Any) -> bool:
    is_stacked = max(_ndim(a), _ndim(b)) > 2 and _broadcasts_along_rows(a, b)
    return is_stacked or _is_product_of_rows(a, b)


def _is_tensordot_of_rows(a: Any, b: Any, axes: Any = 2) -> bool:
    ours = axes[0] if isinstance(axes, tuple | list) else range(-axes, 0)
    return isinstance(a, Ragged) and not isinstance(b, Ragged) and _spares_rows(ours, a.ndim)


def _is_einsum_of_rows(subscripts: Any, *operands: Any, **_: Any) -> bool:
    given, _arrow, wanted = str(subscripts).replace(" ", "").partition("->")
    terms = zip(given.split(","), operands, strict=False)
    return bool(wanted) and all(t[:1] == wanted[0] for t, x in terms if isinstance(x, Ragged))


def _is_reshape_of_rows(a: Ragged, shape: Any = None, *_: Any, **options: Any) -> bool:
    shape = options.get("newshape", shape)
    first, *rest = [*map(as_dim, shape if isinstance(shape, tuple | list) else [shape])] or [1]
    rows, *row = map(as_dim, a.data.shape)
    may_be_rows = first == -1 or hint(first) is None  # the second, of another LoDTensor
    return bool(first == rows or (may_be_rows and hint(math.prod(rest) - math.prod(row)) == 0))


def _is_tile_of_rows(a: Ragged, reps: Any) -> bool:
    counts = np.ravel(reps)
    return len(counts) < a.ndim or (len(counts) == a.ndim and counts[0] == 1)


def _spares_rows(axes: Any, ndim: int) -> bool:
    return axes is not None and all(int(axis) % ndim for axis in np.atleast_1d(axes))


def _along(*names: str, new_axes: bool = False) -> Callable[..., bool]:
    """For a function whose arguments of these names are the axes that it works along."""

    def rule(function: Any, *args: Any, **options: Any) -> bool:
        call = _signature(function).bind(*args, **options)
        call.apply_defaults()
        ndim = next(x.ndim for x in tree.flatten((args, options))[0] if isinstance(x, Ragged))
        axes = [call.arguments[name] for name in names]
        return all(_spares_rows(x, ndim + new_axes * np.size(x)) for x in axes)

    return rule


_signature = functools.cache(inspect.signature)

_ELEMENTWISE = (
    *(np.where, np.clip, np.round, np.around, np.nan_to_num, np.isclose, np.real, np.imag),
    *(np.astype, np.copy, np.zeros_like, np.ones_like, np.full_like, np.empty_like),
    *(np.angle, np.sinc, np.fix, np.isposinf, np.isneginf),
)
_RULES: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys(_ELEMENTWISE, _broadcasts_along_rows),
    np.where: lambda *args: len(args) == 3 and _broadcasts_along_rows(*args),
    np.dot: _is_product_of_rows,
    np.inner: _is_product_of_rows,
    np.tensordot: _is_tensordot_of_rows,
    np.einsum: _is_einsum_of_rows,
    np.reshape: _is_reshape_of_rows,
    np.concatenate: lambda xs, axis=0, **_: _spares_rows(axis, _ndim(xs[0])),
    np.hstack: lambda xs, **_: _ndim(xs[0]) > 1,
    np.tile: _is_tile_of_rows,
    np.pad: lambda a, pad_width, *_, **__: not np.broadcast_to(pad_width, (a.ndim, 2))[0].any(),
    np.matrix_transpose: lambda a: a.ndim > 2,
    np.column_stack: lambda xs: True,
    np.transpose: lambda a, axes=None: axes is not None and axes[0] % a.ndim == 0,
    np.take: lambda a, _, axis=None, **__: isinstance(a, Ragged) and _spares_rows(axis, a.ndim),
}
_AXES = {
    np.stack: _along("axis", new_axes=True),
    np.expand_dims: _along("axis", new_axes=True),
    np.swapaxes: _along("axis1", "axis2"),
    np.moveaxis: _along("source", "destination"),
    **dict.fromkeys(
        (
            *(np.sum, np.prod, np.mean, np.std, np.var, np.average, np.median, np.linalg.norm),
            *(np.max, np.min, np.amax, np.amin, np.ptp, np.argmax, np.argmin, np.count_nonzero),
            *(np.any, np.all, np.cumsum, np.cumprod, np.diff, np.sort, np.argsort, np.flip),
            *(np.roll, np.repeat, np.split, np.array_split, np.squeeze, np.take_along_axis),
            *(np.nansum, np.nanprod, np.nanmean, np.nanstd, np.nanvar, np.nanmax, np.nanmin),
            *(np.nanmedian, np.partition, np.argpartition, np.cumulative_sum, np.cumulative_prod),
            *(np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft, np.linalg.vector_norm),
        ),
        _along("axis"),
    ),
}


def keeps_rows(function: Any, args: Sequence[Any], options: dict[str, Any]) -> bool:
    if function in _AXES:
        return _AXES[function](function, *args, **options)
    return function in _RULES and _RULES[function](*args, **options)


def ufunc_keeps_rows(
    ufunc: np.ufunc, method: str, args: Sequence[Any], options: dict[str, Any]
) -> bool:
    if method in ("reduce", "accumulate"):
        return _spares_rows(options.get("axis", 0), _ndim(args[0]))
    if method != "__call__":
        return False
    if ufunc is np.matmul:
        return _is_matmul_of_rows(*args)
    if ufunc is np.vecdot:
        return _broadcasts_along_rows(*args) and max(map(_ndim, args)) > 1 and not options
    return ufunc.signature is None and _broadcasts_along_rows(*args)


def index_keeps_rows(items: Sequence[Any], ndim: int) -> bool:
    first, *others = items or [Ellipsis]
    if first is Ellipsis:
        leads = sum(item is not None for item in others) < ndim
    else:
        leads = isinstance(first, slice) and first == slice(None)
    # Arrays that stand apart in an index move their axes to the front.
    picks = [i for i, item in enumerate(items) if type(item) not in (slice, type(None), type(...))]
    return leads and (not picks or picks[-1] - picks[0] == len(picks) - 1 or _all_plain(items))


def _all_plain(items: Sequence[Any]) -> bool:
    return not any(isinstance(item, list) or getattr(item, "ndim", 0) for item in items)
