"""Splitting the backward pass: B is what other stages wait for, and W is all that can wait."""

from collections.abc import Collection, Mapping, Sequence

from oarlock.devices.base.place import Place
from oarlock.graph.graph import Graph
from oarlock.handles.comm.copy_cross_scope import Put
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.elementwise import Identity


def _edges(op: OpHandle) -> tuple[VarHandle, ...]:
    return *op.inputs, *op.waits


def weight_ops(ops: Sequence[OpHandle], activation_gradients: Collection[VarHandle]) -> set[int]:
    """By id, the backward ops that only parameters' gradients need. Each op has its stage.

    Nobody waits for a first stage. Its B is its activations' gradients, which frees most of them.
    """
    backward = [op for op in ops if op.backward]
    sent = {
        var
        for op in backward
        for var in _edges(op)
        if var.producer and var.producer.backward and var.producer.stage != op.stage
    }
    senders = {var.producer.stage for var in sent if var.producer}
    needed = sent | {
        var for var in activation_gradients if var.producer and var.producer.stage not in senders
    }
    weights = set()
    last = max((op.phase for op in ops if not op.once), default=1)
    for op in reversed(backward):
        can_wait = op.phase == last and not isinstance(op, Put)
        if can_wait and needed.isdisjoint((*op.outputs, *op.signals)):
            weights.add(id(op))
        else:
            needed.update(_edges(op))
    return weights


def with_own_names(
    graph: Graph, ops: Sequence[OpHandle], weights: set[int], places: Mapping[int, Place]
) -> list[OpHandle]:
    """`ops`, with a second name for each value that a W shares with another stage of its device.

    The last reader of a name frees it. Which of those two is the last, only the schedule says.
    """
    live = set(map(id, ops))
    aliases: dict[tuple[VarHandle, int | None], VarHandle] = {}
    ordered: list[OpHandle] = []

    def is_shared(var: VarHandle, stage: int) -> bool:
        others = (r.stage for r in var.readers if r.backward and id(r) in live)
        return is_freed(var) and any(s != stage and places[s or 0] == places[stage] for s in others)

    for op in ops:
        for var in op.inputs if id(op) in weights else ():
            if (var, op.stage) not in aliases and is_shared(var, op.stage or 0):
                alias = Identity()
                alias.stage, alias.line, alias.backward = op.stage, op.line, True
                alias.phase = op.phase
                (aliases[var, op.stage],) = graph.link_beside(alias, [var], [var])
                live.add(id(alias))
                ordered.append(alias)
        if id(op) in weights:
            graph.rewire(op, [aliases.get((var, op.stage), var) for var in op.inputs])
        ordered.append(op)
    return ordered


def is_freed(var: VarHandle) -> bool:
    """Whether its last reader takes it out of the micro scope. A number is not worth it."""
    is_kept_anyway = var.source in (Source.CONSTANT, Source.PARAMETER)
    return not is_kept_anyway and (var.spec is None or var.spec.ndim > 0)
