"""What all layers do with their arrays. Half precision is computed in float32, and rounded once."""

from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.values import Array
from oarlock.graph.kernels.dtypes import DType, is_narrow
from oarlock.graph.numpy_api.common import array
from oarlock.handles.ir.bind import is_tracing
from oarlock.handles.ir.sizes import Shape, as_dim, describe, may_equal
from oarlock.handles.ir.spec import array_spec
from oarlock.handles.ops.creation import from_list


def operand(name: str, x: Any) -> Array:
    """While tracing, even a constant is traced, so that a traced index can pick from it."""
    x = from_list(name, x)
    array_spec(name, x)
    return array(x) if is_tracing() else x if hasattr(x, "shape") else np.asarray(x)


def in_dtype(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def floats(**named: Any) -> tuple[DType, list[Array]]:
    """The result's dtype, and the arrays in the one that it is computed in. None stays None."""
    arrays = {name: operand(name, x) for name, x in named.items() if x is not None}
    if (first := next(iter(named))) not in arrays:
        raise BadTypeError(f"{first} must be an array, not None")
    dtypes = [np.float32 if is_narrow(x.dtype) else x.dtype for x in arrays.values()]
    wide = np.result_type(np.float32, *dtypes)
    if wide.char not in "fd":
        raise BadTypeError(f"a layer takes real numbers, not {wide}")
    result = arrays[first].dtype if is_narrow(arrays[first].dtype) else wide
    return result, [in_dtype(arrays[name], wide) if name in arrays else None for name in named]


def shape_of(x: Array) -> Shape:
    return tuple(map(as_dim, x.shape))


def check_shape(name: str, x: Array | None, wanted: Shape) -> None:
    if x is not None and not (x.ndim == len(wanted) and all(map(may_equal, shape_of(x), wanted))):
        raise BadValueError(
            f"{name} must have the shape {describe(wanted)}, not {describe(shape_of(x))}"
        )
