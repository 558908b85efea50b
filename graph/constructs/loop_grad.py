"""A loop's gradient: a second loop, over the steps in reverse, on the cell's gradient."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

from oarlock.devices.base.values import Array
from oarlock.graph.autodiff.grad import Backward, depends_on_parameters
from oarlock.graph.constructs.bodies import Cell, Recording, free_variables, needed
from oarlock.graph.tracing.recorder import Recorder
from oarlock.handles.comm.transfer import AccumulateOpHandle
from oarlock.handles.control.loop import loop_grad
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.op_handle import Body, BuiltIn, Emitter, OpHandle, SubScope, listed
from oarlock.handles.ir.sizes import hint
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.derivatives import gradient_dtype
from oarlock.handles.ops.products import MatMul
from oarlock.handles.ops.reductions import Reduce
from oarlock.handles.ops.shapes import Transpose


class CellGradient:
    """The cell's gradient, recorded for those of its variables that are in `wanted`."""

    def __init__(self, recorder: Recorder, cell: Cell, wanted: Sequence[VarHandle]) -> None:
        self._recorder, self._cell = recorder, cell
        forward = cell.body().ops
        active = _active(cell, forward, list(wanted))
        self._states = [i for i, var in enumerate(cell.states) if var in active]
        self._ys = [i for i, var in enumerate(cell.ys) if var in active]
        seeds = [*(cell.new_states[i] for i in self._states), *(cell.ys[i] for i in self._ys)]
        with recorder.within(cell.scope):
            recording = Recording(recorder, [_of_gradient(v.spec) for v in seeds if v.spec])
            backward = Backward(recorder, active)
            for var, g in zip(seeds, recording.values, strict=True):
                if var in active:
                    backward.contribute(var, g)
            for op in reversed(forward):
                with backward.at(op):
                    backward.through(op)
            # The gradients that leave a step. A parameter's has gone straight into its slot.
            self._carried = [cell.states[i] for i in self._states]
            self._joined = [var for var in cell.xs if var in wanted]
            shared = (var for var in wanted if var not in (*cell.states, *cell.xs))
            self._summed = list(filter(backward.has_gradient, shared))
            carried, joined, summed = (
                [backward.total(var).handle for var in group]
                for group in (self._carried, self._joined, self._summed)
            )
        ops = recording.cut_out()
        self._products = {op: found for op in ops if (found := _product_of(op, cell.scope))}
        factors = (var for product in self._products.values() for var in product if var)
        self._factors = list(dict.fromkeys(factors))
        results = [*carried, *joined, *self._factors, *summed]
        ops = needed([op for op in ops if op not in self._products], results)
        free = free_variables(recording.arguments, ops, results)
        self.saved = [var for var in free if _is_made_in(var, cell.scope)]  # of each forward step
        self._outer = [var for var in free if var not in self.saved]
        arguments = [*recording.arguments, *self.saved, *self._outer]
        self._body = Body("cell_grad", arguments, ops, results)

    def apply(
        self, table: Any, tape: Any, gs: Sequence[Array], inputs: dict[VarHandle, Any]
    ) -> dict[VarHandle, Array]:
        """From those of the loop's results, the gradient of what each variable is in `inputs`."""
        inputs_specs = (
            [_of_gradient(inputs[var].spec) for var in group]
            for group in (self._carried, self._joined, self._summed)
        )
        carried, joined, summed = inputs_specs
        factors = [v.spec.with_shape((None, *v.spec.shape[1:])) for v in self._factors if v.spec]
        specs = [*carried, *joined, *factors, *summed]
        op = LoopGradOpHandle(self._body, (*self._ys,), len(carried), len(joined + factors), specs)
        first_y = len(self._cell.states)
        seeds = [*(gs[i] for i in self._states), *(gs[first_y + i] for i in self._ys)]
        results = iter(
            bind_all(op, table, tape, *seeds, *map(self._recorder.stand_in, self._outer))
        )
        found = dict(zip([*self._carried, *self._joined], results, strict=False))
        of_all_steps = dict(zip(self._factors, results, strict=False))
        for accumulate, (a, g) in self._products.items():
            rows = of_all_steps[g]
            bind(accumulate.detached(), rows.sum(0) if a is None else of_all_steps[a].T @ rows)
        return found | dict(zip(self._summed, results, strict=True))


def _of_gradient(spec: Spec) -> Spec:
    return replace(spec, dtype=gradient_dtype(spec.dtype))


def _active(cell: Cell, ops: Sequence[OpHandle], known: list[VarHandle]) -> set[VarHandle]:
    """A state has a gradient if its init has one, or what an earlier step made of it."""
    while True:
        active = depends_on_parameters(ops, known)
        pairs = zip(cell.states, cell.new_states, strict=True)
        more = [state for state, new in pairs if new in active and state not in active]
        if not more:
            return active
        known += more


class _Product(NamedTuple):
    """`a.T @ g`, or without `a` the sum of g's rows."""

    a: VarHandle | None
    g: VarHandle


def _product_of(op: OpHandle, scope: SubScope) -> _Product | None:
    """What `op` adds to a parameter's gradient in every step, if that can wait for the loop's end.

    One product over all steps' rows costs far less than a thin one in each.
    """
    if not isinstance(op, AccumulateOpHandle) or op.sub_scope is not scope:
        return None
    match op.inputs[0].producer:
        case Reduce(method="sum", axes=(0,), keepdims=False, inputs=[g]):
            product = _Product(None, g)
        case MatMul(inputs=[VarHandle(producer=Transpose(inputs=[a])), g]):
            product = _Product(a, g)
        case _:
            return None
    shapes = [var.spec.shape if var.spec else () for var in product if var]
    are_rows = all(len(s) == 2 and hint(s[0]) is None and hint(s[1]) is not None for s in shapes)
    return product if are_rows else None


def _is_made_in(var: VarHandle, scope: SubScope) -> bool:
    home = var.producer.sub_scope if var.producer else None
    return home is not None and home.is_within(scope)


class LoopGradOpHandle(BuiltIn):
    """Inputs: the table, the tape, the gradients of the finals and of `ys`, and shared values.

    Results: what it carries through all steps, what it joins over them, and what it sums.
    """

    body: Body = field(repr=False)
    ys: tuple[int, ...]
    carried: int
    joined: int
    specs: Sequence[Spec] = field(repr=False)

    def __post_init__(self) -> None:
        self.sub_graph = self.body
        self.pure = all(op.pure for op in self.body.ops)

    def infer(self, *specs: Spec | None) -> Sequence[Spec]:
        return self.specs

    def code(self, emit: Emitter, *args: str) -> str:
        first, last = 2 + self.carried, 2 + self.carried + len(self.ys)
        lists = map(listed, (args[2:first], args[first:last], args[last:]))
        body = emit.function(self.body)
        return emit.call(
            loop_grad, body, "micro", "main", *args[:2], *lists, ys=self.ys, joined=self.joined
        )
