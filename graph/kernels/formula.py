"""What one kernel computes, as plain data with no sizes in it.

It goes over a domain: a shape whose last axis has the columns, and whose others have the rows.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph.kernels.table import EXPRESSIONS, DType, converts, kind_of, name_of
from oarlock.handles.ir.spec import Spec


class Extent(Enum):
    """How much of the domain a value has."""

    ALL = auto()
    COLUMN = auto()  # one number a row, with a last axis of 1
    ROWS = auto()  # one number a row, without that axis

    def of(self, domain: tuple[Any, ...]) -> tuple[Any, ...]:
        if self is Extent.ALL:
            return domain
        return (*domain[:-1], 1) if self is Extent.COLUMN else domain[:-1]


class Load(NamedTuple):
    """An argument that is an array."""

    argument: int
    dtype: DType
    axes: tuple[int | None, ...]  # the domain's, for each of its own; None where it has size 1


class Number(NamedTuple):
    """An argument that is a Python number. The host converts it, as NumPy does."""

    argument: int
    dtype: DType
    given: type


class Call(NamedTuple):
    """An entry of the table."""

    function: str
    takes: tuple[DType, ...]  # what its operands are converted to
    dtype: DType
    reduces: bool = False  # along each row

    def accepts(self, specs: Sequence[Spec]) -> bool:
        pairs = zip(specs, self.takes, strict=True)
        return (
            (self.function, kind_of(self.takes[-1])) in EXPRESSIONS
            and kind_of(self.dtype) is not None
            and all(spec.is_dense and converts(spec.dtype, dtype) for spec, dtype in pairs)
        )


class Step(NamedTuple):
    call: Call
    reads: tuple[int, ...]  # earlier values
    extent: Extent

    @property
    def dtype(self) -> DType:
        return self.call.dtype


Value = Load | Number | Step


class Formula(NamedTuple):
    ndim: int  # of the domain
    values: tuple[Value, ...]
    results: tuple[int, ...]  # steps, each once

    @property
    def loads(self) -> dict[int, Load]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Load)}

    @property
    def steps(self) -> dict[int, Step]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, Step)}


def ufunc_call(ufunc: np.ufunc, specs: Sequence[Spec]) -> Call | None:
    """By the loop that NumPy would choose."""
    name = name_of(ufunc)
    if name is None or ufunc.nout != 1:
        return None
    *takes, dtype = ufunc.resolve_dtypes((*(spec.promotes_as for spec in specs), None))
    return Call(name, tuple(takes), dtype) if len(set(takes)) == 1 else None


class FormulaBuilder:
    """`operand` and `step` return the number of a value."""

    def __init__(self, ndim: int) -> None:
        self._ndim = ndim
        self._values: list[Value] = []

    def operand(self, argument: int, spec: Spec, dtype: DType, extent: Extent) -> int:
        """An argument, for a step of this extent that takes this dtype."""
        if spec.weak:
            return self._once(Number(argument, dtype, type(spec.example)))
        first = self._ndim - (extent is Extent.ROWS) - spec.ndim
        axes = (None if dim == 1 else first + axis for axis, dim in enumerate(spec.shape))
        return self._once(Load(argument, spec.dtype, tuple(axes)))

    def step(self, call: Call, reads: Sequence[int], extent: Extent) -> int:
        self._values.append(Step(call, tuple(reads), extent))
        return len(self._values) - 1

    def formula(self, results: Sequence[int]) -> Formula:
        return Formula(self._ndim, tuple(self._values), tuple(results))

    def _once(self, value: Load | Number) -> int:
        if value not in self._values:
            self._values.append(value)
        return self._values.index(value)
