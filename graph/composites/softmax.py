"""Softmax, log-sum-exp and cross entropy. Their ops fuse as they are, once two things are gone:
the gradient of the shift by a row's maximum, and the gather of each row's label.
"""

from typing import NamedTuple

import numpy as np

from oarlock.graph.composites.editor import (
    Editor,
    behind_views,
    is_plain,
    made_by,
    made_by_ufunc,
    only_adds_axes,
    reduces_rows,
)
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Shape, hint, same
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Arange
from oarlock.handles.ops.elementwise import Cast, StopGradient, Ufunc, Where
from oarlock.handles.ops.indexing import GetItem
from oarlock.handles.ops.reductions import Reduce
from oarlock.handles.ops.selection import OPERAND
from oarlock.handles.ops.shapes import Reshape


class _Change(NamedTuple):
    """What adding d to a row's shift does to a value: it gains `adds` * d, or exp(`scales` * d)."""

    adds: int = 0
    scales: int = 0


_UNCHANGED = _Change()


def stop_gradient_of_shift(editor: Editor, op: OpHandle) -> None:
    """If `op` finds each row's maximum, and any other shift would give the same results."""
    if isinstance(op, Reduce) and reduces_rows(op, "max") and _cancels(editor, op):
        again = Reduce(op.method, op.axes, op.keepdims, op.dtype, op.may_be_empty)
        editor.replace(op, StopGradient(), editor.insert(op, again, *op.inputs))


def _cancels(editor: Editor, top: OpHandle) -> bool:
    rows = top.inputs[0].shape[:-1]
    changes = {top.outputs[0]: _Change(adds=1)}
    waiting = {id(op): op for op in editor.readers(top.outputs[0])}
    while waiting:
        op = waiting.pop(id(min(waiting.values(), key=editor.place_of)))
        change = _change(op, [changes.get(var, _UNCHANGED) for var in op.inputs])
        if change is None:
            return False
        # Each value's first axes must be the rows, or a row would meet another's shift.
        shapes = [var.shape for var in (*op.inputs, *op.outputs) if var in changes]
        shapes.append(op.outputs[0].shape)
        if any(
            not _fit(shape[: len(rows)], rows) or len(shape) > len(rows) + 1 for shape in shapes
        ):
            return False
        if isinstance(op, Ufunc) and len({*map(len, shapes)}) > 1:
            return False
        if (
            isinstance(op, Reduce | GetItem)
            and not only_adds_axes(op)
            and len(shapes[0]) == len(rows)
        ):
            return False
        if change != _UNCHANGED:
            changes[op.outputs[0]] = change
            waiting |= {id(reader): reader for reader in editor.readers(op.outputs[0])}
    return changes.keys().isdisjoint(editor.graph.outputs)


def _fit(a: Shape, b: Shape) -> bool:
    """`len(x)` gives a number where another shape has the rows' symbol."""
    return len(a) == len(b) and all(map(same, a, b))


def _change(op: OpHandle, given: list[_Change]) -> _Change | None:
    """None if it is not as simple as that."""
    if not is_plain(op) or not op.inputs or isinstance(op, StopGradient):
        return None
    first, last = given[0], given[-1]
    adds, scales = any(x.adds for x in given), any(x.scales for x in given)
    if only_adds_axes(op) or _labels_of(op) or (reduces_rows(op, "sum") and not adds):
        return first
    ufunc = op.ufunc if type(op) is Ufunc else None
    if ufunc in (np.add, np.subtract) and not scales:
        return _Change(adds=first.adds + (last.adds if ufunc is np.add else -last.adds))
    if ufunc in (np.multiply, np.divide) and not adds:
        return _Change(
            scales=first.scales + (last.scales if ufunc is np.multiply else -last.scales)
        )
    if (ufunc is np.exp and not scales) or (ufunc is np.log and not adds):
        return _Change(first.scales, first.adds)
    return _Change(adds=-first.adds, scales=first.scales) if ufunc is np.negative else None


def _labels_of(op: OpHandle) -> VarHandle | None:
    """If it takes one element from each row, then which."""
    if type(op) is not GetItem or not is_plain(op) or len(op.inputs) < 3:
        return None
    x, *counters, labels = op.inputs
    rows, result = x.shape[:-1], op.outputs[0].shape
    if op.index != (OPERAND,) * (len(rows) + 1) or not (
        _fit(result, rows) or _fit(result, (*rows, 1))
    ):
        return None
    for axis, (counter, size) in enumerate(zip(counters, rows, strict=True)):
        wanted = (hint(size), *[1] * (len(result) - axis - 1))
        source = behind_views(counter, [])
        is_constant = (
            source.source is Source.CONSTANT and np.asarray(source.value).dtype.kind == "i"
        )
        counts = is_constant and np.array_equal(np.ravel(source.value), np.arange(hint(size) or 0))
        counts |= bool(made_by(source, Arange)) and source.shape == (size,)
        if not counts or tuple(map(hint, counter.shape))[-len(wanted) :] != wanted:
            return None
    is_whole = labels.spec and labels.spec.dtype.kind in "iu" and _fit(labels.shape, result)
    return labels if is_whole else None


def pick_by_comparing(editor: Editor, op: OpHandle) -> None:
    """Take each row's label by a mask and a sum, which fuse, and whose gradients do."""
    labels = _labels_of(op)
    x = op.inputs[0] if labels else None
    if not (labels and x and x.spec and x.spec.dtype.kind == "f"):
        return
    is_shifted = any(reduces_rows(reader, "max") for reader in editor.readers(x))
    columns, axis = x.spec.shape[-1], x.spec.ndim - 1
    if type(columns) is not int or not 1 < columns < 2**31:
        return
    if not (is_shifted or made_by_ufunc(x, np.subtract, np.divide, np.log)):
        return
    numbers = editor.insert(op, Cast(np.dtype(np.int32)), editor.insert(op, Arange(columns)))
    chosen = editor.insert(op, GetItem((OPERAND,)), numbers, labels)  # which checks the bounds
    keepdims = len(labels.shape) > axis
    chosen = chosen if keepdims else editor.insert(op, GetItem((..., None)), chosen)
    is_chosen = editor.insert(op, Ufunc(np.equal), numbers, chosen)
    masked = editor.insert(op, Where(), is_chosen, x, 0)
    picked = editor.insert(op, Reduce("sum", (axis,), keepdims), masked)
    editor.replace(op, Reshape(op.outputs[0].shape), picked)
