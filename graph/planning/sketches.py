"""Each segment as the simulator sees it: what it costs, and what must have happened before it."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from oarlock.devices.base import tree
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Variables
from oarlock.devices.base.sketch import Cost, Need, Order, Sizes
from oarlock.devices.base.topology import Work
from oarlock.devices.base.values import ShapeOnlyArray, numbers_of
from oarlock.devices.simulator.memory import nbytes_of
from oarlock.graph.analysis.costs import (
    Buffers,
    Evaluator,
    bytes_symbol,
    effort_of,
    estimate_sizes,
    steps_symbol,
    values_of,
    viewed,
    work_of,
)
from oarlock.graph.codegen.lower import Feed, Lowered, size_feed
from oarlock.graph.placement.segments import Segment
from oarlock.handles.comm.copy_cross_scope import Put, Take
from oarlock.handles.comm.pieces import SplitWhole
from oarlock.handles.comm.transfer import AccumulateOpHandle, TransferOpHandle, rows_name
from oarlock.handles.control.loop import Loop, Steps
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Size, hint, symbols
from oarlock.handles.ir.var_handle import DummyVarHandle, Source, VarHandle
from oarlock.handles.ops.creation import Measure

_MOST_SIZES = 64  # for which a segment's work is remembered


def sketched(lowered: Lowered) -> dict[str, "SegmentSketch"]:
    """By segment. Each device is now also fed its symbols, under names that no code reads."""
    graph = _Graph(lowered)
    for place, segments in lowered.on.items():
        for once in {segment.once for segment in segments}:
            ops = [op for segment in segments if segment.once == once for op in segment.ops]
            shapes = tuple(var.shape for var in values_of(ops))
            shapes += tuple(op.spec.shape for op in ops if isinstance(op, SplitWhole) and op.spec)
            known = dict.fromkeys(size_feed(s.name) for s in symbols(shapes) if s.hint is not None)
            lowered.feeds[place] += [Feed(name, name, False, once) for name in known]
    return {segment.name: SegmentSketch(segment, graph) for segment in lowered.segments}


class _Graph:
    """What the sketches need of a Lowered. They must not hold it, or its code is never dropped."""

    def __init__(self, lowered: Lowered) -> None:
        self.names, self.home, self.on = lowered.names, lowered.home, lowered.on
        self.in_place = lowered.in_place
        self.numbered = {op.graph_number: op for op in lowered.graph.ops}
        self._buffers: dict[Place, Buffers] = {}

    def buffers(self, place: Place) -> Buffers:
        if place not in self._buffers:
            self._buffers[place] = Buffers(self.on[place], self.in_place)
        return self._buffers[place]


def _writer(var: VarHandle) -> OpHandle | None:
    op = var.producer
    return op.inputs[0].producer if isinstance(op, TransferOpHandle) else op


class SegmentSketch:
    def __init__(self, segment: Segment, graph: _Graph) -> None:
        self._segment, self._graph, self._ops = segment, graph, segment.ops
        self.backward = segment.backward
        self._known: dict[Hashable, Cost] = {}

    @property
    def adds_gradients(self) -> bool:
        return any(
            isinstance(op, AccumulateOpHandle) for o in self._ops for op in o.with_sub_graphs()
        )

    @cached_property
    def depends_on_data(self) -> bool:
        specs = (var.spec for var in values_of(self._ops))
        return bool(self._tables) or any(not x or None in map(hint, x.shape) for x in specs)

    @cached_property
    def constant_bytes(self) -> int:
        def is_first_read_here(var: VarHandle) -> bool:
            return self._graph.home.get(id(var.readers[0]), self._segment) is self._segment

        constants = {var for var in values_of(self._ops) if var.source is Source.CONSTANT}
        return sum(
            nbytes_of(var.value) for var in constants if var.readers and is_first_read_here(var)
        )

    @cached_property
    def _undeclared(self) -> list[tuple[str, str]]:
        """For each value with no type: the size that counts its bytes, and its names."""
        names, found = self._graph.names, []
        for var in self._evaluator.undeclared:
            sent = (r.outputs[0] for r in var.readers if isinstance(r, TransferOpHandle))
            found += [
                (bytes_symbol(var), name) for name in (names[var], *map(names.outgoing, sent))
            ]
        return found

    def _edges(self) -> list[tuple[VarHandle, OpHandle, OpHandle]]:
        """Each value that comes from another segment, with its writer and a reader."""
        return [
            (var, writer, op)
            for op in self._ops
            for var in (*op.inputs, *op.waits)
            if (writer := _writer(var)) and self._graph.home[id(writer)] is not self._segment
        ]

    @cached_property
    def needs(self) -> dict[str, Need]:
        names = self._graph.names
        return {
            names[var]: Need(writer.label_and_line, reader.label_and_line, names.outgoing(var))
            for var, writer, reader in reversed(self._edges())
            if not isinstance(var, DummyVarHandle)
        }

    @cached_property
    def takes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for op in reversed(self._ops):
            names = [var.name for var in op.inputs if var.source is Source.PARAMETER]
            if isinstance(op, Take):  # from the main scope, or from another
                names += [op.name, Put(op.name).slot]
            found |= dict.fromkeys(names, op.label_and_line)
        return found

    @cached_property
    def hands_on(self) -> dict[str, str]:
        return {op.slot: op.label_and_line for op in self._ops if isinstance(op, Put)}

    @cached_property
    def follows(self) -> list[Order]:
        numbered, home = self._graph.numbered, self._graph.home
        pairs = [(writer, reader) for _, writer, reader in self._edges()]
        pairs += [(numbered[n], op) for op in self._ops for n in op.writes_after if n in numbered]
        first = {home[id(earlier)]: (earlier, later) for earlier, later in reversed(pairs)}
        first.pop(self._segment, None)
        return [Order(s.name, a.label_and_line, b.label_and_line) for s, (a, b) in first.items()]

    @cached_property
    def instances(self) -> list[tuple[Hashable, str]]:
        return [(op.state, op.label_and_line) for op in self._ops if op.state is not None]

    @cached_property
    def flaws(self) -> list[str]:
        """An op that computes into a buffer which a later one, or a send, has yet to read."""
        flaws, earlier = [], set()
        for op in self._ops:
            stale = [self._graph.in_place[id(op)]] if id(op) in self._graph.in_place else []
            earlier.add(id(op))
            for var in stale:  # which grows by the views of it
                for reader in var.readers:
                    if id(reader) not in earlier or isinstance(reader, TransferOpHandle):
                        flaws.append(
                            f"{op.label_and_line} overwrites what "
                            f"{reader.label_and_line} has yet to read"
                        )
                    elif viewed(reader) is var:
                        stale += reader.outputs
        return flaws

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._ops, self._graph.buffers(self._segment.place))

    @cached_property
    def _showing(self) -> list[tuple[str, str, int | None]]:
        """A symbol, a name in the micro scope, and an axis of its value or None for itself."""
        names = self._graph.names
        found: list[tuple[str, str, int | None]] = []
        for symbol in self._evaluator.symbols:
            found += [(symbol, size_feed(symbol), None), (symbol, symbol, None)]
        for op in self._ops if self.depends_on_data else ():
            if isinstance(op, Steps) and (length := op.inputs[0]).spec and length.spec.weak:
                found.append((str(op.outputs[0].shape[0]), names[length], None))
            is_sent = isinstance(op, TransferOpHandle)
            for var in (*op.inputs, *op.outputs):
                name = names.outgoing(var) if is_sent and var.producer is op else names[var]
                for axis, dim in enumerate(var.spec.shape if var.spec else ()):
                    if isinstance(dim, Size) and dim.symbol and dim.symbol.hint is None:
                        found.append((dim.symbol.name, name, axis))
        return list(dict.fromkeys(found))

    @cached_property
    def _tables(self) -> list[tuple[str, str]]:
        """For each loop, the size that counts its steps and the name of the value that tells it."""
        loops = (op for op in self._ops if isinstance(op, Loop))
        return [(steps_symbol(op), self._graph.names[op.counter]) for op in loops if op.counter]

    def observe(self, micro: Variables, sizes: Sizes) -> None:
        for symbol, name, axis in self._showing:
            if symbol not in sizes and (value := micro.get(name)) is not None:
                sizes[symbol] = value if axis is None else numbers_of(value).shape[axis]
        for size, name in self._undeclared:
            if name in micro:
                sizes.setdefault(size, sum(map(nbytes_of, tree.flatten(micro[name])[0])))
        for steps, name in self._tables:
            if type(table := micro.get(name)) is Offsets:
                sizes[steps] = len(table.ranking.counts)
            elif type(table) is int:
                sizes[steps] = table

    def least_step(self, sizes: Sizes) -> Work:
        estimate_sizes(self._ops, sizes := sizes.copy())
        shapes = self._evaluator.at({name: sizes.get(name, 1) for name in self._evaluator.symbols})
        bodies = (op.sub_graph for outer in self._ops for op in outer.with_sub_graphs())
        works = [effort_of(body.ops, shapes, sizes) for body in bodies if body]
        return min(works, key=lambda work: (work.ops, work.nbytes))

    def cost(self, sizes: Sizes) -> Cost:
        names = self._evaluator.symbols
        key = tuple(map(sizes.get, names))
        if None in key:
            estimate_sizes(self._ops, sizes)
            key = tuple([sizes.get(name, 1) for name in names])
        key += tuple([sizes.get(size) for size, _ in self._tables + self._undeclared])
        cost = self._known.get(key)
        if cost is None:
            if len(self._known) >= _MOST_SIZES:
                self._known.clear()
            shapes = self._evaluator.at({name: sizes.get(name, 1) for name in names})
            work = work_of(self._ops, self._graph.buffers(self._segment.place), shapes, sizes)
            cost = self._known[key] = Cost(work, *self._outlined(shapes, sizes))
        return cost

    def _outlined(self, shapes: Any, sizes: Sizes) -> tuple[Variables, list[tuple[str, Any]]]:
        def shape_only(var: VarHandle) -> Any:
            if isinstance(var.producer, Measure):
                return sizes.get(var.producer.symbol)
            if isinstance(var.producer, SplitWhole) and (spec := var.producer.spec):
                shape = tuple(size or 1 for size in spec.at(sizes).shape)
                return defaultdict(lambda: ShapeOnlyArray(shape, spec.dtype))
            return var.spec and ShapeOnlyArray(shapes[var], var.spec.dtype)

        sent, rows = {}, []
        for op in (inner for outer in self._ops for inner in outer.with_sub_graphs()):
            if isinstance(op, TransferOpHandle):
                sent[self._graph.names.outgoing(op.outputs[0])] = shape_only(op.inputs[0])
            elif isinstance(op, Put):
                sent[op.slot] = shape_only(op.inputs[0])
            elif isinstance(op, AccumulateOpHandle) and op.is_sparse:
                rows.append((rows_name(op.parameter), shape_only(op.inputs[0])))
        return sent, rows
