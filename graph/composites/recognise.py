"""The pass that finds composites, in a micro-batch's graph before it is differentiated."""

from collections.abc import Callable
from functools import partial

from oarlock.graph.autodiff.grad import depends_on_parameters
from oarlock.graph.composites.attention import recognise_attention
from oarlock.graph.composites.channels import keep_channels_last
from oarlock.graph.composites.convolution import Convolution
from oarlock.graph.composites.editor import Editor
from oarlock.graph.composites.softmax import pick_by_comparing, stop_gradient_of_shift
from oarlock.graph.composites.widening import recognise_widening
from oarlock.graph.graph import Graph
from oarlock.graph.kernels.backends import kernels_are_wanted
from oarlock.graph.kernels.cpu.launch import CpuKernel
from oarlock.graph.kernels.groups import elements_of
from oarlock.graph.kernels.kernel import Tally
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ops.indexing import GetItem
from oarlock.handles.ops.products import MatMul
from oarlock.handles.ops.reductions import Reduce

_CALLS = 5  # about as many as each composite stands for


def recognise_composites(graph: Graph, trains: bool) -> None:
    """Only where the arrays are large enough for kernels. Each value keeps its VarHandle."""
    if not kernels_are_wanted():
        return
    if any(type(op) is Convolution for op in graph.ops):
        keep_channels_last(editor := Editor(graph))
        editor.finish()
    if not any(map(_is_large, graph.ops)):
        return
    attend = partial(recognise_attention, trained=depends_on_parameters(graph.ops))
    rules: list[Callable[[Editor, OpHandle], None]] = [attend, recognise_widening]
    # These only serve gradients, and a sum would turn a picked -0.0 into 0.0.
    rules += [stop_gradient_of_shift, pick_by_comparing] if trains else []
    for rule in rules:
        editor = Editor(graph)
        for op in filter(_is_large, editor.ops):
            rule(editor, op)
        editor.finish()


def _is_large(op: OpHandle) -> bool:
    if type(op) not in (MatMul, Reduce, GetItem):
        return False
    elements = max(map(elements_of, op.inputs))
    return CpuKernel.pays(Tally(calls=_CALLS, elements=_CALLS * elements))
