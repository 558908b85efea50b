"""The parts of a matrix product in LLVM IR, for whole products and for attention.

A tile of the result stays in registers while a few rows of the left matrix meet a panel of the
right one. A panel is a few vectors wide, and is first packed so that it is read in one run.
"""

from dataclasses import dataclass

from oarlock.graph.kernels.cpu.function import Function, Variable
from oarlock.graph.kernels.cpu.table import stored, unpacked
from oarlock.graph.kernels.cpu.values import Index, Vector
from oarlock.graph.kernels.dtypes import DType

ROWS = 6  # of a tile
PACKED_ROWS = 8  # the room that they take when they are packed
LINE = 64  # bytes
_RUN = 8  # lines of a matrix that are packed together, so that both sides are read in runs


@dataclass(frozen=True)
class Tiles:
    """Each method with no parameters gives a function's text. Strides count bytes."""

    single_lanes: int  # of float32
    dtype: DType
    prefetches: bool = True  # for matrices that are not in the cache

    @property
    def lanes(self) -> int:
        return self.single_lanes * 4 // self.dtype.itemsize

    @property
    def vectors(self) -> int:
        """In a row of a tile, which takes three quarters of the registers."""
        return self.single_lanes // 4

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def line_bytes(self) -> int:
        """Of one line of a panel."""
        return self.width * self.dtype.itemsize

    def panel_bytes(self, depth: Index) -> Index:
        return depth.rounded_up(self.lanes) * self.line_bytes

    def multiply(self) -> str:
        """c = a @ b, or c += a @ b. `a` has a stride for tiles, for rows and for columns.

        If it prefetches, its last tiles also fetch the lines that will be packed next. Those are
        given by their address, their stride, their count and their bytes.
        """
        code = Function(self.lanes, 12 + 4 * self.prefetches)
        rows, columns, depth, a, a_tiles, a_rows, a_step, b, b_panels, *rest = code.parameters
        (c, c_rows, adds), panels = rest[:3], columns.rounded_up(self.width) // self.width
        with code.loop(0, rows, ROWS) as i, code.loop(0, panels) as panel:
            j = panel * self.width
            left = (columns - j).at_most(self.width)
            of_a = a + i // ROWS * a_tiles, a_rows, a_step
            of_c = c + i * c_rows + j * self.dtype.itemsize, c_rows, adds
            args = [rows - i, left, depth, *of_a, b + panel * b_panels, *of_c]
            if self.prefetches:
                address, stride, lines, length = rest[3:]
                unused = (rows.rounded_up(ROWS) * panels - lines).at_least(0)
                line = (i * panels + panel * ROWS - unused).at_least(0)
                args += [address + line * stride, stride, (length + depth - 1) // depth]
            for count in range(1, self.vectors + 1):
                with code.when(left.rounded_up(self.lanes).equals(count * self.lanes)):
                    code.invoke(f"tile{count}", *args)
        tiles = map(self._tile, range(1, self.vectors + 1))
        return "\n\n".join([code.text("multiply"), *tiles])

    def _tile(self, count: int) -> str:
        code, dtype = Function(self.lanes, 10 + 3 * self.prefetches), self.dtype
        rows, columns, depth, a, a_rows, a_step, b, c, c_rows, adds, *ahead = code.parameters
        size = self.lanes * dtype.itemsize
        # A row past the end is the last one again, and is not stored.
        starts = [a + (rows - 1).at_most(i) * a_rows for i in range(ROWS)]
        sums = [[code.variable(code.constant(0, dtype)) for _ in range(count)] for _ in starts]
        for i in range(ROWS * self.prefetches):
            for offset in range(0, count * size, LINE):
                code.prefetch(c + c_rows * i + offset, level=2)
        run = LINE // dtype.itemsize if self.prefetches else depth
        with code.loop(0, depth, run) as first:
            for address, stride, step in [
                (a + a_rows * ROWS, a_rows, a_step),
                ahead,
            ] * self.prefetches:
                for i in range(ROWS):
                    code.prefetch(address + first * step + stride * i, level=2)
            with code.loop(first, (first + run).at_most(depth)) as k:
                line, along = b + k * self.line_bytes, k * a_step
                others = [code.load(line + j * size, dtype) for j in range(count)]
                for start, row in zip(starts, sums, strict=True):
                    x = code.load_one(start + along, dtype)
                    for other, total in zip(others, row, strict=True):
                        total.set(x.intrinsic("fma", other, total.vector))
        for i, row in enumerate(sums):
            with code.when(rows >= i + 1):
                self._write(c + c_rows * i, row, columns, adds)
        return code.text(f"tile{count}")

    def _write(self, address: Index, row: list[Variable], columns: Index, adds: Index) -> None:
        """Only its last vector may be short."""
        code, last = address.code, columns - (len(row) - 1) * self.lanes
        *whole, end = (address + j * self.lanes * self.dtype.itemsize for j in range(len(row)))
        with code.when(adds >= 1):
            olds = [
                *(code.load(at, self.dtype) for at in whole),
                code.load_some(end, self.dtype, last),
            ]
            for total, old in zip(row, olds, strict=True):
                total.set(total.vector + old)
        for at, total in zip(whole, row, strict=False):
            code.store(at, total.vector)
        code.store_some(end, row[-1].vector, last)

    def pack(self, given: DType) -> str:
        """A right matrix that lies row by row, into panels. It is widened if it is narrow."""
        code = Function(self.lanes, 5)
        to, source, stride, depth, columns = code.parameters
        with code.loop(0, depth, _RUN) as first, code.loop(0, columns, self.lanes) as j:
            place = self._place(to, depth, j)
            with code.loop(first, (first + _RUN).at_most(depth)) as k:
                at = source + k * stride + j * given.itemsize
                code.prefetch(at + stride * _RUN, level=2)
                code.store(place + k * self.line_bytes, _widened(at, given, columns - j))
        return code.text("pack")

    def pack_transposed(self, given: DType) -> str:
        """The same for one that lies column by column."""
        code, lanes = Function(self.lanes, 5), self.lanes
        to, source, stride, depth, columns = code.parameters
        with code.loop(0, columns, lanes) as j, code.loop(0, depth, lanes) as k:
            ats = [source + (j + i).at_most(columns - 1) * stride for i in range(lanes)]
            square = [_widened(at + k * given.itemsize, given, depth - k) for at in ats]
            for at in ats:
                code.prefetch(at + k * given.itemsize + stride * lanes, level=2)
            place = self._place(to, depth, j) + k * self.line_bytes
            for i, line in enumerate(_transposed(square)):
                code.store(place + i * self.line_bytes, line)
        return code.text("pack_transposed")

    def pack_left(self) -> str:
        """A left matrix that lies column by column, so that each tile's rows lie in one run."""
        code, size = Function(PACKED_ROWS, 5), self.dtype.itemsize
        to, source, stride, depth, rows = code.parameters
        with code.loop(0, depth, _RUN) as first, code.loop(0, rows, ROWS) as i:
            place = to + i // ROWS * depth * (PACKED_ROWS * size)
            with code.loop(first, (first + _RUN).at_most(depth)) as k:
                at = source + k * stride + i * size
                code.prefetch(at + stride * _RUN, level=2)
                code.store(
                    place + k * (PACKED_ROWS * size), code.load_some(at, self.dtype, rows - i)
                )
        return code.text("pack_left")

    def _place(self, panels: Index, depth: Index, column: Index) -> Index:
        within = column % self.width * self.dtype.itemsize
        return panels + column // self.width * self.panel_bytes(depth) + within


def _widened(address: Index, dtype: DType, count: Index) -> Vector:
    return unpacked(address.code.load_some(address, stored(dtype), count), dtype)


def _transposed(square: list[Vector]) -> list[Vector]:
    """Interleaving the halves moves one bit of the row's number to the lane's, and one back."""
    lanes, half = len(square), len(square) // 2
    orders = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [a.shuffled(order, b) for a, b in pairs for order in orders]
    return square
