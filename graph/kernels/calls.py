"""From ops to a formula: the call that stands for each op, and the values that they pass."""

import sys
from collections.abc import Sequence

import numpy as np

from oarlock.graph.kernels.backends import KernelClass
from oarlock.graph.kernels.dtypes import DType, converts, kind_of, scalar_of
from oarlock.graph.kernels.formula import Call, Constant, Extent, Formula, Load, Number, Step, Value
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Shape, hint
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import DummyVarHandle, Source, VarHandle
from oarlock.handles.ops.elementwise import Cast, Identity, StopGradient, Ufunc, Where
from oarlock.handles.ops.indexing import GetItem
from oarlock.handles.ops.reductions import Reduce
from oarlock.handles.ops.shapes import Broadcast, Reshape

_MOST_AXES = 8
_JOINS = {"sum": "add", "max": "maximum", "min": "minimum"}


def typed(var: VarHandle) -> Spec:
    assert var.spec is not None
    return var.spec


def is_number(var: VarHandle) -> bool:
    """Whether it is a Python number that is written in the code."""
    return var.source is Source.CONSTANT and var.spec is not None and var.spec.weak


def call_of(op: OpHandle, kernels: KernelClass) -> Call | None:
    """None if no such kernel can compute it. A kernel would not heed an `np.errstate`."""
    if type(op) not in (Ufunc, Where, Cast, Reduce) and not _is_plain_view(op):
        return None
    if op.errstate or op.signals or any(isinstance(var, DummyVarHandle) for var in op.waits):
        return None
    edges = [var.spec for var in (*op.inputs, *op.outputs)]
    if not all(spec and spec.is_dense and spec.ndim <= _MOST_AXES for spec in edges):
        return None
    specs, dtype = [typed(var) for var in op.inputs], typed(op.outputs[0]).dtype
    call = _call(op, specs, dtype)
    if not call or call.dtype != dtype or not kind_of(dtype):
        return None
    given, constants = [], []
    for var, spec, taken in zip(op.inputs, specs, call.takes, strict=True):
        if not converts(spec.dtype, taken) or (
            is_number(var) and scalar_of(var.value, taken) is None
        ):
            return None
        given.append(taken if spec.weak else spec.dtype)
        constants.append(var.value if is_number(var) else None)
    is_known = kernels.computes(call, given, constants)
    return call if is_known and (kernels.sums_columns or not sums_columns(op)) else None


def _call(op: OpHandle, specs: Sequence[Spec], dtype: DType) -> Call | None:
    if isinstance(op, Ufunc):
        name = name_of(op.ufunc)
        if name is None or op.ufunc.nout != 1:
            return None
        if name == "sign" and dtype.name == "bfloat16":  # alone in keeping the sign of a zero
            return None
        # By the loop that NumPy would choose.
        *takes, dtype = op.ufunc.resolve_dtypes((*(spec.promotes_as for spec in specs), None))
        return Call(name, tuple(takes), dtype) if len(set(takes)) == 1 else None
    if isinstance(op, Where):
        return Call("where", (np.dtype(bool), dtype, dtype), dtype)
    if isinstance(op, Reduce) and not sums_columns(op):
        is_along_rows = op.axes == (specs[0].ndim - 1,) and specs[0].shape[-1] != 1
        is_known = op.method == "sum" or (op.method in _JOINS and kind_of(dtype) == "f")
        return (
            Call(_JOINS[op.method], (dtype,), dtype, True) if is_along_rows and is_known else None
        )
    return Call("broadcast" if isinstance(op, Broadcast) else "copy", (dtype,), dtype)


def sums_columns(op: OpHandle) -> bool:
    if not isinstance(op, Reduce) or op.method != "sum":
        return False
    shape, dtype = typed(op.inputs[0]).shape, typed(op.outputs[0]).dtype
    is_down = len(shape) > 1 and sorted(op.axes) == [*range(len(shape) - 1)] and shape[-1] != 1
    return is_down and kind_of(dtype) == "f"


def name_of(ufunc: np.ufunc) -> str | None:
    """None if it only shares its name with one of NumPy's or SciPy's."""
    name = ufunc.__name__
    home = sys.modules.get("scipy.special") if name in ("erf", "erfc", "expit") else np
    return name if getattr(home, name, None) is ufunc else None


def _is_plain_view(op: OpHandle) -> bool:
    """Whether it keeps its input's order, and needs no size that the data decides."""
    if isinstance(op, Broadcast | Reshape):
        return None not in map(hint, op.shape)
    if isinstance(op, GetItem):
        return all(item in (None, Ellipsis, slice(None)) for item in op.index)
    return type(op) in (Identity, StopGradient)


def extent_of(shape: Shape, domain: Shape) -> Extent | None:
    """Of a value that further steps can read."""
    has_rows = domain and domain[-1] != 1
    extents = [Extent.ALL, Extent.COLUMN, Extent.ROWS] if has_rows else [Extent.ALL]
    return next((extent for extent in extents if extent.of(domain) == shape), None)


def formula_of(
    calls: Sequence[tuple[OpHandle, Call]],
    domain: Shape,
    inputs: Sequence[VarHandle],
    outputs: Sequence[VarHandle],
) -> Formula:
    """A number that is not among the `inputs` becomes a constant."""
    arguments = {var: number for number, var in enumerate(inputs)}
    values: list[Value] = []
    numbers: dict[VarHandle | Value, int] = {}

    def operand(var: VarHandle, dtype: DType, extent: Extent) -> Value:
        spec = typed(var)
        if var not in arguments:
            return Constant(scalar_of(var.value, dtype).tobytes(), dtype)
        if spec.weak:
            return Number(arguments[var], dtype, type(spec.example))
        first = len(domain) - (extent is Extent.ROWS) - spec.ndim
        axes = (None if dim == 1 else first + axis for axis, dim in enumerate(spec.shape))
        return Load(arguments[var], spec.dtype, tuple(axes))

    def read(var: VarHandle, dtype: DType, extent: Extent) -> int:
        key = var if var in numbers else operand(var, dtype, extent)
        if key not in numbers and not isinstance(key, VarHandle):
            numbers[key] = len(values)
            values.append(key)
        return numbers[key]

    for op, call in calls:
        spec = typed(op.outputs[0])
        extent = extent_of(spec.shape, domain)
        if sums_columns(op):
            extent = Extent.TOTALS if spec.ndim == 1 else Extent.ROW_OF_TOTALS
        assert extent is not None
        over = Extent.ALL if isinstance(op, Reduce) else extent
        reads = [read(var, dtype, over) for var, dtype in zip(op.inputs, call.takes, strict=True)]
        numbers[op.outputs[0]] = len(values)
        values.append(Step(call, tuple(reads), extent))
    return Formula(len(domain), tuple(values), tuple(numbers[var] for var in outputs))
