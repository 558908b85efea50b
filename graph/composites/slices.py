"""The gradient of an array that was cut into slices, as one concatenation.

Each slice's own gradient is a whole array of zeros with that slice filled in, and they are added.
"""

from typing import NamedTuple

import numpy as np

from oarlock.graph.composites.editor import Editor, is_plain, made_by, number_of
from oarlock.graph.graph import Graph
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.creation import Full
from oarlock.handles.ops.elementwise import Ufunc
from oarlock.handles.ops.indexing import SetItem
from oarlock.handles.ops.shapes import Concatenate


class _Piece(NamedTuple):
    axis: int
    start: int
    stop: int
    value: VarHandle
    op: OpHandle


def concatenate_slices(graph: Graph) -> None:
    editor = Editor(graph)
    pieces: dict[VarHandle, list[_Piece]] = {}
    for op in (op for op in editor.ops if op.backward):
        if type(op) is SetItem and (piece := _piece(op)):
            pieces[op.outputs[0]] = [piece]
        elif type(op) is Ufunc and op.ufunc is np.add and all(map(pieces.get, op.inputs)):
            if not is_plain(op) or any(var.spec != op.outputs[0].spec for var in op.inputs):
                continue
            parts = sorted((p for var in op.inputs for p in pieces[var]), key=lambda p: p.start)
            pieces[op.outputs[0]], axis = parts, parts[0].axis
            edges = [0, *(part.stop for part in parts)]
            is_whole = edges == [*(part.start for part in parts), op.outputs[0].shape[axis]]
            if is_whole and all((part.axis, part.op.stage) == (axis, op.stage) for part in parts):
                editor.replace(op, Concatenate(axis), *(part.value for part in parts))
    editor.finish()


def _piece(op: SetItem) -> _Piece | None:
    """If it fills a run along one axis of zeros."""
    zeros = made_by(op.inputs[0], Full)
    if not (zeros and number_of(zeros.inputs[0]) == 0 and is_plain(op)):
        return None
    index, shape, value = [*op.index], op.outputs[0].shape, op.inputs[1]
    if ... in index:
        at = index.index(...)
        index[at : at + 1] = [slice(None)] * (len(shape) - len(index) + 1)
    cuts = [(axis, item) for axis, item in enumerate(index) if item != slice(None)]
    if len(cuts) != 1:
        return None
    ((axis, cut),) = cuts
    if type(cut) is not slice or cut.step not in (None, 1) or type(shape[axis]) is not int:
        return None
    if not all(edge is None or type(edge) is int for edge in (cut.start, cut.stop)):
        return None
    start, stop, _ = cut.indices(shape[axis])
    filled = op.outputs[0].spec and op.outputs[0].spec.with_shape(
        (*shape[:axis], max(stop - start, 0), *shape[axis + 1 :])
    )
    return _Piece(axis, start, stop, value, op) if start < stop and value.spec == filled else None
