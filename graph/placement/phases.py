"""Phases: what all pieces must have done before a join, and what can follow it.

Ops that run for each piece have odd phases, and those that run once have the even ones between.
Within a phase the pieces are pipelined, so a graph should do as much as it can in one.
"""

from collections.abc import Callable, Mapping, Sequence

from oarlock.graph.graph import Graph
from oarlock.handles.comm.copy_cross_scope import Put, Take
from oarlock.handles.ir.op_handle import OpHandle

FINAL_PHASE = 1_000_000  # of what no piece waits for
_Earlier = Mapping[int, Sequence[OpHandle]]  # by an op's id, those that cannot be in a later phase


def assign_phases(graph: Graph) -> None:
    """The forward pass runs as late as it can, so that the backward pass may follow it at once.

    The gradients are then added up as early as they can be, which frees the activations.
    """
    ops = graph.live_ops(graph.outputs)
    if not any(op.once for op in ops):
        return
    puts = {op.name: op for op in ops if isinstance(op, Put)}
    earlier = {id(op): [v.producer for v in (*op.inputs, *op.waits) if v.producer] for op in ops}
    for op in ops:
        if isinstance(op, Take) and op.name in puts:
            earlier[id(op)].append(puts[op.name])
    _advance(ops, earlier, restart=ops)
    backward = [op for op in ops if op.backward]
    last = max((op.phase for op in backward if not op.once), default=1)
    _delay(ops, earlier, lambda sink: max(sink.phase, last + sink.once))
    _advance(ops, earlier, restart=backward)
    _delay(ops, earlier, lambda sink: sink.phase)
    _advance(ops, earlier, restart=[])
    awaited = {var for op in ops if not op.once for var in op.inputs}
    for op in reversed(ops):
        if op.once and awaited.isdisjoint((*op.outputs, *op.signals)):
            op.phase = FINAL_PHASE
        elif op.once:
            awaited.update(op.inputs, op.waits)


def _advance(ops: Sequence[OpHandle], earlier: _Earlier, restart: Sequence[OpHandle]) -> None:
    """Give each op the first phase that it can have, from its present one on."""
    for op in restart:
        op.phase = int(not op.once)
    is_settled = False
    while not is_settled:  # a carried value leads back to an earlier op
        is_settled = True
        for op in ops:
            for other in earlier[id(op)]:
                if op.phase < other.phase:
                    op.phase, is_settled = other.phase + (other.once != op.once), False


def _delay(ops: Sequence[OpHandle], earlier: _Earlier, of_sink: Callable[[OpHandle], int]) -> None:
    """Give the last phase that it can have to each op that a parameter's gradient needs."""
    limits: dict[int, int] = {}
    is_settled = False
    while not is_settled:
        is_settled = True
        for op in reversed(ops):
            if id(op) not in limits and op.backward and not op.pure:
                limits[id(op)] = of_sink(op)
            for other in earlier[id(op)] if id(op) in limits else ():
                limit = limits[id(op)] - (other.once != op.once)
                if limit < limits.get(id(other), limit + 1):
                    limits[id(other)], is_settled = limit, False
    for op in ops:
        op.phase = limits.get(id(op), op.phase)
