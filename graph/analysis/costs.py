"""What a segment does and holds, from the shapes in its ops."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oarlock.devices.base.place import DRIVER
from oarlock.devices.base.plan import Origin
from oarlock.devices.base.sketch import Sizes
from oarlock.devices.base.topology import Work
from oarlock.graph.placement.segments import Segment
from oarlock.handles.comm.copy_cross_scope import Put
from oarlock.handles.comm.gather import MakeSelectedRows
from oarlock.handles.comm.pieces import SplitWhole
from oarlock.handles.comm.state import WriteState, writes_into_state
from oarlock.handles.comm.transfer import AccumulateOpHandle, TransferOpHandle
from oarlock.handles.control.loop import Loop, Shapes
from oarlock.handles.control.routing import Route
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Shape, Size, symbols
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.indexing import SetItem
from oarlock.handles.ops.shapes import Reshape, Transpose
from oarlock.handles.ops.signals import Windows


def viewed(op: OpHandle) -> VarHandle | None:
    """The input whose memory the op's results share, if they have none of their own."""
    if isinstance(op, Reshape) and isinstance(op.inputs[0].producer, Transpose | Windows):
        return None  # NumPy has to copy
    if isinstance(op, MakeSelectedRows):
        return op.inputs[1]
    return op.inputs[0] if op.is_view else None


class Buffers:
    """One device's memory for one micro-batch: which values share it, and when each part is freed.

    A buffer is named by the first value in it.
    """

    def __init__(self, segments: Sequence[Segment], in_place: Mapping[int, VarHandle]) -> None:
        self.of: dict[VarHandle, VarHandle] = {}
        self.born: dict[int, list[VarHandle]] = {}  # by an op's id
        self.freed: dict[int, list[VarHandle]] = {}
        last: dict[VarHandle, OpHandle | None] = {}  # None: it is held until the call ends
        for segment in segments:
            for op in segment.ops:
                for var in op.inputs:
                    self._arrive(var, segment.ops[0])
                    if var in self.of and last.get(self.of[var], op) is not None:
                        last[self.of[var]] = _end_of_use(op, segment)
                shared = in_place.get(id(op)) or viewed(op)
                shared = op.inputs[0] if writes_into_state(op) else shared
                for var in () if isinstance(op, TransferOpHandle) else op.outputs:
                    if shared is None:
                        self.of[var], last[var] = var, op
                        self.born.setdefault(id(op), []).append(var)
                    elif shared in self.of:
                        self.of[var] = self.of[shared]
        for var, user in last.items():
            if user is not None:
                self.freed.setdefault(id(user), []).append(var)

    def _arrive(self, var: VarHandle, first: OpHandle) -> None:
        """A feed is counted from the call's start. In shared memory nothing else can reuse it."""
        is_freed = var.source is Source.FEED and var.place is not None and var.place.is_gpu
        if var not in self.of and (is_freed or isinstance(var.producer, TransferOpHandle)):
            self.of[var] = var
            if var.source is None:
                self.born.setdefault(id(first), []).append(var)


def _end_of_use(op: OpHandle, segment: Segment) -> OpHandle | None:
    if isinstance(op, TransferOpHandle):
        return None if op.outputs[0].place == DRIVER else segment.ops[-1]
    if isinstance(op, AccumulateOpHandle) and op.is_sparse:
        return None
    return segment.ops[-1] if isinstance(op, Put) else op


def values_of(ops: Sequence[OpHandle]) -> Iterator[VarHandle]:
    for op in (inner for outer in ops for inner in outer.with_sub_graphs()):
        yield from (*op.inputs, *op.outputs)
        yield from (*op.sub_graph.arguments, *op.sub_graph.results) if op.sub_graph else ()


def estimate_sizes(ops: Sequence[OpHandle], sizes: Sizes) -> None:
    """Where the data decides and has not shown it: as many rows as the op's inputs have at most.

    A branch gets an equal share of them. A ragged loop counts as one step on the rows of all.
    """
    for op in ops:
        arguments = op.sub_graph.arguments if op.sub_graph else ()
        dims = (dim for var in (*arguments, *op.inputs, *op.outputs) for dim in var.shape)
        unknown = {s.name for dim in dims if type(dim) is Size for s in symbols(dim)} - sizes.keys()
        if unknown:
            given = (v.spec for v in op.inputs if v.spec and v.source is not Source.PARAMETER)
            leading = [spec.at(sizes).shape[0] or 0 for spec in given if spec.ndim]
            share = op.count if isinstance(op, Route) else 1
            sizes |= dict.fromkeys(unknown, -(-max(leading, default=1) // share))
        if op.sub_graph:
            estimate_sizes(op.sub_graph.ops, sizes)


class Evaluator:
    """Many shapes at once. Python evaluates sizes far faster than their polynomials do."""

    def __init__(self, ops: Sequence[OpHandle], buffers: Buffers) -> None:
        counted = [
            v for op in ops for at in (buffers.born, buffers.freed) for v in at.get(id(op), ())
        ]
        makers = [var.producer for var in counted if var.producer and var.producer.sub_graph]
        values = dict.fromkeys([*values_of([*ops, *makers]), *counted])
        self.undeclared = [var for var in values if var.spec is None]
        known: dict[Shape, int] = {}  # most values share their shape with others
        self._numbers = {v: known.setdefault(v.spec.shape, len(known)) for v in values if v.spec}
        shapes = (*known,)
        guards: tuple[Any, ...] = tuple(
            inner.branch_rows for op in ops for inner in op.with_sub_graphs()
        )
        guards += tuple(op.spec.shape for op in ops if isinstance(op, SplitWhole) and op.spec)
        self.symbols = sorted({symbol.name for symbol in symbols((shapes, guards))})
        self._code = compile(repr(shapes), "<shapes>", "eval")

    def at(self, sizes: Sizes) -> Shapes:
        try:
            shapes = eval(self._code, {}, sizes)
        except ZeroDivisionError:  # by a size of a branch that has no rows
            shapes = eval(self._code, {}, {k: v or 1 for k, v in sizes.items()})
        return {var: shapes[number] for var, number in self._numbers.items()}


def bytes_symbol(var: VarHandle) -> str:
    """The size that counts the bytes of a value with no type. Unless it is seen, it has none."""
    return f"bytes of {var.name}.{var.version}"


def steps_symbol(loop: Loop) -> str:
    """The size that counts its steps. Unless its counter is seen, shapes have to tell."""
    return f"steps of {(loop.counter or loop.inputs[0]).name}"


def steps_of(loop: Loop, shapes: Shapes, sizes: Sizes) -> float:
    return sizes.get(steps_symbol(loop), loop.steps(shapes))


def is_skipped(op: OpHandle, sizes: Sizes) -> bool:
    guard = op.branch_rows
    return guard is not None and guard.symbol is not None and not sizes.get(guard.symbol.name, 1)


def nbytes(var: VarHandle, shapes: Shapes) -> int:
    spec, op = var.spec, var.producer
    if spec is None:
        return _tape_bytes(op, shapes) if isinstance(op, Loop) else 0
    return 0 if spec.weak else math.prod(shapes[var]) * spec.dtype.itemsize


def _tape_bytes(loop: Loop, shapes: Shapes) -> int:
    """A body returns a value for each of the loop's other results, and then what it saves."""
    assert loop.sub_graph is not None
    results = loop.sub_graph.results
    if loop.is_packed:
        return sum(nbytes(var, shapes) for var in set(results))
    saved = results[len(loop.outputs) - 1 :]
    return round(loop.steps(shapes)) * sum(nbytes(var, shapes) for var in saved if _is_new(var))


def _is_new(var: VarHandle) -> bool:
    return var.producer is not None and viewed(var.producer) is None


def effort_of(ops: Sequence[OpHandle], shapes: Shapes, sizes: Sizes) -> Work:
    """What the ops do, without what they hold."""
    totals: dict[str, Any] = defaultdict(float)
    for op in ops:
        _count(op, totals, shapes, sizes, 1, 1)
    return Work(**totals)


def work_of(ops: Sequence[OpHandle], buffers: Buffers, shapes: Shapes, sizes: Sizes) -> Work:
    held = peak = 0
    peak_op = ops[0]

    def size(var: VarHandle) -> int:
        if var.producer and is_skipped(var.producer, sizes):
            return 0
        return nbytes(var, shapes) or (0 if var.spec else sizes.get(bytes_symbol(var), 0))

    for op in ops:
        held += sum(map(size, buffers.born.get(id(op), ())))
        if held > peak:
            peak, peak_op = held, op
        held -= sum(map(size, buffers.freed.get(id(op), ())))
    origin = Origin(peak_op.label, str(peak_op.line or ""))
    return effort_of(ops, shapes, sizes)._replace(peak=peak, peak_op=origin, kept=held)


def _count(
    op: OpHandle, totals: dict[str, float], shapes: Shapes, sizes: Sizes, times: float, whole: float
) -> None:
    """It runs so many `times`, which together do what its shapes say `whole` times."""
    if isinstance(op, TransferOpHandle) or is_skipped(op, sizes):
        return
    totals["ops"] += times
    if isinstance(op, Loop) and op.sub_graph:
        steps = steps_of(op, shapes, sizes)
        for inner in op.sub_graph.ops:
            _count(inner, totals, shapes, sizes, times * steps, whole * (op.is_packed or steps))
        return
    if not op.pure and not isinstance(op, AccumulateOpHandle):
        specs = [v.spec and Spec(shapes[v], v.spec.dtype) for v in op.inputs]
        if (seconds := op.simulated_seconds(*specs)) is not None:
            totals["seconds"] += seconds * times
            return
    if viewed(op) is not None:
        return
    read, written = (sum(nbytes(v, shapes) for v in side) for side in (op.inputs, op.outputs))
    if writes_into_state(op) or (isinstance(op, SetItem) and whole > 1):  # as a loop's state is
        read = written = nbytes(op.inputs[1], shapes)
    elif isinstance(op, WriteState) and op.writes:
        read = 0
    elif isinstance(op, AccumulateOpHandle):
        written = 0 if op.is_sparse else round(2 * read * times / (whole or 1))
    totals["nbytes"] += whole * ((read if op.reads_all else min(read, written)) + written)
    if op.outputs and (spec := op.outputs[0].spec):
        result = shapes[op.outputs[0]]
        totals["functions"] += whole * math.prod(result) * op.is_transcendental
        flops = op.product_flops(result, *(shapes[var] for var in op.inputs if var.spec))
        itemsize = spec.dtype.itemsize
        totals["half_flops" if itemsize == 2 else "flops"] += whole * flops * max(itemsize / 4, 1)
