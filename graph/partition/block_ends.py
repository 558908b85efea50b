"""Where a block's values reach other code, the two traces must have an op in common.

Python may run a block by other ops for a piece than for the whole batch, as under `if len(x) > 3`.
"""

from collections.abc import Sequence

from oarlock.devices.base.errors import TraceError
from oarlock.graph.graph import Graph
from oarlock.graph.partition.marks import (
    by_site,
    counterparts,
    is_in_block,
    placed_inputs,
    read_through_identity,
    whole_values,
)
from oarlock.graph.tracing.recorder import Recorder, identical
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import symbols
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.reductions import Reduce


def end_blocks_alike(whole: Graph, piece: Graph) -> None:
    """Their readers show which two values are one. Each is then read through a marked Identity."""
    pairs = counterparts(whole, piece)
    wholes = whole_values(pairs)
    groups = [([a], [b]) for a, b in pairs]
    groups += [(a, b) for a, b in by_site(whole, piece) if len(a) != len(b)]
    for theirs, ours in groups:
        xs, ys = _read_outside_blocks(theirs), _read_outside_blocks(ours)
        if [at for at, _ in xs] == [at for at, _ in ys]:
            for (at, x), (_, y) in zip(xs, ys, strict=True):
                if wholes.get(y) is not x and (end := _block_op(y) or _block_op(x)):
                    site = object()
                    x = _mark(whole, x, end, site, theirs, at)
                    wholes[_mark(piece, y, end, site, ours, at)] = x
    for at, (x, y) in enumerate(zip(whole.outputs, piece.outputs, strict=True)):
        if wholes.get(y) is not x and (end := _block_op(y) or _block_op(x)):
            site = object()
            whole.outputs[at] = _mark(whole, x, end, site)
            piece.outputs[at] = _mark(piece, y, end, site)
    for graph in (whole, piece):
        _refuse_unpaired_rows(graph, {*wholes, *wholes.values()})


def _refuse_unpaired_rows(graph: Graph, paired: set[VarHandle]) -> None:
    for op in graph.live_ops(graph.outputs):
        read = (var for _, var in _read_outside_blocks([op]) if var not in paired)
        if any(_block_op(var) and symbols(var.shape) for var in read):
            raise TraceError(
                "this reads rows that a block made, but Python runs this line differently for a "
                "micro-batch than for the whole batch. Put it, with the loop or the `if` around "
                "it, in `with ol.per_microbatch():` too",
                str(op.line),
            )


def _block_op(var: VarHandle) -> OpHandle | None:
    return var.producer if var.producer and var.producer.per_microbatch else None


def _read_outside_blocks(ops: Sequence[OpHandle]) -> list[tuple[int, VarHandle]]:
    return placed_inputs(op for op in ops if op.line and not is_in_block(op))


def _mark(
    graph: Graph,
    var: VarHandle,
    end: OpHandle,
    site: object,
    ops: Sequence[OpHandle] = (),
    at: int = 0,
) -> VarHandle:
    new = read_through_identity(graph, ops, at, var, end)
    assert new.producer is not None
    new.producer.per_microbatch, new.producer.site = True, site
    return new


def refuse_blocks_that_follow_len(whole: Recorder, piece: Recorder) -> None:
    """Outside a block `len(x)` is the whole batch's, but the piece's trace has seen its own."""
    lines = [
        line for line in whole.blocks | piece.blocks if whole.blocks[line] != piece.blocks[line]
    ]
    if piece.lengths_read == {False}:
        pairs = counterparts(whole.graph, piece.graph)
        means = {a.site for a, _ in pairs if isinstance(a, Reduce)}  # which divide by their own
        differing = (a for a, b in pairs if a.per_microbatch and _differ(a, b))
        lines += [op.line for op in differing if op.line and op.site not in means]
    for line in lines:
        raise TraceError(
            "this block depends on the number of rows outside it, and Python runs this line "
            "differently for a micro-batch than for the whole batch. Move the loop, the `if` or "
            "the len() into the block, or use x.shape[0] and ol.arange, which Python does not see",
            str(line),
        )


def _differ(a: OpHandle, b: OpHandle) -> bool:
    """In a constant."""
    pairs = zip(a.inputs, b.inputs, strict=False)
    constants = [(x, y) for x, y in pairs if x.source is y.source is Source.CONSTANT and x.spec]
    return any(x.spec and x.spec.is_dense and not identical(x.value, y.value) for x, y in constants)
