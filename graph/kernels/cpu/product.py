"""Matrix products in float32 on a CPU, where ours are faster than those of NumPy's BLAS.

That is with AVX-512, and wherever the right matrix is narrow, since it is widened as it is packed.
Each element is summed in the same order, however the threads share the result.
"""

import math
from functools import cache, partial

import numpy as np

from oarlock.devices.backends.blas import add_product
from oarlock.devices.backends.cpu.threads import THREADS
from oarlock.devices.base.values import Array, array_module
from oarlock.graph.kernels.cpu.native import Entry, Native, native, packed
from oarlock.graph.kernels.cpu.tiles import LINE, PACKED_ROWS, ROWS, Tiles
from oarlock.graph.kernels.cpu.values import Index
from oarlock.graph.kernels.dtypes import DType, is_narrow

_SINGLE = np.dtype(np.float32)
_DEPTH = 384  # at most, of a block
_BLOCK = 3 << 15  # elements of the right matrix, which stay in the second cache once packed
_HEIGHT = 128 * ROWS  # of a block of the left matrix that is packed
_WIDEST = 64  # panel, of any processor
_FEW_ROWS = 32  # fewer take about as long, since reading the right matrix does
_LEAST_SIDE, _LEAST_MULTIPLICATIONS = 64, 1 << 23


def is_large(rows: int, depth: int, columns: int) -> bool:
    """Whether a product is worth packing, and compiling for."""
    is_wide = rows > 1 and min(depth, columns) >= _LEAST_SIDE
    return is_wide and max(rows, _FEW_ROWS) * depth * columns >= _LEAST_MULTIPLICATIONS


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b` in float32, for a stack and one matrix. `out` is contiguous."""
    if array_module(b) is not np:
        return a @ b.astype(_SINGLE)
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    out = np.empty((*a.shape[:-1], b.shape[1]), _SINGLE) if out is None else out
    total = out.reshape(len(rows), b.shape[1])
    if not _multiplied(total, rows, b, adds=False):
        np.matmul(rows, b.astype(_SINGLE, copy=False), out=total)
    return out


def accumulate_product(total: Array, a: Array, b: Array) -> None:
    """`total += a @ b`, for matrices that do not overlap `total`."""
    if not total.flags.c_contiguous:
        total, a, b = total.T, b.T, a.T
    if not _multiplied(total, a, b, adds=True):
        add_product(total, a, b)


def _multiplied(c: Array, a: Array, b: Array, adds: bool) -> bool:
    """If False, nothing was done."""
    (rows, depth), columns = a.shape, b.shape[1]
    fits = c.shape == (rows, columns) and len(b) == depth and c.flags.carray and a.size and b.size
    is_wanted = is_narrow(b.dtype) or (b.dtype == _SINGLE and is_large(rows, depth, columns))
    if not (fits and is_wanted and c.dtype == a.dtype == _SINGLE and b.itemsize in b.strides):
        return False
    if (function := _function(b.dtype)) is None:
        return False
    packs_left = a.strides[0] == a.itemsize != a.strides[1]
    step = _even(depth, _DEPTH, 16)
    # A row of a narrow matrix is read in long runs, unless packing it again would cost more.
    step = min(step, 64) if rows <= ROWS and b.strides[1] == b.itemsize else step
    width = _even(columns, _BLOCK // step, _WIDEST)
    sizes = packed(depth, step, width, *a.strides, *b.strides, c.strides[0], adds, packs_left)
    left = min(rows + ROWS, _HEIGHT) // ROWS * PACKED_ROWS * packs_left
    # Each thread packs all of the right matrix that it needs, so they share the longer side.
    unit, side = (ROWS, rows) if rows > 4 * columns else (_WIDEST, columns)

    def run(start: int, stop: int) -> None:
        scratch = np.empty(step * (width + left) + LINE, _SINGLE)
        own = start * unit, min(stop * unit, side)
        part = (*own, 0, columns) if unit == ROWS else (0, rows, *own)
        function((a, b, c, scratch), sizes, *part)

    THREADS.share(run, -(-side // unit), max(rows, _FEW_ROWS) * depth * columns // 4)
    return True


def _even(size: int, most: int, unit: int) -> int:
    """A multiple of `unit`, for cutting `size` into parts alike of about `most` or less."""
    parts = -(-size // most)
    return -(-size // (parts * unit)) * unit


@cache
def _function(given: DType) -> Native | None:
    return native(partial(_if_faster, given))


def _if_faster(given: DType, lanes: int) -> str | None:
    return product_source(given, lanes) if is_narrow(given) or lanes == 16 else None


def product_source(given: DType, lanes: int) -> str:
    """For a right matrix of the `given` dtype."""
    code, tiles, size = Entry(lanes, 4, 10), Tiles(lanes, _SINGLE), _SINGLE.itemsize
    a, b, c, scratch = code.addresses
    depth, step, width, a_rows, a_step, b_step, b_columns, c_rows, adds, packs_left = code.sizes
    (first, last), is_packed = code.rows, packs_left >= 1
    is_by_rows = b_columns.equals(given.itemsize)
    panels = scratch.rounded_up(LINE)
    left = panels + step * width * size
    height = code.choose(is_packed, _HEIGHT, last - first)
    with code.loop(0, depth, step) as k, code.loop(first, last, height) as i:
        deep, rows = (depth - k).at_most(step), (last - i).at_most(height)
        block = a + i * a_rows + k * a_step
        with code.when(is_packed):
            code.invoke("pack_left", left, block, a_step, deep, rows)
        if_packed: list[Index | int] = [left, deep * PACKED_ROWS * size, size, PACKED_ROWS * size]
        in_place = block, a_rows * ROWS, a_rows, a_step
        of_a = [code.choose(is_packed, *pair) for pair in zip(if_packed, in_place, strict=True)]
        with code.loop(*code.columns, width) as j:
            columns, source = (code.columns[1] - j).at_most(width), b + k * b_step + j * b_columns
            with code.when(is_by_rows):
                code.invoke("pack", panels, source, b_step, deep, columns)
            with code.when(code.choose(is_by_rows, 0, 1) >= 1):
                code.invoke("pack_transposed", panels, source, b_columns, deep, columns)
            below = b + (k + step) * b_step + code.columns[0] * b_columns
            ahead = code.choose(j + width < code.columns[1], source + width * b_columns, below)
            pairs = (
                (b_step, b_columns),
                (deep, width),
                (width * given.itemsize, deep * given.itemsize),
            )
            lines = [code.choose(is_by_rows, *pair) for pair in pairs]
            of_b, of_c = (panels, tiles.panel_bytes(deep)), (c + i * c_rows + j * size, c_rows)
            code.invoke(
                "multiply", rows, columns, deep, *of_a, *of_b, *of_c, adds + k, ahead, *lines
            )
    parts = tiles.multiply(), tiles.pack(given), tiles.pack_transposed(given), tiles.pack_left()
    return code.module(*parts)
