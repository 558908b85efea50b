"""Attention and its gradients in LLVM IR, a block of queries at a time.

A block's scores stay in the cache, and the backward pass computes them again. It leaves out the
keys at either end that are sure to have a weight of 0, such as those behind a causal mask.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from oarlock.graph.kernels.cpu.elementary import exp
from oarlock.graph.kernels.cpu.native import Entry
from oarlock.graph.kernels.cpu.table import stored, unpacked
from oarlock.graph.kernels.cpu.tiles import LINE, ROWS, Tiles
from oarlock.graph.kernels.cpu.values import BOOL, INT64, Index, Vector
from oarlock.graph.kernels.dtypes import DType

# What is done to the scores: "scale" by the number, "add" the next operand times the number, or
# put the number where the next operand does not "show" a score, or where it does "hide" one.
Adjustments = tuple[tuple[str, float], ...]

BLOCK = 8 * ROWS  # queries
LARGEST_SCORE = 2.0**20  # for which the keys that a query heeds are worked out


class _Matrix(NamedTuple):
    address: Index
    stride: Index  # of its rows. Its columns are adjacent.

    def row(self, number: Index) -> Index:
        return self.address + number * self.stride

    def from_row(self, number: Index) -> "_Matrix":
        return _Matrix(self.row(number), self.stride)


def scratch_elements(keys: int, depth: int) -> int:
    """Enough for any processor, if no head is deeper than this."""
    keys, depth = keys + 2 * LINE, depth + LINE
    return (3 * depth + 2 * BLOCK) * keys + BLOCK * (depth + LINE) + LINE


def attention_source(adjustments: Adjustments, dtype: DType, is_backward: bool, lanes: int) -> str:
    """Its arrays are scratch memory, a table of each matrix's offset in each stack, and the stacks.

    Those are the queries, the keys as rows, the values, each query's first and last key, and the
    operands. Then comes the result, or its gradient and the three that are wanted. Its sizes are
    the counts of queries and keys, the depths of keys and values, and the stacks' row strides.
    """
    writer = _Writer(adjustments, Tiles(lanes, dtype, prefetches=False), 4 if is_backward else 1)
    with writer.each_matrix():
        writer.backward() if is_backward else writer.forward()
    tiles = writer.tiles
    return writer.code.module(tiles.multiply(), tiles.pack(dtype), tiles.pack_transposed(dtype))


class _Writer:
    def __init__(self, adjustments: Adjustments, tiles: Tiles, results: int) -> None:
        self._adjustments, self.tiles, self._dtype = adjustments, tiles, tiles.dtype
        self._count = sum(how != "scale" for how, _ in adjustments)
        stacks = 5 + self._count + results
        self.code = code = Entry(tiles.lanes, 2 + stacks, 4 + stacks)
        self._queries, self._keys, self._depth, self._value_depth = code.sizes[:4]
        self._free = code.addresses[0].rounded_up(LINE)
        line = Index(code, str(LINE))
        self._notes = _Matrix(self._taken(line * BLOCK), line)  # a vector for each query of a block
        # An odd number of lines, so that a column does not lie in one set of the cache.
        self._stride = (self._keys * self._dtype.itemsize).rounded_up(2 * LINE) + LINE

    @contextmanager
    def each_matrix(self) -> Iterator[None]:
        code, (_, table, *stacks) = self.code, self.code.addresses
        with code.loop(*code.rows) as number:
            offsets = code.fields(table + number * (8 * len(stacks)), len(stacks))
            matrices = map(_Matrix, map(operator.add, stacks, offsets), code.sizes[4:])
            self._q, self._k, self._v, self._firsts, self._lasts, *rest = matrices
            self._operands, self._results = rest[: self._count], rest[self._count :]
            yield

    def forward(self) -> None:
        (out,), scores = self._results, self._block_of_scores()
        may_skip = self._is_tame()
        keys = self._packed("pack_transposed", self._k, self._depth, self._keys)
        values = self._packed("pack", self._v, self._keys, self._value_depth)
        with self._each_block(may_skip) as (first, rows, start, count):
            block = rows, start, count
            self._times_columns(scores, self._q.from_row(first), keys, self._depth, *block)
            self._exponentials(scores, first, *block)
            with self.code.loop(0, rows) as i, self._each_vector(scores.row(i), count) as (at, _):
                self.code.store(at, self.code.load(at, self._dtype) * self._note(i))
            self._times_rows(out.from_row(first), scores, values, self._value_depth, *block)

    def backward(self) -> None:
        g, g_q, g_k, g_v = self._results
        weights, g_scores = self._block_of_scores(), self._block_of_scores()
        may_skip = self._is_tame(g)
        keys = self._packed("pack_transposed", self._k, self._depth, self._keys)
        values = self._packed("pack_transposed", self._v, self._value_depth, self._keys)
        key_rows = self._packed("pack", self._k, self._keys, self._depth)
        sums = (g_k, g_scores, self._q, self._depth), (g_v, weights, g, self._value_depth)
        for total, _, _, depth in sums:  # a product with no terms is zeros
            self.code.invoke("multiply", self._keys, depth, 0, *[0] * 6, *total, 0)
        with self._each_block(may_skip) as (first, rows, start, count):
            block = rows, start, count
            self._times_columns(weights, self._q.from_row(first), keys, self._depth, *block)
            self._times_columns(g_scores, g.from_row(first), values, self._value_depth, *block)
            self._exponentials(weights, first, *block)
            self._gradients(weights, g_scores, first, *block)
            self._times_rows(g_q.from_row(first), g_scores, key_rows, self._depth, *block)
            for total, a, b, depth in sums:
                self.code.invoke("pack", self._free, *b.from_row(first), rows, depth)
                size = self._dtype.itemsize
                of_a, of_b = (a.address, ROWS * size, size, a.stride), self.tiles.panel_bytes(rows)
                of_c = *total.from_row(start), 1
                self.code.invoke("multiply", count, depth, rows, *of_a, self._free, of_b, *of_c)

    # Scratch memory

    def _taken(self, size: Index) -> Index:
        address, self._free = self._free, self._free + size
        return address

    def _block_of_scores(self) -> _Matrix:
        return _Matrix(self._taken(self._stride * BLOCK), self._stride)

    def _packed(self, function: str, x: _Matrix, depth: Index, columns: Index) -> _Matrix:
        """Its stride is that of its panels."""
        size, width = self.tiles.panel_bytes(depth), self.tiles.width
        panels = self._taken(columns.rounded_up(width) // width * size)
        self.code.invoke(function, panels, *x, depth, columns)
        return _Matrix(panels, size)

    # Products

    def _times_columns(
        self, c: _Matrix, a: _Matrix, b: _Matrix, depth: Index, *block: Index
    ) -> None:
        """A number for each query and key of a block. Whole vectors are written."""
        rows, start, count = block
        panels = b.from_row(start // self.tiles.width)
        self._multiply(c, a, panels, rows, count.rounded_up(self.tiles.lanes), depth)

    def _times_rows(self, c: _Matrix, a: _Matrix, b: _Matrix, depth: Index, *block: Index) -> None:
        """For each query of a block, a sum over its keys."""
        rows, start, count = block
        panels = _Matrix(b.address + start * self.tiles.line_bytes, b.stride)
        self._multiply(c, a, panels, rows, depth, count)

    def _multiply(self, c: _Matrix, a: _Matrix, b: _Matrix, *sizes: Index) -> None:
        of_a = a.address, a.stride * ROWS, a.stride, self._dtype.itemsize
        self.code.invoke("multiply", *sizes, *of_a, *b, *c, 0)

    # Blocks

    def _is_tame(self, *others: _Matrix) -> Index:
        """Whether no score is too large, and no weight of 0 can meet a NaN or an infinity."""
        q = self._largest(self._q, self._queries, self._depth)
        k = self._largest(self._k, self._keys, self._depth)
        depth = self.code.splat(self._depth, INT64)
        is_tame = q * k * depth.astype(self._dtype) < LARGEST_SCORE / 2
        for x, rows in [(self._v, self._keys), *((x, self._queries) for x in others)]:
            is_tame &= self._largest(x, rows, self._value_depth) < LARGEST_SCORE
        return self.code.any(is_tame)

    def _largest(self, x: _Matrix, rows: Index, columns: Index) -> Vector:
        """In size, or a NaN: as an integer, that is larger than any number."""
        code, bits = self.code, np.dtype(f"i{self._dtype.itemsize}")
        top = code.variable(code.constant(0, bits))
        with code.loop(0, rows) as i, self._each_vector(x.row(i), columns) as (at, left):
            code.prefetch(at + x.stride * 16, level=2)
            size = abs(code.load_some(at, self._dtype, left))
            top.set(top.vector.intrinsic("smax", size.view(bits)))
        return top.vector.across_lanes(lambda a, b: a.intrinsic("smax", b)).view(self._dtype)

    @contextmanager
    def _each_block(self, may_skip: Index) -> Iterator[tuple[Index, Index, Index, Index]]:
        """Its first query and their count, and its first key and their count."""
        code, width = self.code, self.tiles.width
        with code.loop(0, self._queries, BLOCK) as first:
            rows = (self._queries - first).at_most(BLOCK)
            low, high = code.variable(self._keys), code.variable(Index(code, "0"))
            with code.loop(first, first + rows) as i:
                low.set(low.index.at_most(code.fields(self._firsts.row(i), 1)[0]))
                high.set(high.index.at_least(code.fields(self._lasts.row(i), 1)[0] + 1))
            start = code.choose(may_skip, low.index // width * width, 0)
            yield first, rows, start, code.choose(may_skip, high.index, self._keys) - start

    @contextmanager
    def _each_vector(self, row: Index, count: Index) -> Iterator[tuple[Index, Index]]:
        """Its address, and the elements from there on."""
        with self.code.loop(0, count, self.tiles.lanes) as j:
            yield row + j * self._dtype.itemsize, count - j

    # Rows

    def _adjustments_at(
        self, query: Index, key: Index, left: Index
    ) -> Iterator[tuple[str, float, Vector]]:
        operands = iter(self._operands)
        for how, number in self._adjustments:
            if how == "scale":
                yield how, number, self.code.constant(number, self._dtype)
                continue
            dtype = self._dtype if how == "add" else BOOL
            address = next(operands).row(query) + key * dtype.itemsize
            x = unpacked(self.code.load_some(address, stored(dtype), left), dtype)
            yield how, number, ~x if how == "hide" else x

    def _exponentials(self, scores: _Matrix, first: Index, *block: Index) -> None:
        """In place of the scores. Each row's note is then the factor that makes them weights.

        Each pass goes over all rows before the next, so that no row waits for its own reduction.
        """
        code, dtype, (rows, start, count) = self.code, self._dtype, block
        with code.loop(0, rows) as i:
            top = code.variable(code.constant(-math.inf, dtype))
            with self._each_vector(scores.row(i), count) as (at, left):
                x = code.load(at, dtype)
                for how, number, y in self._adjustments_at(first + i, start + count - left, left):
                    if how == "add":
                        x = x + y if number > 0 else x - y
                    else:
                        x = x * y if how == "scale" else x.where(y, number)
                code.store(at, x := x.where(code.first_lanes(left), -math.inf))
                top.set(_larger(x, top.vector))
            code.store(self._notes.row(i), top.vector.across_lanes(_larger))
        with code.loop(0, rows) as i:
            shift, total = self._note(i), code.variable(code.constant(0, dtype))
            with self._each_vector(scores.row(i), count) as (at, _):
                code.store(at, x := exp(code.load(at, dtype) - shift))
                total.set(total.vector + x)
            whole = total.vector.across_lanes(operator.add)
            code.store(self._notes.row(i), whole.like(1) / whole)

    def _note(self, row: Index) -> Vector:
        return self.code.load(self._notes.row(row), self._dtype)

    def _gradients(self, weights: _Matrix, gs: _Matrix, first: Index, *block: Index) -> None:
        """Turns exponentials into weights, and the weights' gradient into that of the scores."""
        code, dtype, (rows, start, count) = self.code, self._dtype, block
        apart = gs.address - weights.address
        with code.loop(0, rows) as i:
            share, total = self._note(i), code.variable(code.constant(0, dtype))
            with self._each_vector(weights.row(i), count) as (at, left):
                code.store(at, weight := code.load(at, dtype) * share)
                g = code.load(at + apart, dtype).where(code.first_lanes(left), 0)
                total.set(weight.intrinsic("fma", g, total.vector))
            code.store(self._notes.row(i), total.vector.across_lanes(operator.add))
        with code.loop(0, rows) as i, self._each_vector(weights.row(i), count) as (at, left):
            g = code.load(at, dtype) * (code.load(at + apart, dtype) - self._note(i))
            for how, _, y in reversed(
                [*self._adjustments_at(first + i, start + count - left, left)]
            ):
                g = g if how == "add" else g * y if how == "scale" else g.where(y, 0)
            code.store(at + apart, g)


def _larger(x: Vector, y: Vector) -> Vector:
    """It may drop a NaN, which reaches all weights through their sum."""
    return x.where(x > y, y)
