"""np.pad, one axis after another."""

from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import along, array, cast, is_traced, traces
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.sizes import hint
from oarlock.handles.ops.creation import Full

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
_COPYING = ("edge", "reflect", "symmetric", "wrap")


@traces(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    a = cast(array, None)
    is_known = mode in ("constant", "empty", *_COPYING, *_STATISTICS)
    if not is_known or is_traced(pad_width) or (mode in _STATISTICS and a.dtype.kind != "f"):
        return NotImplemented
    if isinstance(pad_width, dict):
        given = {axis % a.ndim: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(a.ndim)]
    widths = np.broadcast_to(pad_width, (a.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must be whole numbers from 0 up, not {widths.tolist()}")
    fills = np.broadcast_to(constant_values, (a.ndim, 2))
    for axis, (before, after) in enumerate(widths.tolist()):
        if not before and not after:
            continue
        repeats = mode in ("reflect", "symmetric", "wrap")
        if repeats and hint(a.spec.shape[axis]) is None:
            return NotImplemented
        if repeats and max(before, after) >= a.shape[axis]:
            a = a[along(axis, np.pad(np.arange(a.shape[axis]), (before, after), mode))]
        else:
            first = _margin(a, axis, before, mode, fills[axis, 0], is_first=True)
            last = _margin(a, axis, after, mode, fills[axis, 1], is_first=False)
            a = np.concatenate([first, a, last], axis)
    return a.copy()


def _margin(a: Any, axis: int, width: int, mode: str, fill: Any, is_first: bool) -> Any:
    if mode in ("reflect", "symmetric"):
        skipped = int(mode == "reflect")
        outwards = a if is_first else np.flip(a, axis)
        part = outwards[along(axis, slice(skipped, skipped + width))]
        return np.flip(part, axis) if is_first else part
    if mode == "wrap":
        return a[along(axis, slice(a.shape[axis] - width, None) if is_first else slice(width))]
    if mode == "edge":
        fill = a[along(axis, slice(1) if is_first else slice(-1, None))]
    elif mode in _STATISTICS:
        fill = _STATISTICS[mode](a, axis, keepdims=True)
    shape = (*a.spec.shape[:axis], width, *a.spec.shape[axis + 1 :])
    return bind(Full(shape, a.dtype), array(fill) if is_traced(fill) else fill.item())
