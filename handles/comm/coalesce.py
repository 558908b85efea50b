"""One flat buffer, with a view into it for each of many arrays."""

import itertools
import math
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError, MixedDtypesError, whole_number
from oarlock.devices.base.values import Array, common_module
from oarlock.handles.ir.bind import bind, is_tracing
from oarlock.handles.ir.sizes import Dim, describe, may_equal
from oarlock.handles.ir.spec import Spec, StandIn, spec_of
from oarlock.handles.ops.creation import Full

_CPU_ALIGN, _GPU_ALIGN = 4096, 256


def _slot_starts(specs: Iterable[Spec], itemsize: int, align: int) -> list[Any]:
    """Where each array starts, in elements, and then where the buffer ends."""
    sizes: Iterable[Dim] = (math.prod(spec.shape) for spec in specs)
    slots = ((size * itemsize + align - 1) // align * align // itemsize for size in sizes)
    return [0, *itertools.accumulate(slots)]


def coalesce_tensor(
    inputs: Sequence[Any],
    *,
    copy_data: bool = False,
    set_constant: bool = False,
    constant: Any = 0.0,
    persist_output: bool = False,
    outputs: Sequence[Any] | None = None,
    use_align: bool = True,
    align_size: int = -1,
    user_defined_size_of_dtype: int = -1,
) -> tuple[list[Array], Array]:
    """Returns `(views, fused)`: a view for each input, an array or a Spec, into one new buffer.

    The first flag that is set fills it: with the inputs, with `constant`, or with those `outputs`
    that have memory. All else is zeros. Each view starts at a multiple of `align_size` bytes, by
    default 4096, or 256 for CuPy's arrays, counting `user_defined_size_of_dtype` an element.
    """
    specs = _checked_inputs(inputs, copy_data)
    dtype, earlier = specs[0].dtype, _checked_outputs(outputs, specs)
    xp = common_module([*inputs, *earlier])
    itemsize = _setting("user_defined_size_of_dtype", user_defined_size_of_dtype)
    if itemsize == 0 or itemsize < -1:
        raise BadValueError(f"user_defined_size_of_dtype must be positive or -1, not {itemsize}")
    itemsize = dtype.itemsize if itemsize == -1 else itemsize
    align = max(_setting("align_size", align_size), 0) or (_CPU_ALIGN if xp is np else _GPU_ALIGN)
    starts = _slot_starts(specs, itemsize, align if use_align else itemsize)
    fill: Any = 0
    contents: Sequence[Any] = [None] * len(specs)
    if copy_data:
        contents = inputs
    elif set_constant:
        fill = _checked_constant(constant, dtype)
    elif persist_output:
        contents = earlier
    if is_tracing():
        return _traced(specs, starts, contents, fill)
    fused = xp.zeros(starts[-1], dtype)  # whose pages take no memory until they are written
    if set_constant and not copy_data:
        fused.fill(fill)
    views = []
    for spec, start, content in zip(specs, starts, contents, strict=False):
        views.append(fused[start : start + math.prod(spec.shape)].reshape(spec.shape))
        if content is not None:
            views[-1][...] = xp.asarray(content).reshape(spec.shape)
    return views, fused


def _traced(
    specs: Sequence[Spec], starts: Sequence[Dim], contents: Sequence[Any], fill: Any
) -> tuple[list[Array], Array]:
    dtype = specs[0].dtype
    views, parts, slots = [], [], []
    for spec, (start, end), content in zip(
        specs, itertools.pairwise(starts), contents, strict=True
    ):
        view = bind(Full(spec.shape, dtype), fill if content is None else _like(content, spec))
        size: Dim = math.prod(spec.shape)
        views.append(view)
        parts += [view.ravel(), bind(Full((end - start - size,), dtype), fill)]
        slots.append(slice(start, start + size))
    fused = np.concatenate(parts)
    # Until something is written, a view's value and gradient need not go through the buffer.
    return [view.as_view_of(fused, (s,)) for view, s in zip(views, slots, strict=True)], fused


def _like(content: Any, spec: Spec) -> Any:
    is_shaped = (spec_of(content) or spec).shape == spec.shape
    return content if is_shaped else np.reshape(content, spec.shape)


def _setting(name: str, value: Any) -> int:
    return whole_number(name, value, -(2**63))


def _checked_constant(constant: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(constant, StandIn):
        return constant
    if not isinstance(constant, Number | np.generic):
        raise BadTypeError(f"constant must be a number, not {constant!r}")
    try:
        return dtype.type(constant)
    except (OverflowError, ValueError, TypeError):
        raise BadValueError(f"the constant {constant} does not fit into {dtype}") from None


def _checked_inputs(inputs: Any, copy_data: bool) -> list[Spec]:
    if not isinstance(inputs, list | tuple):
        raise BadTypeError(f"coalesce_tensor takes a list of inputs, not {type(inputs).__name__}")
    if not inputs:
        raise BadValueError("coalesce_tensor needs at least one input")
    specs: list[Spec] = []
    for number, value in enumerate(inputs):
        spec = value if isinstance(value, Spec) else spec_of(value)
        if spec is None or not spec.is_dense:
            raise BadTypeError(f"input {number} must be an array or a Spec, not {value!r}")
        if spec is value and copy_data:
            raise BadValueError(f"input {number} is a Spec, and has no data for copy_data to copy")
        if None in spec.shape:
            raise BadValueError(f"input {number} has the shape {spec.shape}, which is not known")
        if specs and spec.dtype != specs[0].dtype:
            raise MixedDtypesError(f"input {number} has dtype {spec.dtype}, not {specs[0].dtype}")
        specs.append(spec)
    return specs


def _checked_outputs(outputs: Any, specs: Sequence[Spec]) -> list[Any]:
    """Each earlier value, or None where there is no memory."""
    if outputs is None:
        return [None] * len(specs)
    if not isinstance(outputs, list | tuple):
        raise BadTypeError(f"outputs must be a list, not {type(outputs).__name__}")
    if len(outputs) != len(specs):
        raise BadValueError(f"there are {len(specs)} inputs, but {len(outputs)} outputs")
    earlier = [None if isinstance(value, Spec) else value for value in outputs]
    for number, (value, wanted) in enumerate(zip(earlier, specs, strict=True)):
        spec = wanted if value is None else spec_of(value)
        if spec is None or not spec.is_dense:
            raise BadTypeError(f"output {number} must be an array, a Spec or None, not {value!r}")
        if spec.dtype != wanted.dtype:
            raise MixedDtypesError(f"output {number} has dtype {spec.dtype}, not {wanted.dtype}")
        if not may_equal(math.prod(spec.shape), math.prod(wanted.shape)):
            raise BadValueError(
                f"output {number} has shape {describe(spec.shape)}, not {describe(wanted.shape)}"
            )
    return earlier
