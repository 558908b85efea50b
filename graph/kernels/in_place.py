"""One kernel from a function that changes vectors in place, as an optimizer's update does."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from oarlock.devices.base.values import Array, array_module
from oarlock.graph.kernels.formula import Extent, FormulaBuilder, ufunc_call
from oarlock.graph.kernels.kernel import Kernel, can_launch
from oarlock.graph.kernels.table import DType
from oarlock.handles.ir.spec import Spec

# An operand is an argument's number, or a call's as ~number.
_Noted = tuple[np.ufunc, tuple[int, ...]]


def run_as_kernel(change: Callable[..., None], scratch: Array, kept: Sequence[Array]) -> bool:
    """Do `change(scratch, *kept)`, but leave `scratch` as it is. If False, nothing was done.

    All are vectors of one length and dtype. `change` may use ufuncs and `x[...] = y`, and must
    compute each of `kept` anew. It is called every time for its numbers, which become arguments.
    """
    xp = array_module(scratch)
    if not can_launch(xp) or not all(x.flags.c_contiguous for x in kept):
        return False
    arguments, calls = [scratch, *kept], list[_Noted]()
    vectors = [_Vector(number, arguments, calls) for number in range(len(arguments))]
    change(*vectors)
    numbers = tuple(map(type, arguments[len(vectors) :]))
    kernel = _kernel(scratch.dtype, numbers, tuple(calls), tuple(v.value for v in vectors[1:]))
    return kernel is not None and kernel(xp, *arguments, out=kept) is not None


class _Vector(NDArrayOperatorsMixin):
    """Notes what is done to it."""

    def __init__(self, value: int, arguments: list[Any], calls: list[_Noted]) -> None:
        self.value, self._arguments, self._calls = value, arguments, calls

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Any = ()) -> "_Vector":
        self._calls.append((ufunc, tuple(map(self._operand, args))))
        result: _Vector = out[0] if out else _Vector(0, self._arguments, self._calls)
        result.value = -len(self._calls)
        return result

    def __setitem__(self, index: Any, other: "_Vector") -> None:
        self.value = other.value

    def _operand(self, x: Any) -> int:
        if isinstance(x, _Vector):
            return x.value
        self._arguments.append(x)
        return len(self._arguments) - 1


@lru_cache(256)
def _kernel(
    dtype: DType, numbers: tuple[type, ...], calls: tuple[_Noted, ...], results: tuple[int, ...]
) -> Kernel | None:
    builder, vector = FormulaBuilder(1), Spec((None,), dtype)
    weak = {1 + len(results) + i: Spec((), kind, weak=True) for i, kind in enumerate(numbers)}
    values: dict[int, int] = {}
    for number, (ufunc, operands) in enumerate(calls):
        specs = [weak.get(x, vector) for x in operands]
        call = ufunc_call(ufunc, specs)
        if call is None or call.dtype != dtype or not call.accepts(specs):
            return None
        reads = [
            values[x] if x < 0 else builder.operand(x, spec, taken, Extent.ALL)
            for x, spec, taken in zip(operands, specs, call.takes, strict=True)
        ]
        values[~number] = builder.step(call, reads, Extent.ALL)
    return Kernel(builder.formula([values[x] for x in results]))
