"""The op that owns a recurrent cell's graph, and the op that owns its gradient's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.devices.values import Array
from oarlock.graph.bodies import Recording, free_variables, needed
from oarlock.graph.grad import Backward, depends_on_parameters
from oarlock.graph.recorder import current_recorder
from oarlock.handles.bind import bind
from oarlock.handles.loop import loop, loop_grad
from oarlock.handles.op_handle import Body, Emitter, OpHandle, SubScope
from oarlock.handles.products import MatMul
from oarlock.handles.reductions import Reduce
from oarlock.handles.shapes import Transpose
from oarlock.handles.sizes import hint
from oarlock.handles.spec import Spec
from oarlock.handles.transfer import AccumulateOpHandle
from oarlock.handles.var_handle import VarHandle


def _listed(sources: Sequence[str]) -> str:
    return f"[{', '.join(sources)}]"


@dataclass(frozen=True)
class Cell:
    """A traced cell. Each list is flat: a LoDTensor is its data and its offsets."""

    scope: SubScope
    states: list[VarHandle]
    xs: list[VarHandle]
    ops: list[OpHandle]  # with some that only a gradient would need
    new_states: list[VarHandle]
    ys: list[VarHandle]

    def body(self, saved: Sequence[VarHandle] = ()) -> Body:
        own, results = [*self.states, *self.xs], [*self.new_states, *self.ys, *saved]
        ops = needed(self.ops, results)
        return Body("cell", [*own, *free_variables(own, ops, results)], ops, results)


class LoopOpHandle(OpHandle):
    """Inputs: a rank table, the inits, each packed input and its offsets, and what the cell shares.

    Results: the final states, the packed ys, and the tape of what the gradient needs of each step.
    """

    sub_graph: Body

    def __init__(self, cell: Cell, specs: Sequence[Spec]) -> None:
        self._cell, self._specs = cell, specs
        self.sub_graph = cell.body()
        self.shared = self.sub_graph.arguments[len(cell.states) + len(cell.xs) :]
        self.pure = all(op.pure for op in self.sub_graph.ops)

    def infer(self, *specs: Spec | None) -> list[Spec | None]:
        return [*self._specs, None]

    def _parts(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """Of the inputs after the table: the inits, the packed inputs, and the shared values."""
        first, last = 1 + len(self._cell.states), len(inputs) - len(self.shared)
        return inputs[1:first], inputs[first:last], inputs[last:]

    def code(self, emit: Emitter, *args: str) -> str:
        lists = map(_listed, self._parts(args))
        body = emit.function(self.sub_graph)
        return emit.call(loop, body, "micro", "main", args[0], *lists, ys=len(self._cell.ys))

    def _active(self, known: list[VarHandle]) -> set[VarHandle]:
        """A state has a gradient if its init has one, or what an earlier step made of it."""
        cell = self._cell
        while True:
            active = depends_on_parameters(self.sub_graph.ops, known)
            pairs = zip(cell.states, cell.new_states, strict=True)
            more = [state for state, new in pairs if new in active and state not in active]
            if not more:
                return active
            known = [*known, *more]

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        cell, recorder = self._cell, current_recorder()
        assert recorder is not None
        inits, packed, shared = self._parts(range(len(args)))
        x_data = [var for var in cell.xs if var.spec and var.spec.depth is None]
        # The cell's variable for each input that wants a gradient.
        inner = dict(
            zip([*inits, *packed[::2], *shared], [*cell.states, *x_data, *self.shared], strict=True)
        )
        inner = {number: var for number, var in inner.items() if wanted[number]}
        active = self._active(list(inner.values()))
        states = [i for i, var in enumerate(cell.states) if var in active]
        ys = [i for i, var in enumerate(cell.ys) if var in active]
        seeds = [*(cell.new_states[i] for i in states), *(cell.ys[i] for i in ys)]

        with recorder.within(cell.scope):
            recording = Recording(recorder, [var.spec for var in seeds if var.spec])
            backward = Backward(recorder, active)
            for var, g in zip(seeds, recording.values, strict=True):
                if var in active:
                    backward.contribute(var, g)
            for op in reversed(self.sub_graph.ops):
                with backward.at(op):
                    backward.through(op)
            # A parameter's gradient has gone straight into its slot, step by step.
            xs = [i for i in packed if i in inner]
            summed = [i for i in shared if i in inner and backward.has_gradient(inner[i])]
            sources = [*(cell.states[i] for i in states), *(inner[i] for i in (*xs, *summed))]
            results = [backward.total(var).handle for var in sources]
        recorded = recording.cut_out()
        deferred = {op: terms for op in recorded if (terms := _factors(op, cell.scope))}
        factors = list(dict.fromkeys(var for terms in deferred.values() for var in terms))
        results[len(states) + len(xs) : len(states) + len(xs)] = factors
        ops = needed([op for op in recorded if op not in deferred], results)

        free = free_variables(recording.arguments, ops, results)
        saved = [v for v in free if v.producer and _is_in(v.producer, cell.scope)]
        outer = [var for var in free if var not in saved]
        self.sub_graph = cell.body(saved)
        body = Body("cell_grad", [*recording.arguments, *saved, *outer], ops, results)
        joined = [var.spec.with_shape((None, *var.spec.shape[1:])) for var in factors if var.spec]
        numbers = [*(inits[i] for i in states), *xs, *summed]
        specs = [*(args[i].spec for i in numbers[: len(states) + len(xs)]), *joined]
        specs += [args[i].spec for i in summed]
        op = LoopGradOpHandle(body, len(states), ys, len(xs) + len(factors), specs)
        g_finals, g_ys = (gs[i] for i in states), (gs[len(inits) + i] for i in ys)
        bind(op, args[0], outs[-1], *g_finals, *g_ys, *map(recorder.stand_in, outer))
        outputs = list(map(recorder.stand_in, op.outputs))
        of_all_steps = {var: outputs.pop(len(states) + len(xs)) for var in factors}
        for accumulate, (*a, g) in (
            (op, [of_all_steps[v] for v in vs]) for op, vs in deferred.items()
        ):
            bind(accumulate.detached(), a[0].T @ g if a else g.sum(0))
        found = dict(zip(numbers, outputs, strict=True))
        return [found.get(i) if is_wanted else None for i, is_wanted in enumerate(wanted)]


def _factors(op: OpHandle, scope: SubScope) -> list[VarHandle]:
    """If `op` adds `a.T @ g` or `g.sum(0)` to a parameter's gradient in every step: those values.

    One product over all steps' rows costs far less than a thin one in each.
    """
    maker = op.inputs[0].producer if isinstance(op, AccumulateOpHandle) else None
    factors: list[VarHandle] = []
    if isinstance(maker, Reduce) and (maker.method, maker.axes, maker.keepdims) == (
        "sum",
        (0,),
        False,
    ):
        factors = [maker.inputs[0]]
    elif isinstance(maker, MatMul) and isinstance(flip := maker.inputs[0].producer, Transpose):
        factors = [flip.inputs[0], maker.inputs[1]]
    shapes = [var.spec.shape if var.spec else () for var in factors]
    are_rows = all(len(s) == 2 and hint(s[0]) is None and hint(s[1]) is not None for s in shapes)
    return factors if are_rows and op.sub_scope is scope else []


def _is_in(op: OpHandle, scope: SubScope) -> bool:
    return op.sub_scope is not None and op.sub_scope.is_within(scope)


class LoopGradOpHandle(OpHandle):
    """Inputs: the table, the tape, the gradients of the finals and of `ys`, and shared values.

    Results: the gradients of `states` inits, `xs` values joined over the steps, and sums over them.
    """

    sub_graph: Body

    def __init__(self, body: Body, states: int, ys: list[int], xs: int, specs: list[Spec]) -> None:
        self.sub_graph = body
        self._states, self._ys, self._xs, self._specs = states, tuple(ys), xs, specs
        self.pure = all(op.pure for op in body.ops)

    def infer(self, *specs: Spec | None) -> list[Spec]:
        return self._specs

    def code(self, emit: Emitter, *args: str) -> str:
        first, last = 2 + self._states, 2 + self._states + len(self._ys)
        lists = map(_listed, (args[2:first], args[first:last], args[last:]))
        body = emit.function(self.sub_graph)
        call = emit.call(
            loop_grad, body, "micro", "main", *args[:2], *lists, ys=self._ys, xs=self._xs
        )
        return call + "[0]" * (len(self.outputs) == 1)
