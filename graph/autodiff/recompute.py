"""Trading time for memory: a stage keeps its inputs, and computes the rest a second time."""

from collections.abc import Collection, Iterable
from typing import Any

from oarlock.devices.base.errors import BadValueError, whole_number
from oarlock.graph.graph import Graph
from oarlock.handles.comm.copy_cross_scope import CarryOpHandle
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
    is_once_only = isinstance(op, CarryOpHandle | Measure)
    return not is_once_only and all(inner.pure or inner.repeatable for inner in kernels)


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
    again: dict[VarHandle, VarHandle] = {}

    def is_dropped(var: VarHandle, stage: int | None) -> bool:
        op = var.producer if stage in stages or var in cheap else None
        return op is not None and not op.backward and op.stage == stage and is_repeatable(op)

    def inputs_of(op: OpHandle) -> list[VarHandle]:
        return [again[var] if is_dropped(var, op.stage) else var for var in op.inputs]

    def lacking(reader: OpHandle) -> list[OpHandle]:
        found: dict[int, OpHandle] = {}
        pending = list(reader.inputs)
        while pending:
            var = pending.pop()
            is_new = var not in again and id(var.producer) not in found
            if var.producer and is_new and is_dropped(var, reader.stage):
                found[id(var.producer)] = var.producer
                pending += var.producer.inputs
        return sorted(found.values(), key=lambda op: numbers[id(op)])

    graph.ops = []
    for op in ops:
        if op.backward:
            for original in lacking(op):
                copy = original.detached()
                copy.backward, copy.waits = True, original.waits
                outputs = graph.link_beside(copy, inputs_of(original), original.outputs)
                again.update(zip(original.outputs, outputs, strict=True))
            graph.rewire(op, inputs_of(op))
        graph.ops.append(op)
