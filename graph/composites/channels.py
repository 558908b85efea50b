"""Keeping the channels last from one convolution to the next.

Each layer moves them there and back. Element-wise ops are done before the move back, which then
meets the next layer's move and cancels it. So a norm, an activation and a residual sum fuse.
"""

from oarlock.graph.composites.editor import Editor, is_plain, made_by
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.elementwise import Cast, Ufunc, Where
from oarlock.handles.ops.indexing import GetItem
from oarlock.handles.ops.shapes import Transpose


def keep_channels_last(editor: Editor) -> None:
    unmoved: dict[VarHandle, VarHandle] = {}
    for op in editor.ops:
        editor.graph.rewire(op, [unmoved.get(var, var) for var in op.inputs])
        if not is_plain(op) or len(op.outputs) != 1 or (ndim := len(op.outputs[0].shape)) < 3:
            continue
        to_last, to_first = (0, *range(2, ndim), 1), (0, ndim - 1, *range(1, ndim - 1))
        moves = [made_by(var, Transpose) for var in op.inputs]
        sources = [move.inputs[0] if move and move.axes == to_first else None for move in moves]
        if type(op) is Transpose and op.axes == to_last and sources[0]:
            unmoved[op.outputs[0]] = sources[0]
        elif type(op) in (Ufunc, Where, Cast) and any(sources):
            pairs = zip(op.inputs, sources, strict=True)
            inputs = [source or _moved(editor, op, var, to_last) for var, source in pairs]
            editor.replace(op, Transpose(to_first), editor.insert(op, op.detached(), *inputs))


def _moved(editor: Editor, reader: OpHandle, var: VarHandle, axes: tuple[int, ...]) -> VarHandle:
    if not var.shape:
        return var
    if missing := len(axes) - len(var.shape):
        var = editor.insert(reader, GetItem((None,) * missing), var)
    return editor.insert(reader, Transpose(axes), var)
