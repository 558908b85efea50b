"""Code that finds the first op to make a NaN or an infinity."""

from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.values import is_array, numbers_of, on_host
from oarlock.graph.graph import Graph
from oarlock.handles.ops.derivatives import is_foreign_float

_FINITE, _INFINITE, _NAN = range(3)
_WORDS = "finite values", "an infinity", "a NaN"


def check_results(graph: Graph) -> None:
    for op in (inner for outer in graph.ops for inner in outer.with_sub_graphs()):
        if op.outputs:
            # With an errstate it stays out of fused kernels, and does not warn a second time.
            op.is_checked, op.errstate = True, {"all": "ignore"}


def worst_of(*values: Any) -> int:
    return max((_rank(numbers_of(leaf)) for leaf in tree.flatten(values)[0]), default=_FINITE)


def _rank(x: Any) -> int:
    x = on_host(x) if is_array(x) or isinstance(x, float | complex | np.generic) else None
    is_inexact = x is not None and (x.dtype.kind in "fc" or is_foreign_float(x.dtype))
    if not is_inexact or np.isfinite(x).all():
        return _FINITE
    return _NAN if np.isnan(x).any() else _INFINITE


def check_result(worst_input: int, result: Any) -> Any:
    """An infinity that is only passed on may be a mask, and so is no fault."""
    worst = worst_of(result)
    if worst == worst_input == _NAN:
        raise FloatingPointError("it was given a NaN, in an argument, a parameter or a constant")
    if worst > worst_input:
        raise FloatingPointError(f"it made {_WORDS[worst]} from {_WORDS[worst_input]}")
    return result
