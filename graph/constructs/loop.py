"""The ops that own a loop's cell: their base, and those of `scan` and `while_loop`."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.values import Array
from oarlock.graph.constructs.bodies import Cell
from oarlock.graph.constructs.loop_grad import CellGradient, LoopGradOpHandle
from oarlock.graph.tracing.recorder import Recorder, current_recorder
from oarlock.handles.control.loop import Loop, Shapes, repeat, scan, scan_grad
from oarlock.handles.ir.bind import bind_all
from oarlock.handles.ir.layout import REPLICATED, Layout, Partial, Partitioning, Proposal, Split
from oarlock.handles.ir.op_handle import Emitter, OpHandle, listed
from oarlock.handles.ir.sizes import Shape, Symbol, hint, symbols
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Full, Measure
from oarlock.handles.ops.elementwise import Cast, Identity

_AGREED = Partial(np.maximum)  # of pieces that are all equal
_THIN = 256  # rows, below which a step's product is mostly the cost of adding to the gradient


class LoopOpHandle(Loop):
    """Inputs: what decides the steps, the inits, what is stepped through, and what the cell shares.

    Results: the final states, the ys of all steps, and a tape of what the gradient needs of each.
    """

    cell: Cell = field(repr=False)
    specs: Sequence[Spec | None] = field(repr=False)

    def __post_init__(self) -> None:
        self.sub_graph = body = self.cell.body()
        self.shared = body.arguments[len(self.cell.arguments) :]
        self.pure = all(op.pure for op in body.ops)

    def infer(self, *specs: Spec | None) -> Sequence[Spec | None]:
        return self.specs

    def bound(self, recorder: Recorder, *own: Any) -> tuple[Any, ...]:
        """Its results, from the inputs that the cell does not share."""
        ops = [*self.with_sub_graphs()][1:]
        with recorder.on_stage(_stage_of(ops, self.cell.scope.what, recorder.stage)):
            return bind_all(self, *own, *map(recorder.stand_in, self.shared))

    def parts(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """Of the inputs after the first: the inits, the stepped ones, and the shared values."""
        first, last = 1 + len(self.cell.states), len(inputs) - len(self.shared)
        return inputs[1:first], inputs[first:last], inputs[last:]

    def data_of(self, stepped: Sequence[int]) -> Sequence[int]:
        """Those of the stepped inputs that the cell gets arrays of."""
        return stepped

    def puts_off(self, shape: Shape) -> bool:
        """Whether a product with a step's matrix of this shape had better wait for all steps."""
        raise NotImplementedError

    def gradient(self, recorded: CellGradient, lead: Spec, inputs: Sequence[Spec]) -> OpHandle:
        """`inputs` are the types of those gradients that it gives for its own inputs."""
        raise NotImplementedError

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        cell, recorder = self.cell, current_recorder()
        assert recorder is not None
        inits, stepped, shared = self.parts(range(len(args)))
        data = (var for var in cell.xs if var.spec and var.spec.depth is None)
        places = [*inits, *self.data_of(stepped), *shared]
        variables = [*cell.states, *data, *self.shared]  # the cell's, for those inputs
        inner = {i: var for i, var in zip(places, variables, strict=True) if wanted[i]}
        given = [g is not None and not is_zeros(g.handle) for g in gs[: len(cell.results)]]
        recorded = CellGradient(recorder, cell, [*inner.values()], given, self.puts_off)
        self.sub_graph = cell.body(recorded.saved)
        specs = {var: self.inputs[i].spec for i, var in zip(places, variables, strict=True)}
        op = self.gradient(recorded, args[0].spec, recorded.specs_of(specs))
        found = recorded.apply(op, args[0], outs[-1], gs)
        return [found.get(inner[i]) if i in inner else None for i in range(len(args))]


def is_zeros(var: VarHandle) -> bool:
    while isinstance(var.producer, Full | Cast) or type(var.producer) is Identity:
        var = var.producer.inputs[0]
    return var.source is Source.CONSTANT and not np.any(var.value)


def _stage_of(ops: Sequence[OpHandle], what: str, default: int | None) -> int | None:
    for op in ops:
        if op.state is not None:
            problem = f"{op.label} keeps state, so it cannot run in {what}; use the loop's state"
            raise TraceError(problem, str(op.line))
    stages = {op.stage for op in ops if not isinstance(op, Measure)} - {None}
    if len(stages) > 1:
        raise TraceError(f"{what} runs on one stage, but this one has ops on the stages {stages}")
    return stages.pop() if stages else default


class _OfArrays(LoopOpHandle):
    """A loop whose states keep their shapes. The first of them counts the steps."""

    def _settled(self, proposal: Proposal) -> Partitioning | None:
        """With the layouts that the states keep from step to step, and no outputs yet.

        A state that starts whole, as zeros do, is split once a step gives it the batch's rows.
        One that starts at zero may also be a sum to which each piece adds its own terms.
        """
        given = proposal.layouts
        if any(given[: proposal.at]) or not given[proposal.at]:
            return None  # one answer holds for all its split inputs
        inits, stepped, shared = self.parts(given)
        if any(isinstance(x, Split) and not x.axis for x in stepped):
            return None
        states = list(inits)
        xs = [x.on(x.axis - 1) if isinstance(x, Split) else x for x in stepped]
        while True:
            results = proposal.through([*states, *xs])
            new = [
                result if old is REPLICATED or isinstance(result, Split) > _is_split(old) else old
                for old, result in zip(states, results, strict=False)
            ]
            if new == states:
                break
            states = new
        pairs = list(zip(self.parts(self.inputs)[0], states, strict=True))
        if any(isinstance(state, Partial) and not is_zeros(init) for init, state in pairs):
            return None
        inits = [state if _is_split(state) else REPLICATED for state in states]
        inputs, results = [given[0], *inits, *stepped, *shared], [*states, *results[len(states) :]]
        outputs = [state or _AGREED for state in states]
        return Partitioning(inputs, outputs, arguments=[*states, *xs], results=results)


def _is_split(layout: Layout) -> bool:
    return isinstance(layout, Split)


def _types(emit: Emitter, values: Sequence[VarHandle], first_axis: int) -> str:
    specs = (var.spec for var in values if var.spec)
    return listed([emit.literal((spec.shape[first_axis:], spec.dtype)) for spec in specs])


def _symbols_of(op: OpHandle, specs: Sequence[Spec | None]) -> Sequence[Symbol]:
    return symbols((*(spec.shape for spec in specs if spec), op.branch_rows))


class ScanOpHandle(_OfArrays):
    """Its first input has a row for each step."""

    @property
    def label(self) -> str:
        return "scan"

    def symbols(self) -> Sequence[Symbol]:
        return _symbols_of(self, self.specs)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        if (way := self._settled(proposal)) is None:
            return None
        ys = way.results[len(way.outputs) :]
        stacks = [y.on(y.axis + 1) if isinstance(y, Split) else y or _AGREED for y in ys]
        return way._replace(outputs=[*way.outputs, *stacks, REPLICATED])

    def code(self, emit: Emitter, *args: str) -> str:
        assert self.sub_graph is not None
        (inits, xs, shared), ys = self.parts(args), self.outputs[len(self.cell.states) : -1]
        body, inits = emit.step(self.sub_graph, inits, len(ys))
        lists = *map(listed, (inits, xs, shared)), _types(emit, ys, 1)
        return emit.call(scan, body, "micro", "main", "xp", "look", args[0], *lists)

    def puts_off(self, shape: Shape) -> bool:
        rows, columns = map(hint, shape)
        return rows is not None and columns is not None and rows < _THIN

    def gradient(self, recorded: CellGradient, lead: Spec, inputs: Sequence[Spec]) -> OpHandle:
        factors = [x.with_shape((lead.shape[0], *x.shape)) for x in recorded.factors]
        return ScanGradOpHandle(*recorded.attributes(inputs, factors))


class ScanGradOpHandle(LoopGradOpHandle):
    def symbols(self) -> Sequence[Symbol]:
        return _symbols_of(self, self.specs)

    def code(self, emit: Emitter, *args: str) -> str:
        g_states, g_ys, shared = self.parts(args)
        others = self.outputs[self.carried :]
        body, g_states = emit.step(self.body, g_states, len(others))
        lists = map(listed, (g_states, g_ys, shared))
        types = _types(emit, others[: self.joined], 1), _types(emit, others[self.joined :], 0)
        return emit.call(scan_grad, body, "micro", "main", "xp", "look", *args[:2], *lists, *types)


class WhileOpHandle(_OfArrays):
    """Its first input is the test of the inits, and its cell's one y that of the new states.

    Its results are the final states alone.
    """

    @property
    def label(self) -> str:
        return "while_loop"

    def steps(self, shapes: Shapes) -> float:
        return 1

    @property
    def counter(self) -> VarHandle:
        return self.outputs[0]

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        """Only if the test reads no rows, so that all pieces take the same steps."""
        way = self._settled(proposal)
        return way if way and way.results[-1] is REPLICATED else None

    def code(self, emit: Emitter, *args: str) -> str:
        assert self.sub_graph is not None
        inits, _, shared = self.parts(args)
        body, inits = emit.step(self.sub_graph, inits, 1)
        return emit.call(
            repeat, body, "micro", "main", "look", args[0], *map(listed, (inits, shared))
        )

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        raise TraceError(
            "ol.while_loop has no gradient, but the loss depends on the parameters through it. "
            "Use ol.scan with a length, or wrap its result in ol.stop_gradient"
        )
