"""Blocks: runs of ops between the places at which a cut is worth considering."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from oarlock.devices.base.topology import Chip
from oarlock.devices.base.values import Array
from oarlock.graph.analysis.estimates import Estimator
from oarlock.handles.comm.copy_cross_scope import CarryOpHandle, CopyCrossScopeOpHandle
from oarlock.handles.comm.state import WriteState
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Measure
from oarlock.handles.ops.reductions import Reduce

_SLOW_SECONDS = 1e-4  # an op that takes this long is worth a stage, as a product always is
_MOST_BLOCKS = 256


def bond_of(op: OpHandle) -> Hashable:
    """Ops with the same bond stay together: an instance's, or a carried value's two ends."""
    return op.name if isinstance(op, CarryOpHandle | CopyCrossScopeOpHandle) else op.state


def parameters_of(op: OpHandle) -> list[VarHandle]:
    return [var for var in op.inputs if var.source is Source.PARAMETER]


class Spine:
    """The ops that depend on the batch, in order. Each other op joins one of those."""

    def __init__(self, ops: Sequence[OpHandle]) -> None:
        self.ops: list[OpHandle] = []
        self.places: dict[int, int] = {}  # by id: an op's number here, or that of the op it joins
        floating = []
        for op in ops:
            fed = (v.source is Source.FEED or id(v.producer) in self.places for v in op.inputs)
            if any(fed) or not op.pure:
                self.places[id(op)] = len(self.ops)
                self.ops.append(op)
            else:
                floating.append(op)
        self._join(floating)

    def _join(self, floating: list[OpHandle]) -> None:
        """An op goes to its first reader, but one that reduces a parameter stays beside that."""
        homes: dict[VarHandle, int] = {}
        for number, op in reversed(list(enumerate(self.ops))):
            homes.update(dict.fromkeys(parameters_of(op), number))
        for op in floating:
            if found := [homes[var] for var in op.inputs if var in homes]:
                homes.update(dict.fromkeys(op.outputs, max(found)))
        for op in reversed(floating):
            readers = (self.places.get(id(r)) for var in op.outputs for r in var.readers)
            place = min((n for n in readers if n is not None), default=max(len(self.ops) - 1, 0))
            if isinstance(op, Reduce) and op.outputs[0] in homes:
                place = min(place, homes[op.outputs[0]])
            self.places[id(op)] = place


class Blocks:
    """`starts` are numbers in the spine, and `sent` the bytes that a cut at each would send."""

    def __init__(self, ops: Sequence[OpHandle], chip: Chip, stages: int) -> None:
        estimator = Estimator(ops)
        self.spine = spine = Spine(ops)
        self.starts, self.sent = [0], [0.0]
        if not spine.ops:
            return
        sent = _sent_bytes(ops, spine, estimator)
        seconds, held = np.zeros(len(spine.ops)), np.zeros(len(spine.ops))
        multiplies = np.zeros(len(spine.ops), bool)
        for op in ops:
            place, work = spine.places[id(op)], estimator.work(op)
            seconds[place] += estimator.seconds(op, chip)
            held[place] += sum(map(estimator.nbytes, parameters_of(op)))
            multiplies[place] |= bool(work.flops or work.half_flops)
        is_layer = (multiplies if multiplies.any() else held > 0) | (seconds > _SLOW_SECONDS)
        layers = np.flatnonzero(is_layer | [op.costly for op in spine.ops])
        most = max(_MOST_BLOCKS, 4 * stages)
        if len(layers) > most:  # then evenly in time, parameters and number together
            shares = [np.cumsum(x) / (x.sum() or 1) for x in (seconds, held, np.ones(len(held)))]
            windows = np.floor(np.mean(shares, 0) * most)
            layers = layers[np.unique(windows[layers], return_index=True)[1]]
        for last, following in itertools.pairwise(layers):
            start = min(range(following, last, -1), key=lambda n: (sent[n], self._is_mid_line(n)))
            if sent[start] < math.inf:
                self.starts.append(int(start))
                self.sent.append(sent[start])

    def _is_mid_line(self, number: int) -> bool:
        return self.spine.ops[number - 1].line == self.spine.ops[number].line

    def __len__(self) -> int:
        return len(self.starts)

    def of(self, op: OpHandle) -> int:
        return bisect.bisect(self.starts, self.spine.places[id(op)]) - 1


def _sent_bytes(ops: Sequence[OpHandle], spine: Spine, estimator: Estimator) -> Array:
    """By a cut before each op of the spine. Where there must be none, infinitely many."""
    places = spine.places
    changes, bars = np.zeros(len(spine.ops) + 1), np.zeros(len(spine.ops) + 1)
    bonds: defaultdict[Hashable, list[int]] = defaultdict(list)

    def add(to: Array, spanned: list[int], amount: float) -> None:
        to[min(spanned) + 1] += amount
        to[max(spanned) + 1] -= amount

    for op in ops:
        bonds[bond_of(op)].append(places[id(op)])
        for var in op.outputs:
            spanned = [places[id(user)] for user in (op, *var.readers) if id(user) in places]
            if var.spec is None:  # an object of unknown size, which may not even pickle
                add(bars, spanned, 1)
            else:
                add(changes, spanned, estimator.nbytes(var))
        if isinstance(op, WriteState) and op.writes:  # or all of the parameter would travel
            users = (user for write in (*op.writes, op) for user in write.inputs[0].readers)
            add(bars, [places[id(user)] for user in users if id(user) in places], 1)
        if isinstance(op, Measure) and id(op.inputs[0].producer) in places:
            add(bars, [places[id(op)], places[id(op.inputs[0].producer)]], 1)
    for bond, spanned in bonds.items():
        add(bars, spanned, bond is not None)
    return np.where(np.cumsum(bars) > 0, math.inf, np.cumsum(changes))
