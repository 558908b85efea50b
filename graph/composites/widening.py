"""A product with a matrix of narrow floats, which is never held whole in float32."""

from typing import Any

import numpy as np

from oarlock.devices.base.values import Array
from oarlock.graph.composites.editor import Editor, is_plain, made_by
from oarlock.graph.kernels.cpu.launch import CpuKernel
from oarlock.graph.kernels.cpu.product import product
from oarlock.graph.kernels.dtypes import is_narrow
from oarlock.graph.kernels.groups import elements_of, tally_of
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import Emitter, OpHandle
from oarlock.handles.ops.elementwise import Cast
from oarlock.handles.ops.products import MatMul
from oarlock.handles.ops.shapes import Transpose


class WideningProduct(MatMul):
    """`a @ b.astype(float32)`, for a stack of float32 and one matrix of narrow floats."""

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(product, *args, *[f"out={emit.out}"] * bool(emit.out))

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return (
            super().grad(index, g, out, *args) if index else bind(WideningProduct(), g, args[1].T)
        )


def recognise_widening(editor: Editor, op: OpHandle) -> None:
    if type(op) is not MatMul or not is_plain(op):
        return
    a, b = op.inputs
    transpose = made_by(b, Transpose)
    cast = made_by(transpose.inputs[0] if transpose else b, Cast)
    if not (cast and a.spec and b.spec and a.spec.dtype == b.spec.dtype == np.float32):
        return
    (narrow,) = cast.inputs
    is_matrix = narrow.spec and is_narrow(narrow.spec.dtype) and narrow.spec.ndim == 2
    if (
        is_matrix
        and elements_of(narrow)
        and CpuKernel.pays(tally_of(cast))
        and cast.stage == op.stage
    ):
        narrow = editor.insert(op, Transpose(transpose.axes), narrow) if transpose else narrow
        editor.replace(op, WideningProduct(), a, narrow)
