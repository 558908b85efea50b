"""Parting the pieces' ops from those that run once, so that no edge leads from scope to scope."""

from collections.abc import Sequence

from oarlock.graph.graph import Graph
from oarlock.graph.placement.phases import FINAL_PHASE
from oarlock.handles.comm.copy_cross_scope import Put, Take, To
from oarlock.handles.comm.pieces import GatherPieces, Scatter, SplitWhole
from oarlock.handles.ir.layout import Partial
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import VarHandle


def separate_scopes(graph: Graph) -> None:
    """Each gather and scatter becomes a Put and a Take, which the plans link by their name.

    So pieces whose graphs differ, as their marked code may, still meet in the same joins.
    """
    ops, graph.ops = graph.live_ops(graph.outputs), []
    count = 0
    for op in ops:
        if not isinstance(op, GatherPieces | Scatter):
            graph.ops.append(op)
            continue
        what = op.layout.ufunc.__name__ if isinstance(op.layout, Partial) else op.label.lower()
        name, count = f"@{what}{count}" + f".{op.phase}" * (op.phase < FINAL_PHASE), count + 1
        values, makers = op.inputs, [var.producer for var in op.inputs if var.producer]
        sender = max(makers, key=lambda maker: maker.phase, default=None)
        for var in values:
            var.readers = [reader for reader in var.readers if reader is not op]
        to = To.WHOLE if op.once else To.EACH if op.layout else To.ALL
        if isinstance(op, Scatter) and op.layout:
            values = _add(graph, SplitWhole(op.layout.axis, op.spec), values, op, sender)
        _add(graph, Put(name, to=to), values, op, sender)
        new: OpHandle
        if op.once:
            new = op.detached(crosses=False)
            new.inputs = _add(graph, Take(name), [], op)
        else:
            new = _marked(Take(name, op.spec), op)
        new.outputs, new.waits = op.outputs, op.waits
        graph.link(new)


def _marked(new: OpHandle, like: OpHandle) -> OpHandle:
    new.stage, new.line, new.backward = like.stage, like.line, like.backward
    new.once, new.phase = like.once, like.phase
    return new


def _add(
    graph: Graph,
    new: OpHandle,
    inputs: Sequence[VarHandle],
    like: OpHandle,
    sender: OpHandle | None = None,
) -> list[VarHandle]:
    """An op with inputs belongs to the other scope, and there to `sender` if there is one."""
    _marked(new, like)
    if inputs:
        new.once = not like.once
        new.stage, new.phase = (
            (sender.stage, sender.phase) if sender else (like.stage, like.phase - 1)
        )
    return graph.append(new, inputs)
