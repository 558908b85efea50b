"""What a GPU fuses, and how its kernel is launched on arrays of given shapes and strides."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base.values import Array
from oarlock.graph.kernels.cuda.source import OPTIONS, PRELUDE, THREADS, kernel_source
from oarlock.graph.kernels.cuda.table import EXPRESSIONS
from oarlock.graph.kernels.dtypes import DType, kind_of
from oarlock.graph.kernels.formula import Call, Formula, Ints
from oarlock.graph.kernels.kernel import Kernel, Layout, Tally, built

_MOST_PARAMETERS = 480  # of 8 bytes each, with a few to spare: CUDA passes 4 KiB
_MOST_REDUCTIONS = 8  # each may compute the steps before it again
_MOST_BLOCKS = 2**31 - 1, 2**16 - 1  # along CUDA's x and y
_WARP, _COLUMNS_A_THREAD = 32, 4
_LONGEST_REDUCED = 1 << 17  # one block takes a whole row, where CuPy would use many


class Geometry(NamedTuple):
    grid: Ints
    block: Ints
    sizes: tuple[np.int64, ...]  # the kernel's first arguments: the domain's, and then strides
    shapes: tuple[Ints, ...]  # of its results


class CudaKernel(Kernel[Geometry]):
    sums_columns = inlines_constants = overwrites = False
    _function: Any = None  # False once compiling has failed

    @staticmethod
    def computes(call: Call, given: Sequence[DType], constants: Sequence[Any]) -> bool:
        return (call.function, kind_of(call.takes[-1])) in EXPRESSIONS

    @staticmethod
    def holds(tally: Tally, ndim: int) -> bool:
        parameters = tally.operands * (1 + ndim) + tally.ops
        return parameters <= _MOST_PARAMETERS and tally.reductions <= _MOST_REDUCTIONS

    @staticmethod
    def pays(tally: Tally) -> bool:
        return tally.calls > 1  # it saves a launch

    def listing(self, name: str) -> str:
        return kernel_source(self.formula, name)

    def __call__(self, xp: Any, *args: Any, out: Sequence[Array] = ()) -> Sequence[Array] | None:
        can_launch = hasattr(xp, "RawKernel")  # a simulated GPU cannot
        return super().__call__(xp, *args, out=out) if can_launch else None

    def _prepare(self, xp: Any, layouts: Sequence[Layout]) -> Geometry | None:
        found = _geometry(self.formula, layouts)
        if found is not None and self._function is None:
            self._function = built(lambda: _compiled(xp, self.formula)) or False
        return found if self._function else None

    def _run(
        self, xp: Any, launch: Geometry, operands: list[Any], out: Sequence[Array]
    ) -> Sequence[Array]:
        out = out or list(map(xp.empty, launch.shapes, self._dtypes))
        self._function(launch.grid, launch.block, (*launch.sizes, *operands, *out))
        return out


def _compiled(xp: Any, formula: Formula) -> Any:
    """CuPy keeps what it has compiled, in the process and on disk."""
    function = xp.RawKernel(PRELUDE + kernel_source(formula, "generated"), "generated", OPTIONS)
    function.compile()
    return function


def _geometry(formula: Formula, layouts: Sequence[Layout]) -> Geometry | None:
    domain = formula.domain([shape for shape, _ in layouts])
    if domain is None:
        return None
    strides = []
    for load, (shape, steps) in zip(formula.loads.values(), layouts, strict=True):
        for axis, size, step in zip(load.axes, shape, steps, strict=True):
            if size != 1 and step % load.dtype.itemsize:
                return None
            if axis is not None:
                strides.append(0 if size == 1 else step // load.dtype.itemsize)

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
