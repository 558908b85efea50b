"""The graph: op handles joined by versioned VarHandles."""

from collections.abc import Iterable, Sequence
from operator import indexOf
from typing import Any

from oarlock.devices.base import limits
from oarlock.devices.base.errors import BadTypeError, BadValueError, whole_number
from oarlock.graph.dot import dot
from oarlock.graph.ordering import in_order
from oarlock.handles.ir.line import user_line
from oarlock.handles.ir.op_handle import OpHandle, SubScope, one_or_all
from oarlock.handles.ir.sizes import Size, data_size
from oarlock.handles.ir.spec import Spec, spec_of
from oarlock.handles.ir.var_handle import DummyVarHandle, Source, VarHandle
from oarlock.handles.ops.creation import Measure


class Graph:
    """Written by the tracer, or by hand with `input`, `add` and `order`."""

    def __init__(self) -> None:
        self.ops: list[OpHandle] = []
        self.vars: list[VarHandle] = []
        self.outputs: list[VarHandle] = []
        self.activation_gradients: set[VarHandle] = set()  # of values that depend on the batch
        # The devices of each stage. With several, the passes give each a stage number of its own,
        # `stage * width + part`, until the graph is placed.
        self.width = 1
        self._latest: dict[str, VarHandle] = {}
        # The values of symbols that depend on the data: for each piece, and for what runs once.
        self._sizes: dict[tuple[str, bool], VarHandle] = {}

    def __getitem__(self, name: str) -> VarHandle:
        """The latest version of a variable."""
        if name not in self._latest:
            raise BadValueError(f"the graph has no variable {name!r}")
        return self._latest[name]

    def input(self, name: str, spec: Spec | None = None, source: Source = Source.FEED) -> VarHandle:
        """A variable that `cluster.run` is fed."""
        if name in self._latest:
            raise BadValueError(f"the graph already has a variable {name!r}")
        return self.add_source(name, spec, source)

    def add_source(
        self, name: str, spec: Spec | None, source: Source, once: bool = False
    ) -> VarHandle:
        """Like `input`, but the pieces and what runs once may each have one of that name."""
        var = self._new_var(name, spec)
        var.source, var.once, var.version = source, once, 0
        self._measure(var)
        return var

    def constant(self, value: Any) -> VarHandle:
        var = self._new_var(None, spec_of(value))
        var.source, var.value = Source.CONSTANT, value
        return var

    def add(
        self,
        op: OpHandle,
        inputs: Iterable[VarHandle | str] = (),
        outputs: str | Sequence[str] | None = None,
        *,
        stage: int | None = None,
    ) -> Any:
        """Add `op`, and return its output's VarHandle, or a tuple if it has none or several.

        Writing a name again makes its next version, which waits for the last one's writer and
        readers. Without `outputs`, the op has as many as its `infer` says, else one.
        """
        if not isinstance(op, OpHandle):
            raise BadTypeError(f"a graph's nodes are OpHandles, not {op!r}")
        if op.line is not None:
            raise BadValueError(f"this {op.label} is in a graph already; make another")
        names = [outputs] if isinstance(outputs, str) else outputs
        replaced = [self._latest[name] for name in names or () if name in self._latest]
        reads = [self.resolve(var) for var in ([inputs] if isinstance(inputs, str) else inputs)]
        op.stage = None if stage is None else whole_number("a stage", stage, 0)
        results = self.append(op, reads, names)
        op.line = user_line()
        users = (user for old in replaced for user in [old.producer, *old.readers])
        earlier = [user for user in users if user is not None and user is not op]
        op.writes_after = [user.graph_number for user in earlier]
        for user in earlier:
            if not _feeds(user, op):
                self.order(user, op)
        return one_or_all(results)

    def resolve(self, var: VarHandle | str) -> VarHandle:
        if isinstance(var, str):
            return self[var]
        if not isinstance(var, VarHandle):
            raise BadTypeError(f"expected a VarHandle or a name, not {var!r}; see Graph.constant")
        if var.graph is not self:
            raise BadValueError(f"{var!r} belongs to another graph")
        return var

    def order(self, before: OpHandle | VarHandle, after: OpHandle | VarHandle) -> DummyVarHandle:
        """Make one op wait for another, by a dummy edge. A VarHandle stands for its producer."""
        first, second = (x.producer if isinstance(x, VarHandle) else x for x in (before, after))
        if first is None or second is None:
            raise BadValueError("only ops can be ordered, and no op produces an input")
        edge = DummyVarHandle(f"after{len(self.vars)}")
        self.vars.append(edge)
        edge.producer, edge.readers, edge.once = first, [second], first.once
        first.signals = [*first.signals, edge]
        second.waits = [*second.waits, edge]
        return edge

    def append(
        self, op: OpHandle, inputs: Sequence[VarHandle], names: Sequence[str] | None = None
    ) -> list[VarHandle]:
        """Type `op` and link it in, with no ordering beyond its data."""
        inferred = op.infer(*[var.spec for var in inputs])
        if inferred is None:
            specs: Sequence[Spec | None] = [None] * (1 if names is None else len(names))
        else:
            specs = [inferred] if isinstance(inferred, Spec) else inferred
        if names is not None and len(names) != len(specs):
            raise BadValueError(f"{op.label} has {len(specs)} outputs, but {len(names)} names")
        return self.append_typed(op, inputs, specs, names)

    def append_typed(
        self,
        op: OpHandle,
        inputs: Sequence[VarHandle],
        specs: Sequence[Spec | None],
        names: Sequence[str] | None = None,
    ) -> list[VarHandle]:
        """For a pass, which knows the results' types."""
        sizes = (self.size(symbol.name, op.once) for symbol in op.symbols())
        op.inputs, op.waits = inputs, [*dict.fromkeys(filter(None, sizes))]
        op.outputs = outputs = [
            self._new_var(names[i] if names else None, spec) for i, spec in enumerate(specs)
        ]
        op.graph_number = len(self.ops)
        self.link(op)
        for var in outputs:
            self._measure(var)
        return outputs

    def link(self, op: OpHandle) -> None:
        """Take in an op whose edges are set."""
        limits.OPS.check(len(self.ops) + 1)
        for var in (*op.inputs, *op.waits):
            var.readers.append(op)
        for var in (*op.outputs, *op.signals):
            var.producer, var.once = op, op.once
        self.ops.append(op)

    def add_output(self, op: OpHandle) -> VarHandle:
        var = self._new_var(None, None)
        var.producer, var.once, op.outputs = op, op.once, [*op.outputs, var]
        return var

    def link_beside(
        self, op: OpHandle, inputs: Sequence[VarHandle], originals: Sequence[VarHandle]
    ) -> list[VarHandle]:
        """Take in an op whose results have the values of `originals`, and so their very types."""
        op.inputs = inputs
        op.outputs = outputs = [self._new_var(None, var.spec) for var in originals]
        self.link(op)
        return outputs

    def rewire(self, op: OpHandle, inputs: Sequence[VarHandle]) -> None:
        for old, new in zip(op.inputs, inputs, strict=True):
            if old is not new:
                old.readers.pop(indexOf(map(id, old.readers), id(op)))
                new.readers.append(op)
        op.inputs = inputs

    def size(self, symbol: str, once: bool = False) -> VarHandle | None:
        """The value of a size that the data decides, if it has been measured."""
        return self._sizes.get((symbol, once))

    def measured(self, symbol: str) -> VarHandle | None:
        """The value whose shape first showed this size, if the data decides it."""
        size = self.size(symbol)
        return size.producer.inputs[0] if size and size.producer else None

    def _new_var(self, name: str | None, spec: Spec | None) -> VarHandle:
        if spec is not None and None in spec.shape:
            spec = spec.with_shape([data_size() if dim is None else dim for dim in spec.shape])
        var = VarHandle(f"v{len(self.vars)}", spec)
        var.graph = self
        self.vars.append(var)
        if name is not None:
            self.name_version(var, name)
        return var

    def name_version(self, var: VarHandle, name: str, at_least: int = 0) -> None:
        """Make `var` the next version of `name`."""
        previous = self._latest.get(name)
        var.name, var.version = name, max(at_least, previous.version + 1 if previous else 0)
        self._latest[name] = var

    def _measure(self, var: VarHandle) -> None:
        """A size that the data decides is a value too, so it reaches other devices as one."""
        for axis, dim in enumerate(var.spec.shape if var.spec else ()):
            symbol = dim.symbol if type(dim) is Size else None
            if symbol is not None and symbol.hint is None and not self.size(symbol.name, var.once):
                self.measure(var, axis, symbol.name)

    def measure(self, var: VarHandle, axis: int | None, symbol: str) -> None:
        op = Measure(axis, symbol)
        op.once = var.once
        if var.producer is not None:
            op.stage, op.backward = var.producer.stage, var.producer.backward
            op.sub_scope = var.producer.sub_scope
        (self._sizes[symbol, var.once],) = self.append(op, [var])

    def cut_out(self, start: int, *scopes: SubScope) -> list[OpHandle]:
        """Remove these scopes' ops from this number on, for a body. Their variables stay."""
        ops, self.ops[start:] = self.ops[start:], []
        body: list[OpHandle] = []
        for op in ops:
            is_within = op.sub_scope and any(map(op.sub_scope.is_within, scopes))
            (body if is_within else self.ops).append(op)
        return body

    def live_ops(self, outputs: Sequence[VarHandle]) -> list[OpHandle]:
        """The ops that `outputs` need or that have effects, each after those it waits for."""
        needed, live = set(outputs), []
        for op in reversed(self.ops):
            if not (op.pure and needed.isdisjoint(op.outputs) and needed.isdisjoint(op.signals)):
                live.append(op)
                needed.difference_update(op.outputs, op.signals)
                needed.update(op.inputs, op.waits)
        # What is still needed has no producer, unless an op was added after one that reads it.
        return self._reordered(outputs) if any(var.producer for var in needed) else live[::-1]

    def _reordered(self, outputs: Sequence[VarHandle]) -> list[OpHandle]:
        numbers = {id(op): number for number, op in enumerate(self.ops)}
        after: dict[int, list[int]] = {}
        pending = [var.producer for var in outputs] + [op for op in self.ops if not op.pure]
        while pending:
            op = pending.pop()
            if op is not None and numbers[id(op)] not in after:
                producers = [v.producer for v in (*op.inputs, *op.waits) if v.producer is not None]
                after[numbers[id(op)]] = [numbers[id(producer)] for producer in producers]
                pending += producers
        return [self.ops[n] for n in in_order(after, int, lambda n: repr(self.ops[n]))]

    def dot(self) -> str:
        """As text for Graphviz, with a colour for each device, or before placing for each stage."""
        return dot(self.ops, self.outputs)

    def __str__(self) -> str:
        lines = [f"{var!r}: {var.source.value}" for var in self.vars if var.source and var.readers]
        lines += [f"{op!r}" + _types(op) for op in self.ops]
        lines += [f"return {', '.join(map(repr, self.outputs))}"] if self.outputs else []
        return "\n".join(lines)


def _feeds(earlier: OpHandle, later: OpHandle) -> bool:
    return any(var.producer is earlier for var in (*later.inputs, *later.waits))


def _types(op: OpHandle) -> str:
    specs = [str(var.spec) for var in op.outputs if var.spec is not None]
    notes = specs + ["once"] * op.once
    return f"  # {', '.join(notes)}" if notes else ""
