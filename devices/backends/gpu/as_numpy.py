"""Where CuPy would quietly do something else than NumPy, these do as NumPy does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.values import Array, array_module, map_arrays, on_host


def positions(shape: tuple[int, ...], index: Any) -> list[tuple[int, Array]]:
    """Each axis that an index on the host picks from by numbers or a mask, with what it picks."""
    items = [x for x in (index if type(index) is tuple else [index]) if x is not None]
    masks = [x if getattr(x, "dtype", type(x)) == np.dtype(bool) else None for x in items]
    widths = [1 if mask is None else np.ndim(mask) for mask in masks]
    axis, picked = 0, list[tuple[int, Array]]()
    for item, mask, width in zip(items, masks, widths, strict=True):
        if item is Ellipsis:
            axis += len(shape) - sum(widths)
        elif mask is not None:
            picked += enumerate(np.nonzero(mask) if width else (), axis)
        elif type(item) is not slice:
            picked.append((axis, np.asarray(item)))
        axis += width
    return picked


def _downloaded(index: Any) -> tuple[Any, ...]:
    items = index if type(index) is tuple else [index]
    return tuple(item if array_module(item) is np else on_host(item) for item in items)


def within_bounds(x: Array, index: Any) -> Any:
    """The index itself, or NumPy's IndexError, where CuPy would wrap around."""
    np.empty(x.shape, [])[_downloaded(index)]  # whose elements take no memory
    return index


def assign_in_order(x: Array, index: Any, value: Array) -> Array:
    """`x[index] = value`. Of several writes to one element the last stays, and in CuPy any."""
    here = _downloaded(index)
    selected = np.empty(x.shape, [])[here].shape  # which checks the bounds
    picked = positions(x.shape, here)
    if np.ndim(value) and math.prod(selected) > 1 and _repeats(x.shape, picked):
        # All writes to an element get the value of the last.
        grids = np.indices(x.shape, sparse=True)
        places = [np.broadcast_to(grids[axis], x.shape)[here] for axis in range(x.ndim)]
        backwards = np.ravel_multi_index(places, x.shape).ravel()[::-1]
        _, firsts, groups = np.unique(backwards, return_index=True, return_inverse=True)
        lasts = len(backwards) - 1 - firsts[groups[::-1]]
        xp = array_module(x)
        spread = xp.broadcast_to(value, np.broadcast_shapes(value.shape, selected))
        value = spread.take(xp.asarray(lasts)).reshape(selected)
    x[index] = value
    return x


def _repeats(shape: tuple[int, ...], picked: list[tuple[int, Array]]) -> bool:
    if not picked:
        return False
    numbers = [np.asarray(chosen, np.intp) for _, chosen in picked]
    places = np.ravel_multi_index(numbers, [shape[axis] for axis, _ in picked], mode="wrap")
    return len(np.unique(places)) < np.size(places)


def in_host_memory(compute: Callable[..., Any], *args: Any) -> Any:
    """`compute(np, *args)`, since CuPy heeds no `np.errstate`."""
    results = compute(np, *(map_arrays(on_host, arg) for arg in args))
    return tree.map_leaves(lambda x: np.asarray(x) if isinstance(x, np.generic) else x, results)
