"""How a kernel is launched on arrays of given shapes and strides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.graph.kernels.formula import Extent, Formula
from oarlock.graph.kernels.source import THREADS

Ints = tuple[int, ...]

_MOST_BLOCKS = 2**31 - 1, 2**16 - 1  # along CUDA's x and y
_WARP, _COLUMNS_A_THREAD = 32, 4
_LONGEST_REDUCED = 1 << 17  # one block takes a whole row, where CuPy would use many


class Geometry(NamedTuple):
    grid: Ints
    block: Ints
    sizes: tuple[np.int64, ...]  # the kernel's first arguments: the domain's, and then strides
    shapes: tuple[Ints, ...]  # of its results


def geometry(formula: Formula, layouts: Sequence[tuple[Ints, Ints]]) -> Geometry | None:
    """From each load's shape and strides. None unless the kernel is sure to suit them."""
    sizes: dict[int, dict[int, int]] = {}  # by value and by the domain's axis, those that are not 1
    strides = []
    for (i, load), (shape, steps) in zip(formula.loads.items(), layouts, strict=True):
        if len(shape) != len(load.axes) or 0 in shape:
            return None
        sizes[i] = {}
        for axis, size, step in zip(load.axes, shape, steps, strict=True):
            if size != 1:
                if axis is None or step % load.dtype.itemsize:
                    return None
                sizes[i][axis] = size
            if axis is not None:
                strides.append(0 if size == 1 else step // load.dtype.itemsize)
    domain = _domain(formula, sizes)
    if domain is None:
        return None

    *leading, columns = domain or (1,)
    rows, reduces = math.prod(leading), any(s.call.reduces for s in formula.steps.values())
    # It depends on the columns alone, so a row's sum is the same in a batch of any size.
    wanted = max(min(columns, _WARP), columns // _COLUMNS_A_THREAD)
    across = min(1 << (wanted - 1).bit_length(), THREADS)
    down = THREADS // across
    parts = 1 if reduces else min(-(-columns // (across * _COLUMNS_A_THREAD)), _MOST_BLOCKS[1])
    grid = -(-rows // down), parts
    if grid[0] > _MOST_BLOCKS[0] or (reduces and columns > _LONGEST_REDUCED):
        return None
    numbers = tuple(map(np.int64, (rows, columns, *leading[1:], *strides)))
    shapes = tuple(formula.steps[i].extent.of(domain) for i in formula.results)
    return Geometry(grid, (across, down), numbers, shapes)


def _domain(formula: Formula, sizes: dict[int, dict[int, int]]) -> Ints | None:
    """None if the loads do not broadcast, or if NumPy would give a step another shape.

    Types cannot rule that out where the data decides a size, which may turn out to be 1.
    """
    whole = {axis: size for own in sizes.values() for axis, size in own.items()}
    if any(not own.items() <= whole.items() for own in sizes.values()):
        return None
    of_rows = {axis: size for axis, size in whole.items() if axis != formula.ndim - 1}
    for i, step in formula.steps.items():
        read = {axis: size for j in step.reads for axis, size in sizes.get(j, {}).items()}
        sizes[i] = whole if step.extent is Extent.ALL else of_rows
        if read != (whole if step.call.reduces else sizes[i]) and step.call.function != "broadcast":
            return None
    return tuple(whole.get(axis, 1) for axis in range(formula.ndim))
