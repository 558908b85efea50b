"""The usual loss, a mean, as a sum of one term from each piece. It then needs no join at all."""

import math

import numpy as np

from oarlock.graph.partition.builder import Builder
from oarlock.handles.comm.pieces import GatherPieces
from oarlock.handles.ir.layout import Partial
from oarlock.handles.ir.sizes import hint
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import SizeValue
from oarlock.handles.ops.elementwise import Cast, Ufunc

_DEEPEST = 100


def as_sum(builder: Builder, var: VarHandle, depth: int = 0) -> VarHandle | None:
    """A value of the pieces whose sum is `var`, which is computed once, if there is a plain one."""
    op = var.producer
    if isinstance(op, GatherPieces) and op.layout == Partial(np.add):
        return op.inputs[0]
    if op is None or var.spec is None or var.spec.dtype.char not in "fd" or depth > _DEEPEST:
        return None
    ufunc = op.ufunc if isinstance(op, Ufunc) else None
    inputs: list[VarHandle | None]
    if isinstance(op, Cast) or ufunc in (np.negative, np.add, np.subtract):
        inputs = [as_sum(builder, x, depth + 1) for x in op.inputs]
    elif ufunc in (np.multiply, np.divide) and _is_plain_factor(op.inputs[1]):
        inputs = [as_sum(builder, op.inputs[0], depth + 1), _in_pieces(builder, op.inputs[1])]
    elif ufunc is np.multiply and _is_plain_factor(op.inputs[0]):
        inputs = [_in_pieces(builder, op.inputs[0]), as_sum(builder, op.inputs[1], depth + 1)]
    else:
        return None
    known = [x for x in inputs if x is not None]
    return builder.copy(op, known, [var.spec], False)[0] if len(known) == len(inputs) else None


def _is_plain_factor(var: VarHandle) -> bool:
    """With 0 or an infinity, terms of both signs would give NaN where their sum does not."""
    if isinstance(var.producer, SizeValue):
        return bool(hint(var.producer.size))
    is_number = var.source is Source.CONSTANT and not var.shape
    return is_number and bool(var.value) and math.isfinite(abs(var.value))


def _in_pieces(builder: Builder, factor: VarHandle) -> VarHandle:
    op = factor.producer
    return factor if op is None else builder.copy(op, [], [factor.spec], False)[0]
