"""What a stage would hold in memory, for every run of blocks that could become one."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from oarlock.devices.base.values import Array
from oarlock.graph.analysis.costs import viewed
from oarlock.graph.analysis.estimates import Estimator
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle


class Footprint:
    """Tables of bytes, by a run's first block and the block after its last.

    `lasting` is held throughout a call, `saved` for each micro-batch until its backward pass, and
    `passing` is the most that one block needs beside those. An op's stage is its block.
    In place of a `cheap` value, the backward pass gets what that is computed from.
    """

    def __init__(
        self,
        ops: Sequence[OpHandle],
        outputs: Sequence[VarHandle],
        blocks: int,
        microbatches: int,
        copies: float,
        estimator: Estimator,
        cheap: Collection[VarHandle] = (),
    ) -> None:
        readers: defaultdict[VarHandle, set[int]] = defaultdict(set)
        keepers: defaultdict[VarHandle, set[int]] = defaultdict(set)
        for op in ops:
            for var in map(_buffer_of, op.inputs):
                if var.producer is None:
                    readers[var].add(op.stage or 0)
                elif op.backward and not var.producer.backward:
                    keepers[var].add(op.stage or 0)
        for op in reversed(ops):
            for users in [keepers.pop(x) for x in op.outputs if x in cheap and x in keepers]:
                for var in (var for var in map(_buffer_of, op.inputs) if var.producer):
                    keepers[var] |= users
        lasting, saved = _Table(blocks), _Table(blocks)
        for var, users in readers.items():
            size = estimator.nbytes(var)
            if var.source is Source.PARAMETER:
                lent = min(copies, 2)  # the optimizer's state is with the first reader alone
                lasting.add(users, lent * size)
                lasting.add([min(users)], (copies - lent) * size)
            else:
                lasting.add(users, size * (microbatches if var.source is Source.FEED else 1))
        for var in map(_buffer_of, outputs):
            if var.producer is not None:
                lasting.add([var.producer.stage or 0], (microbatches - 1) * estimator.nbytes(var))
        for var, users in keepers.items():
            saved.add(users, estimator.nbytes(var))
        self.lasting, self.saved = lasting.totals(), saved.totals()
        peaks = np.append(0, _peaks(ops, blocks, keepers, estimator))
        self.passing = np.maximum.accumulate(np.triu(np.tile(peaks, (blocks + 1, 1)), 1), 1)


class _Table:
    """A value counts once in each run that has any of its users."""

    def __init__(self, blocks: int) -> None:
        self._changes = np.zeros((blocks + 1, blocks + 1))

    def add(self, users: Collection[int], size: float) -> None:
        earliest = 0  # start of the runs in which this user is the first
        for user in sorted(users):
            self._changes[earliest, user + 1] += size
            self._changes[user + 1, user + 1] -= size
            earliest = user + 1

    def totals(self) -> Array:
        return self._changes.cumsum(0).cumsum(1)


def _peaks(
    ops: Sequence[OpHandle], blocks: int, keepers: dict[VarHandle, set[int]], estimator: Estimator
) -> Array:
    """For each block, the most bytes alive at once in values that it does not save."""
    spans: dict[tuple[int, VarHandle], tuple[int, int]] = {}
    for number, op in enumerate(ops):
        for var in map(_buffer_of, (*op.inputs, *op.outputs)):
            key = op.stage or 0, var
            if var.producer is not None and key[0] not in keepers.get(var, ()):
                spans[key] = spans.get(key, (number,))[0], number
    changes = []
    for (block, var), (first, last) in spans.items():
        size = estimator.nbytes(var)
        changes += [(first, size, block), (last + 1, -size, block)]
    held, peaks = np.zeros(blocks), np.zeros(blocks)
    for _, size, block in sorted(changes):
        held[block] += size
        peaks[block] = max(peaks[block], held[block])
    return peaks


def _buffer_of(var: VarHandle) -> VarHandle:
    while var.producer is not None and (base := viewed(var.producer)) is not None:
        var = base
    return var
