"""A loop's gradient: a second loop, over the steps in reverse, on the cell's gradient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

from oarlock.devices.base.values import Array
from oarlock.graph.autodiff.grad import Backward, depends_on_parameters
from oarlock.graph.constructs.bodies import Cell, Recording, free_variables, needed
from oarlock.graph.reach import ancestors
from oarlock.graph.tracing.recorder import Recorder
from oarlock.handles.comm.transfer import AccumulateOpHandle
from oarlock.handles.control.loop import Loop
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.op_handle import Body, OpHandle, SubScope
from oarlock.handles.ir.sizes import Shape
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.derivatives import gradient_dtype
from oarlock.handles.ops.products import MatMul
from oarlock.handles.ops.reductions import Reduce
from oarlock.handles.ops.shapes import Transpose


class CellGradient:
    """The cell's gradient, recorded for those of its variables that are in `wanted`.

    `given` says which of the loop's results have a gradient. `puts_off` is the loop's.
    """

    def __init__(
        self,
        recorder: Recorder,
        cell: Cell,
        wanted: Sequence[VarHandle],
        given: Sequence[bool],
        puts_off: Callable[[Shape], bool],
    ) -> None:
        self._recorder, self._cell = recorder, cell
        forward = cell.body().ops
        active = _active(cell, forward, list(wanted))
        reached = _reached(cell, forward, given)
        self._states = [i for i in reached if i < len(cell.states) and cell.states[i] in active]
        ys = (i - len(cell.states) for i in reached if i >= len(cell.states))
        self._ys = [i for i in ys if cell.ys[i] in active]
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
        products = ((op, _product_of(op, cell.scope, puts_off)) for op in ops)
        self._products = {op: found for op, found in products if found}
        factors = (var for product in self._products.values() for var in product if var)
        self._factors = list(dict.fromkeys(factors))
        results = [*carried, *joined, *self._factors, *summed]
        ops = needed([op for op in ops if op not in self._products], results)
        free = free_variables(recording.arguments, ops, results)
        self.saved = [var for var in free if _is_made_in(var, cell.scope)]  # of each forward step
        self._outer = [var for var in free if var not in self.saved]
        arguments = [*recording.arguments, *self.saved, *self._outer]
        self._body = Body("cell_grad", arguments, ops, results)

    @property
    def factors(self) -> list[Spec]:
        """Of the products that wait for the loop's end, in one step."""
        return [var.spec for var in self._factors if var.spec]

    def specs_of(self, inputs: Mapping[VarHandle, Spec | None]) -> list[Spec]:
        """Of the gradients that it gives, from the types of the loop's inputs."""
        specs = (inputs[var] for var in (*self._carried, *self._joined, *self._summed))
        return [_of_gradient(spec) for spec in specs if spec]

    def attributes(self, gradients: Sequence[Spec], factors: Sequence[Spec]) -> tuple[Any, ...]:
        """For a LoopGradOpHandle, whose results have these types."""
        carried, joined = len(self._carried), len(self._joined)
        specs = [*gradients[: carried + joined], *factors, *gradients[carried + joined :]]
        return self._body, (*self._ys,), carried, joined + len(factors), specs

    def apply(
        self, op: OpHandle, lead: Any, tape: Any, gs: Sequence[Array]
    ) -> dict[VarHandle, Array]:
        """From those of the loop's results, the gradient of the input behind each variable."""
        first_y = len(self._cell.states)
        seeds = [*(gs[i] for i in self._states), *(gs[first_y + i] for i in self._ys)]
        results = iter(bind_all(op, lead, tape, *seeds, *map(self._recorder.stand_in, self._outer)))
        found = dict(zip([*self._carried, *self._joined], results, strict=False))
        of_all_steps = dict(zip(self._factors, map(_as_rows, results), strict=False))
        for accumulate, (a, g) in self._products.items():
            rows = of_all_steps[g]
            bind(accumulate.detached(), rows.sum(0) if a is None else of_all_steps[a].T @ rows)
        return found | dict(zip(self._summed, results, strict=True))


def _as_rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(x.shape[0] * x.shape[1], x.shape[2])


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


def _reached(cell: Cell, ops: Sequence[OpHandle], given: Sequence[bool]) -> list[int]:
    """The results that the loss needs. A gradient of zero through the others could give NaN."""
    reached = {i for i, is_given in enumerate(given) if is_given}
    while True:
        read = ancestors(ops, [cell.results[i] for i in reached], lambda op: op.differentiable)
        more = {i for i, state in enumerate(cell.states) if state in read} - reached
        if not more:
            return sorted(reached)
        reached |= more


class _Product(NamedTuple):
    """`a.T @ g`, or without `a` the sum of g's rows."""

    a: VarHandle | None
    g: VarHandle


def _product_of(
    op: OpHandle, scope: SubScope, puts_off: Callable[[Shape], bool]
) -> _Product | None:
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
    shapes = [var.shape for var in product if var]
    return product if all(len(shape) == 2 and puts_off(shape) for shape in shapes) else None


def _is_made_in(var: VarHandle, scope: SubScope) -> bool:
    home = var.producer.sub_scope if var.producer else None
    return home is not None and home.is_within(scope)


class LoopGradOpHandle(Loop):
    """Inputs: the loop's first, the tape, the gradients of the finals and `ys`, and shared values.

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

    def parts(self, inputs: Sequence[str]) -> tuple[Sequence[str], ...]:
        """Of the inputs after the tape."""
        first, last = 2 + self.carried, 2 + self.carried + len(self.ys)
        return inputs[2:first], inputs[first:last], inputs[last:]
