"""A generated kernel on its device."""

import logging
import os
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.values import Array
from oarlock.graph.kernels.formula import Formula, Load, Step
from oarlock.graph.kernels.geometry import geometry
from oarlock.graph.kernels.source import OPTIONS, PRELUDE, kernel_source
from oarlock.graph.kernels.table import C_TYPES

SWITCH = "OARLOCK_KERNELS"
_MOST_LAYOUTS = 64  # whose geometry a kernel remembers


def kernels_are_wanted() -> bool:
    """Asked in the driver."""
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise BadValueError(f"{SWITCH} must be 0 or 1, not {setting!r}")
    return setting == "1"


def can_launch(xp: Any) -> bool:
    """Neither NumPy nor a simulated GPU can."""
    return hasattr(xp, "RawKernel")


class Kernel:
    """A call returns its results. Or it returns None, having done nothing, and the caller runs the
    ops one by one: if it cannot be compiled, or if the arguments are not what it was written for.
    """

    __name__ = "kernel"

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self._operands = [value for value in formula.values if not isinstance(value, Step)]
        self._dtypes = [formula.values[i].dtype for i in formula.results]
        self._geometry = lru_cache(_MOST_LAYOUTS)(partial(geometry, formula))
        self._function: Any = None  # False once compiling has failed

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.formula,)

    def __call__(self, xp: Any, *args: Any, out: Sequence[Array] = ()) -> Sequence[Array] | None:
        """`out` are contiguous. If there is no reduction, they may be among the arguments."""
        if not can_launch(xp) or (operands := self._checked(xp, args)) is None:
            return None
        found = self._geometry(
            tuple([(x.shape, x.strides) for x in operands if isinstance(x, xp.ndarray)])
        )
        if found is None:
            return None
        if self._function is None:
            self._function = _compiled(xp, self.formula)
        if self._function is False:
            return None
        out = out or list(map(xp.empty, found.shapes, self._dtypes))
        self._function(found.grid, found.block, (*found.sizes, *operands, *out))
        return out

    def _checked(self, xp: Any, args: Sequence[Any]) -> list[Any] | None:
        """CuPy passes bytes and checks nothing, so each must have exactly its parameter's type."""
        operands = []
        for operand in self._operands:
            x = args[operand.argument]
            if isinstance(operand, Load):
                if not isinstance(x, xp.ndarray) or x.dtype != operand.dtype:
                    return None
            elif type(x) is not operand.given or (x := _scalar(x, operand.dtype)) is None:
                return None
            operands.append(x)
        return operands


def _scalar(number: Any, dtype: np.dtype[Any]) -> Any:
    try:
        with np.errstate(over="ignore"):
            scalar = dtype.type(number)
    except (OverflowError, TypeError):
        return None
    return np.float32(scalar) if _is_narrow(dtype) else scalar


@cache  # since NumPy takes microseconds to name a dtype
def _is_narrow(dtype: np.dtype[Any]) -> bool:
    return C_TYPES[dtype.name].is_narrow


_warned: set[type] = set()


def _compiled(xp: Any, formula: Formula) -> Any:
    """CuPy keeps what it has compiled, in the process and on disk."""
    try:
        function = xp.RawKernel(PRELUDE + kernel_source(formula, "generated"), "generated", OPTIONS)
        function.compile()
    except Exception as error:
        if type(error) not in _warned:
            _warned.add(type(error))
            logging.getLogger("oarlock").warning(
                "a generated kernel could not be compiled, so its ops run one by one: %s", error
            )
        return False
    return function
