"""The ops of `dynamic_rnn`, whose steps each have the sequences that still run."""

from collections.abc import Sequence
from dataclasses import replace

from oarlock.graph.constructs.loop import LoopOpHandle
from oarlock.graph.constructs.loop_grad import CellGradient, LoopGradOpHandle
from oarlock.handles.control.loop import Loop, Shapes
from oarlock.handles.control.ragged_steps import loop, loop_grad
from oarlock.handles.ir.layout import REPLICATED, Partitioning, Proposal, Split
from oarlock.handles.ir.op_handle import Emitter, OpHandle, listed
from oarlock.handles.ir.sizes import Shape, hint
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle


class _Ragged(Loop):
    """Its first input is a rank table."""

    is_packed = True

    def steps(self, shapes: Shapes) -> float:
        """The mean length."""
        assert self.sub_graph is not None
        values = self.sub_graph.arguments[0], self.inputs[0]
        rows, sequences = (max(shapes[var][0], 1) for var in values)
        return max(rows / sequences, 1)

    @property
    def counter(self) -> VarHandle:
        return self.inputs[0]


class RaggedLoopOpHandle(_Ragged, LoopOpHandle):
    """It steps through packed inputs, each of which is followed by its offsets."""

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        """A piece loops over its own sequences, if the cell turns out to keep them apart."""
        table, (inits, packed, shared) = proposal.layouts[0], self.parts(proposal.layouts)
        steps = [layout for layout in packed if isinstance(layout, Split) and layout.private]
        if not isinstance(table, Split) or len(steps) < len(packed):
            return None
        sequences, elements = Split(0, table.part), steps[1]
        running = Split(0, proposal.part_by(self.outputs[-1], "running"))
        arguments = _layouts(self.cell.arguments, running, proposal)
        results = proposal.through(arguments)
        ys = _layouts(self.outputs[len(inits) : -1], replace(elements, levels=()), proposal)
        return Partitioning(
            [table, *[sequences] * len(inits), *steps, *[REPLICATED] * len(shared)],
            [*[sequences] * len(inits), *ys, elements],
            arguments=arguments,
            results=[Split(0, x.part) if isinstance(x, Split) else arguments[0] for x in results],
        )

    def code(self, emit: Emitter, *args: str) -> str:
        assert self.sub_graph is not None
        body, lists = emit.step(self.sub_graph)[0], map(listed, self.parts(args))
        return emit.call(loop, body, "micro", "main", args[0], *lists, ys=len(self.cell.ys))

    def data_of(self, stepped: Sequence[int]) -> Sequence[int]:
        return stepped[::2]

    def puts_off(self, shape: Shape) -> bool:
        return hint(shape[0]) is None and hint(shape[1]) is not None

    def gradient(self, recorded: CellGradient, lead: Spec, inputs: Sequence[Spec]) -> OpHandle:
        factors = [x.with_shape((None, *x.shape[1:])) for x in recorded.factors]
        return RaggedLoopGradOpHandle(*recorded.attributes(inputs, factors))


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


class RaggedLoopGradOpHandle(_Ragged, LoopGradOpHandle):
    def code(self, emit: Emitter, *args: str) -> str:
        body, lists = emit.step(self.body)[0], map(listed, self.parts(args))
        return emit.call(
            loop_grad, body, "micro", "main", *args[:2], *lists, ys=self.ys, joined=self.joined
        )
