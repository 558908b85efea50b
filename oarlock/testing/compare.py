"""Comparing two results, with a message that says where they differ."""

from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import SelectedRows, numbers_of
from oarlock.handles.ir.spec import spec_of

_TOLERANCES = {2: 1e-2, 4: 1e-4}  # by the bytes of a float


def difference(
    actual: Any, expected: Any, rtol: float | None, root: str = "result", floor: float = 0
) -> str | None:
    """None if the two trees agree in structure, shapes and dtypes, and in values up to rounding.

    That is relative to each array's largest value, or to `floor` if that is more.
    """
    (ours, structure), (theirs, wanted) = tree.flatten(actual), tree.flatten(expected)
    if structure != wanted:
        return f"{root} has the parts {tree.paths(structure)}, not {tree.paths(wanted)}"
    for path, a, b in zip(tree.paths(structure, root), ours, theirs, strict=True):
        if problem := _leaf_difference(a, b, rtol, floor):
            return f"{path} {problem}"
    return None


def largest(value: Any) -> float:
    """The greatest finite magnitude in a tree."""
    leaves = (numbers_of(leaf) for leaf in tree.flatten(value)[0])
    arrays = (x for x in leaves if isinstance(x, np.ndarray) and x.dtype.kind in "fc")
    return max((float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in arrays), default=0)


def _leaf_difference(actual: Any, expected: Any, rtol: float | None, floor: float) -> str | None:
    if isinstance(actual, SelectedRows) and isinstance(expected, SelectedRows):
        ours, theirs = (
            {"height": x.height, "rows": x.rows, "value": x.value}
            for x in (actual.merged(), expected.merged())
        )
        return difference(ours, theirs, rtol, "", floor)
    if isinstance(expected, Offsets) or spec_of(expected) is None or spec_of(actual) is None:
        if isinstance(actual, Offsets) and isinstance(expected, Offsets):
            actual, expected = ([level.tolist() for level in x.levels] for x in (actual, expected))
        is_same = type(actual) is type(expected) and bool(np.all(actual == expected))
        return None if is_same else f"is {actual!r}, not {expected!r}"
    a, b = np.asarray(actual), np.asarray(expected)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return f"is {a.dtype} of shape {a.shape}, not {b.dtype} of shape {b.shape}"
    if b.dtype.kind in "fc":
        rtol = _TOLERANCES.get(b.real.itemsize, 1e-9) if rtol is None else rtol
        # Rounding grows with the terms of a sum, which may be far larger than one that cancels.
        scale = max(largest(b), floor)
        wrong = ~np.isclose(a, b, rtol, rtol * scale, equal_nan=True)
    else:
        wrong = a != b
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist()) if a.ndim else ()
    where = f" at {at}, and differs in {wrong.sum()} of {wrong.size} places" if at else ""
    return f"is {a[at]}, not {b[at]}{where}"
