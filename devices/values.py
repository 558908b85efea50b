"""The values that devices hold: NumPy and CuPy arrays, and SelectedRows of either."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.devices import tree
from oarlock.devices.errors import BadTypeError, BadValueError, whole_number

# A NumPy array, a CuPy array or a traced stand-in. They share a protocol but no static type.
Array = Any

NUMBERS = (bool, int, float, complex)


def array_module(array: Array) -> Any:
    """`cupy` for a CuPy array, else `numpy`. Never imports CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(array, cupy.ndarray) else np


def is_array(value: object) -> bool:
    return isinstance(value, array_module(value).ndarray)


class SelectedRows:
    """Some rows of a tensor with `height` rows. Rows may repeat, in any order; repeats add up."""

    __slots__ = ("height", "rows", "value")

    def __new__(cls, rows: Array = None, value: Array = None, height: int = 0) -> Any:
        for part in (rows, value):
            if hasattr(part, "_trace_selected_rows"):
                return part._trace_selected_rows(rows, value, height)
        return super().__new__(cls)

    def __init__(self, rows: Array, value: Array, height: int) -> None:
        xp = array_module(value)
        self.height = whole_number("height", height, 0)
        self.value = xp.asarray(value)
        ids = xp.asarray(rows)
        if ids.size and ids.dtype.kind not in "iu":
            raise BadTypeError(f"rows must be integers, not {ids.dtype}")
        if ids.ndim != 1 or self.value.shape[:1] != ids.shape:
            raise BadValueError(
                f"rows of shape {ids.shape} need one row of value each, "
                f"but value has shape {self.value.shape}"
            )
        outside = ids[(ids < 0) | (ids >= self.height)]
        if outside.size:
            raise BadValueError(f"row {int(outside[0])} is outside the height {self.height}")
        self.rows = ids.astype(np.int64, copy=False)

    def merged(self) -> "SelectedRows":
        """The same tensor with its rows unique and ascending."""
        rows, slots = array_module(self.value).unique(self.rows, return_inverse=True)
        return SelectedRows(rows, self._added_at(slots, len(rows)), self.height)

    def to_dense(self) -> Array:
        return self._added_at(self.rows, self.height)

    def _added_at(self, slots: Array, count: int) -> Array:
        xp = array_module(self.value)
        total = xp.zeros((count, *self.value.shape[1:]), self.value.dtype)
        xp.add.at(total, slots, self.value)
        return total

    def __repr__(self) -> str:
        return f"SelectedRows(rows={self.rows!r}, value={self.value!r}, height={self.height})"


def map_arrays(function: Callable[[Array], Array], value: Any) -> Any:
    """Apply `function` to every array in a value: itself, a SelectedRows' two, or a tree's."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, SelectedRows):
            converted = SelectedRows.__new__(SelectedRows)  # the rows were checked already
            converted.rows, converted.value = function(leaf.rows), function(leaf.value)
            converted.height = leaf.height
            return converted
        return function(leaf) if is_array(leaf) else leaf

    if type(value) is np.ndarray:
        return function(value)
    leaves, structure = tree.flatten(value)
    return tree.unflatten(structure, map(convert, leaves))


def copied(value: Any) -> Any:
    """A value whose arrays share no memory with the given one's."""
    return map_arrays(lambda array: array.copy(), value)


def read_only(value: Any) -> Any:
    """A value whose NumPy arrays refuse writes. CuPy has no such flag, so its are copied."""

    def protect(array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return array.copy()
        view = array.view()
        view.setflags(write=False)
        return view

    return map_arrays(protect, value)
