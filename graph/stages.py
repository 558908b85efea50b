"""Which stage each op belongs to."""

from collections import defaultdict
from collections.abc import Sequence

from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.embedding import Embedding


def follow_inputs(ops: Sequence[OpHandle], known: dict[int, tuple[int, int]], start: int) -> None:
    """Add to `known`, by id, the number and stage of each op with a mark or a staged input."""
    for number in range(start, len(ops)):
        op = ops[number]
        if op.stage is not None:
            known[id(op)] = number, op.stage
        elif id(op) not in known:
            staged = [known[id(v.producer)] for v in op.inputs if id(v.producer) in known]
            if staged:
                known[id(op)] = number, max(staged)[1]


def assign_stages(ops: Sequence[OpHandle]) -> list[int]:
    """An unmarked op joins its latest staged input, else its first consumer, else stage 0."""
    known: dict[int, tuple[int, int]] = {}
    follow_inputs(ops, known, 0)
    for number, op in reversed(list(enumerate(ops))):
        if id(op) not in known:
            staged = [known[id(r)] for var in op.outputs for r in var.readers if id(r) in known]
            if staged:
                known[id(op)] = number, min(staged)[1]
    follow_inputs(ops, known, 0)
    return [known.get(id(op), (0, 0))[1] for op in ops]


def settle_stages(ops: Sequence[OpHandle]) -> None:
    """So that an op no longer follows its inputs and readers, which passes may change."""
    for op, stage in zip(ops, assign_stages(ops), strict=True):
        op.stage = stage


def look_up_at_home(ops: Sequence[OpHandle]) -> None:
    """Ids go to a table and rows come back, so that it need not be lent whole in every step."""
    readers: defaultdict[VarHandle, list[OpHandle]] = defaultdict(list)
    for op in ops:
        for var in op.inputs:
            if var.source is Source.PARAMETER:
                readers[var].append(op)
    for table, (first, *others) in readers.items():
        lookups = [op for op in others if isinstance(op, Embedding) and op.inputs[0] is table]
        borrowers = {op.stage for op in others if op not in lookups} if lookups else set()
        for op in lookups:
            op.stage = op.stage if op.stage in borrowers else first.stage
