"""The op that owns a recurrent cell's graph."""

from collections.abc import Sequence
from typing import Any

from oarlock.devices.base.values import Array
from oarlock.graph.constructs.bodies import Cell
from oarlock.graph.constructs.loop_grad import CellGradient
from oarlock.graph.tracing.recorder import current_recorder
from oarlock.handles.control.loop import loop
from oarlock.handles.ir.op_handle import Body, Emitter, OpHandle, listed
from oarlock.handles.ir.spec import Spec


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
        lists = map(listed, self._parts(args))
        body = emit.function(self.sub_graph)
        return emit.call(loop, body, "micro", "main", args[0], *lists, ys=len(self._cell.ys))

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        cell, recorder = self._cell, current_recorder()
        assert recorder is not None
        inits, packed, shared = self._parts(range(len(args)))
        data = (var for var in cell.xs if var.spec and var.spec.depth is None)
        pairs = zip(
            [*inits, *packed[::2], *shared], [*cell.states, *data, *self.shared], strict=True
        )
        inner = dict(pairs)  # the cell's variable for each input
        gradient = CellGradient(recorder, cell, [var for i, var in inner.items() if wanted[i]])
        self.sub_graph = cell.body(gradient.saved)
        found = gradient.apply(args[0], outs[-1], gs, {var: args[i] for i, var in inner.items()})
        return [found.get(inner[i]) if is_wanted else None for i, is_wanted in enumerate(wanted)]
