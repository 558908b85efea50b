"""Marked code is meant to see one micro-batch. It is taken from a second trace, on one piece."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import indexOf

from oarlock.devices.base.errors import TraceError
from oarlock.graph.graph import Graph
from oarlock.graph.reach import ancestors, descendants, sources
from oarlock.handles.comm.copy_cross_scope import CarryOpHandle, CopyCrossScopeOpHandle
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.elementwise import Identity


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


def _by_site(whole: Graph, piece: Graph) -> Iterable[tuple[list[OpHandle], list[OpHandle]]]:
    sites: defaultdict[Hashable, tuple[list[OpHandle], list[OpHandle]]]
    sites = defaultdict(lambda: ([], []))
    for side, graph in enumerate((whole, piece)):
        for op in graph.ops:
            if op.line is not None:
                sites[site_of(op)][side].append(op)
    return sites.values()


def counterparts(whole: Graph, piece: Graph) -> list[tuple[OpHandle, OpHandle]]:
    """The ops that both traces have. One in a loop over the rows comes unequally often."""
    sites = _by_site(whole, piece)
    return [pair for a, b in sites if len(a) == len(b) for pair in zip(a, b, strict=True)]


def align(whole: Graph, piece: Graph) -> None:
    """Give a counterpart to each unmarked value that marked code reads.

    Python may have computed it by other ops in the two traces, as a loop over the rows does. Its
    readers still show which two values are one, and each of them then goes through an Identity.
    """
    ops, pairs = piece.live_ops(piece.outputs), counterparts(whole, piece)
    wholes = {y: x for a, b in pairs for x, y in zip(a.outputs, b.outputs, strict=True)}
    marked = marked_ops(ops, piece.outputs)
    reached = descendants(ops, [var for op in ops if id(op) in marked for var in op.outputs])
    for a, b in _by_site(whole, piece):
        groups = [([x], [y]) for x, y in zip(a, b, strict=True)] if len(a) == len(b) else [(a, b)]
        for theirs, ours in groups:
            if not any(id(op) in marked or not reached.isdisjoint(op.inputs) for op in ours):
                continue
            for at, x, y in _common_inputs(theirs, ours):
                is_paired = wholes.get(y) is x or bool(x.source and y.source)
                if not is_paired and id(y.producer) not in marked:
                    site = object()
                    _read_through_identity(whole, theirs, at, site)
                    _read_through_identity(piece, ours, at, site)


def _common_inputs(
    theirs: Sequence[OpHandle], ours: Sequence[OpHandle]
) -> Iterator[tuple[int, VarHandle, VarHandle]]:
    """Each place at which all ops of a trace read one array, with that array in either trace."""
    if not theirs or ours[0].sub_graph or len({len(op.inputs) for op in (*theirs, *ours)}) > 1:
        return
    for at in range(len(ours[0].inputs)):
        read = [var for ops in (theirs, ours) for var in {op.inputs[at] for op in ops}]
        arrays = (
            var.spec and var.spec.is_dense and var.source is not Source.CONSTANT for var in read
        )
        if len(read) == 2 and all(arrays):
            yield at, read[0], read[1]


def _read_through_identity(
    graph: Graph, readers: Sequence[OpHandle], at: int, site: Hashable
) -> None:
    first, op = readers[0], Identity()
    var = first.inputs[at]
    op.site, op.line, op.stage = site, first.line, (var.producer or first).stage
    op.sub_scope = var.producer.sub_scope if var.producer else None
    (new,) = graph.append(op, [var])
    graph.ops.insert(indexOf(map(id, graph.ops), id(first)), graph.ops.pop())
    for reader in readers:
        graph.rewire(reader, [*reader.inputs[:at], new, *reader.inputs[at + 1 :]])
