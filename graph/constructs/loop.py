"""The op that owns a recurrent cell's graph."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

from oarlock.devices.base.values import Array
from oarlock.graph.constructs.bodies import Cell
from oarlock.graph.constructs.loop_grad import CellGradient
from oarlock.graph.tracing.recorder import current_recorder
from oarlock.handles.control.loop import loop
from oarlock.handles.ir.layout import REPLICATED, Partitioning, Proposal, Split
from oarlock.handles.ir.op_handle import BuiltIn, Emitter, listed
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle


class LoopOpHandle(BuiltIn):
    """Inputs: a rank table, the inits, each packed input and its offsets, and what the cell shares.

    Results: the final states, the packed ys, and the tape of what the gradient needs of each step.
    """

    cell: Cell = field(repr=False)
    specs: Sequence[Spec | None] = field(repr=False)

    def __post_init__(self) -> None:
        self.sub_graph = body = self.cell.body()
        self.shared = body.arguments[len(self.cell.arguments) :]
        self.pure = all(op.pure for op in body.ops)

    def infer(self, *specs: Spec | None) -> Sequence[Spec | None]:
        return self.specs

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        """A piece loops over its own sequences, if the cell turns out to keep them apart."""
        table, (inits, packed, shared) = proposal.layouts[0], self._parts(proposal.layouts)
        steps = [layout for layout in packed if isinstance(layout, Split) and layout.private]
        if not isinstance(table, Split) or len(steps) < len(packed):
            return None
        sequences, elements = Split(0, table.part), steps[1]
        running = Split(0, proposal.part_by(self.outputs[-1], "running"))
        arguments = _layouts(self.cell.arguments, running, proposal)
        ys = _layouts(self.outputs[len(inits) : -1], replace(elements, levels=()), proposal)
        return Partitioning(
            [table, *[sequences] * len(inits), *steps, *[REPLICATED] * len(shared)],
            [*[sequences] * len(inits), *ys, elements],
            arguments=arguments,
        )

    def _parts(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """Of the inputs after the table: the inits, the packed inputs, and the shared values."""
        first, last = 1 + len(self.cell.states), len(inputs) - len(self.shared)
        return inputs[1:first], inputs[first:last], inputs[last:]

    def code(self, emit: Emitter, *args: str) -> str:
        lists = map(listed, self._parts(args))
        assert self.sub_graph is not None
        body = emit.function(self.sub_graph)
        return emit.call(loop, body, "micro", "main", args[0], *lists, ys=len(self.cell.ys))

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        cell, recorder = self.cell, current_recorder()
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


def _layouts(values: Sequence[VarHandle], entries: Split, proposal: Proposal) -> list[Split]:
    """For a flat list, in which a LoDTensor is its data and then offsets with these entries."""
    layouts: list[Split] = []
    for var in values:
        depth = var.spec.depth if var.spec else None
        levels = tuple(proposal.part_by(var, level) for level in range(depth or 0))
        if levels:
            layouts[-1] = replace(entries, part=levels[-1])
        layouts.append(replace(entries, levels=levels))
    return layouts
