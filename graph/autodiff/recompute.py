"""Trading time for memory: a stage keeps its inputs, and computes the rest a second time."""

from collections.abc import Collection, Iterable
from typing import Any

from oarlock.devices.base.errors import BadValueError, whole_number
from oarlock.graph.graph import Graph
from oarlock.handles.comm.copy_cross_scope import Take
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.creation import Measure


class Stages:
    """Those that `recompute=` chooses: all, none, or some by their numbers."""

    def __init__(self, chosen: Any = False) -> None:
        is_listed = isinstance(chosen, Iterable)
        self.all = not is_listed and bool(chosen)
        self.listed = (
            {whole_number("a recomputed stage", n, 0) for n in chosen} if is_listed else set()
        )

    def __contains__(self, stage: object) -> bool:
        return self.all or stage in self.listed


def is_repeatable(op: OpHandle) -> bool:
    """A user's op may draw numbers or have effects, and so its results are kept."""
    kernels = (inner for inner in op.with_sub_graphs() if inner.sub_graph is None)
    is_once_only = op.once or op.crosses or isinstance(op, Take | Measure)
    return not is_once_only and all(inner.pure or inner.repeatable for inner in kernels)


def _ends_a_collective(op: OpHandle, width: int) -> bool:
    """Its result is less to keep than what the stage's other devices have sent for it."""
    own, makers = op.stage or 0, (var.producer.stage or 0 for var in op.inputs if var.producer)
    return any(other != own and other // width == own // width for other in makers)


def recompute(graph: Graph, stages: Stages, count: int, cheap: Collection[VarHandle]) -> None:
    """Have backward ops read copies of forward ones: all in these stages, and the `cheap` ones."""
    if max(stages.listed, default=0) >= count:
        raise BadValueError(
            f"recompute names stage {max(stages.listed)}, but the last is {count - 1}"
        )
    if not (stages.all or stages.listed or cheap):
        return
    ops = graph.live_ops(graph.outputs)
    numbers = {id(op): number for number, op in enumerate(ops)}
    again: dict[tuple[VarHandle, int], VarHandle] = {}  # and the phase that it is for
    # What one phase of the forward pass leaves to another is held for all pieces anyway.
    held = {
        var
        for op in ops
        for var in op.inputs
        if var.producer and var.producer.phase != op.phase and not (op.backward or op.once)
    }

    def is_dropped(var: VarHandle, stage: int | None, phase: int) -> bool:
        """After a join, even a stage's inputs would be held for all pieces at once."""
        op = var.producer
        if op is None or op.backward or var in held or not is_repeatable(op):
            return False
        if not is_chosen(stage):
            return op.stage == stage and var in cheap
        if _ends_a_collective(op, graph.width):
            return False
        return op.stage == stage or (op.phase < phase and is_chosen(op.stage))

    def is_chosen(stage: int | None) -> bool:
        return (stage and stage // graph.width) in stages

    def inputs_of(op: OpHandle, phase: int) -> list[VarHandle]:
        return [again[v, phase] if is_dropped(v, op.stage, phase) else v for v in op.inputs]

    def lacking(reader: OpHandle) -> list[OpHandle]:
        found: dict[int, OpHandle] = {}
        pending, phase = [reader], reader.phase
        while pending:
            op = pending.pop()
            for var in op.inputs:
                is_new = (var, phase) not in again and id(var.producer) not in found
                if var.producer and is_new and is_dropped(var, op.stage, phase):
                    found[id(var.producer)] = var.producer
                    pending.append(var.producer)
        return sorted(found.values(), key=lambda op: numbers[id(op)])

    graph.ops = []
    for op in ops:
        if op.backward and not op.once:
            for original in lacking(op):
                copy = original.detached()
                copy.backward, copy.phase, copy.waits = True, op.phase, original.waits
                outputs = graph.link_beside(copy, inputs_of(original, op.phase), original.outputs)
                again |= {
                    (v, op.phase): new for v, new in zip(original.outputs, outputs, strict=True)
                }
            graph.rewire(op, inputs_of(op, op.phase))
        graph.ops.append(op)
