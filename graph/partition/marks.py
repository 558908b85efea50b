"""Marked code is meant to see one micro-batch. It is taken from a second trace, on one piece."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from oarlock.devices.base.errors import TraceError
from oarlock.graph.graph import Graph
from oarlock.graph.reach import ancestors, descendants, sources
from oarlock.handles.comm.copy_cross_scope import CarryOpHandle, CopyCrossScopeOpHandle
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle


def is_in_block(op: OpHandle) -> bool:
    return any(inner.per_microbatch for inner in op.with_sub_graphs())


def marked_ops(ops: Sequence[OpHandle], outputs: Sequence[VarHandle]) -> set[int]:
    """By id: a `per_microbatch` block, what follows from a `carry`, and what only leads to one."""
    carries = [op for op in ops if isinstance(op, CarryOpHandle)]
    copies = [op for op in ops if isinstance(op, CopyCrossScopeOpHandle)]
    carried = descendants(ops, [op.outputs[0] for op in carries])
    marked = {id(op) for op in (*carries, *copies)}
    marked |= {id(op) for op in ops if is_in_block(op) or not carried.isdisjoint(op.inputs)}
    read = {var for op in ops for var in op.inputs}
    effects = (op for op in ops if id(op) not in marked and read.isdisjoint(op.outputs))
    ends = [*outputs, *(var for op in effects if not op.pure for var in op.inputs)]
    plain = ancestors(ops, ends, lambda op: carried.isdisjoint(op.outputs))
    handed = ancestors(ops, [op.inputs[0] for op in copies])
    return marked | {
        id(op) for op in ops if not handed.isdisjoint(op.outputs) and plain.isdisjoint(op.outputs)
    }


def leads_to_carrying(ops: Sequence[OpHandle]) -> set[VarHandle]:
    """The values that are handed on, or meet a carried value that follows from the batch."""
    fed = descendants(ops, sources(ops, Source.FEED))
    copies = [op for op in ops if isinstance(op, CopyCrossScopeOpHandle)]
    names = {op.name for op in copies if op.inputs[0] in fed}
    carries = (op for op in ops if isinstance(op, CarryOpHandle) and op.name in names)
    carried = descendants(ops, [op.outputs[0] for op in carries])
    meeting = (op for op in ops if not carried.isdisjoint(op.inputs) and not is_in_block(op))
    return ancestors(ops, [var for op in (*copies, *meeting) for var in op.inputs])


def refuse_mixing_before_carry(op: OpHandle) -> TraceError:
    return TraceError(
        f"{op.label} works across the batch's rows, and its result goes into code that carries "
        "values from one micro-batch to the next. It is not clear whether it is to see one "
        "micro-batch or the whole batch. For one micro-batch, put it in "
        "`with ol.per_microbatch():`. For the whole batch, use microbatches=1"
        + ". If this op treats each row by itself, say rowwise=True"
        * (not op.pure),
        str(op.line),
    )


def site_of(op: OpHandle) -> Hashable:
    return op.site, op.line, op.label, len(op.outputs)


def counterparts(whole: Graph, piece: Graph) -> list[tuple[OpHandle, OpHandle]]:
    """The ops that both traces have. One in a loop over the rows comes unequally often."""
    sites: defaultdict[Hashable, tuple[list[OpHandle], list[OpHandle]]]
    sites = defaultdict(lambda: ([], []))
    for side, graph in enumerate((whole, piece)):
        for op in graph.ops:
            if op.line is not None:
                sites[site_of(op)][side].append(op)
    return [pair for a, b in sites.values() if len(a) == len(b) for pair in zip(a, b, strict=True)]
