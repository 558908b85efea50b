"""Values that must have one type: a state before and after a step, or two branches' results.

A Python number takes the other's dtype, as it does in NumPy's arithmetic.
"""

from typing import Any

from oarlock.devices.base.errors import BadTypeError
from oarlock.handles.ir.bind import bind, is_tracing
from oarlock.handles.ir.sizes import describe, may_equal
from oarlock.handles.ir.spec import Spec, result_type, spec_of
from oarlock.handles.ops.elementwise import Cast


def dense_spec(what: str, value: Any) -> Spec:
    spec = spec_of(value)
    if spec is None or not spec.is_dense:
        raise BadTypeError(f"{what} must be an array or a number, not {value!r}")
    return spec


def may_share_shape(a: Spec, b: Spec) -> bool:
    return a.ndim == b.ndim and all(map(may_equal, a.shape, b.shape))


def common_dtype(a: Spec, b: Spec) -> Spec | None:
    """The one whose dtype holds both, if only a Python number has to change."""
    if not (a.weak or b.weak):
        return a if a.dtype == b.dtype else None
    holders = (x for x in (a, b) if x.weak == (a.weak and b.weak))
    return next((x for x in holders if x.dtype == result_type(a, b)), None)


def converted(value: Any, wanted: Spec) -> Any:
    """`wanted` is its common dtype with another value."""
    spec = dense_spec("a value", value)
    if not spec.weak or spec == wanted:
        return value
    if wanted.weak:
        return value + type(wanted.example)(0)
    return bind(Cast(wanted.dtype, True), value) if is_tracing() else wanted.dtype.type(value)


def in_words(spec: Spec) -> str:
    return f"a Python {spec}" if spec.weak else f"{spec.dtype} of shape {describe(spec.shape)}"
