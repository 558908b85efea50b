"""A rough time and memory for any layout, from one graph for each tensor degree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.devices.base.topology import Topology
from oarlock.graph.analysis.estimates import Estimator
from oarlock.graph.cutting.footprint import Footprint
from oarlock.graph.placement.layers import most_layers
from oarlock.graph.reach import sources
from oarlock.graph.tensor_parallel.first_part import TimedCollective
from oarlock.handles.comm.transfer import AccumulateOpHandle
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import PIECE_ROWS
from oarlock.handles.ir.var_handle import Source
from oarlock.layouts.candidates import SCHEDULES, Candidate

_UNEVEN = 1.5  # dearest ops, by which the slowest stage exceeds the mean
_UPDATE_TRAFFIC = 10  # bytes that are read and written for each byte of trained parameters
_GATHERED = 6  # layers that a device holds beside its shards


class _Microbatch(NamedTuple):
    """On the first device of a group that runs all the layers."""

    forward: float
    backward: float
    saved: float  # bytes, for the backward pass
    checkpoints: float  # which `recompute` still saves
    passing: float
    grain: float  # seconds of its dearest op, which no cut between stages divides


class Estimates:
    def __init__(self, ops: Sequence[OpHandle], rows: int, state: int, topology: Topology) -> None:
        self._ops, self._rows, self._state, self._topology = ops, rows, state, topology
        self.ops = len(ops)
        self._stages = 1 + max(op.stage or 0 for op in ops)  # more than one only if marked
        nbytes = Estimator(ops).nbytes
        sizes = {var.name: nbytes(var) for var in sources(ops, Source.PARAMETER)}
        trained = {op.parameter for op in ops if isinstance(op, AccumulateOpHandle)}
        self._sizes, self._weights = [*sizes.values()] or [0], sum(sizes.values())
        self._trained = sum(sizes.get(name, 0) for name in trained)
        self._one, self._two = np.array(self._measure(1)), np.array(self._measure(2))

    def _measure(self, rows: int) -> _Microbatch:
        ops, chip = self._ops, self._topology.chip_of(0)
        estimator = Estimator(ops, {PIECE_ROWS: rows})
        times = np.array([estimator.seconds(op, chip) for op in ops])
        times *= [rows / self._rows if op.once else 1 for op in ops]
        forward, backward = np.bincount([op.backward for op in ops], times, 2)
        held = Footprint(ops, [], self._stages, 1, 1, estimator)
        ends = (op.outputs[0] for op in ops if isinstance(op, TimedCollective) and not op.backward)
        checkpoints = sum(map(estimator.nbytes, ends))
        memory = held.saved[0, -1], checkpoints, held.passing[0, -1]
        return _Microbatch(forward, backward, *memory, times.max())

    def _used(self, layout: Candidate) -> int:
        return layout.stages if self._stages == 1 else min(layout.stages, self._stages)

    def sharded(self, layout: Candidate) -> float:
        """The bytes of a stage's part that `shard_parameters` divides among the replicas."""
        return (self._weights + self._trained * (1 + self._state)) / self._used(layout)

    def shard_messages(self, layout: Candidate) -> int:
        """In a step, over all devices."""
        stages, replicas = self._used(layout), layout.replicas
        layers = stages * most_layers(math.ceil(len(self._sizes) / stages), self._weights / stages)
        passes = layout.shard_parameters * (2 + layout.recompute) * layout.microbatches
        return round(layers * passes) * layout.tensor_parallel * replicas * (replicas - 1)

    def of(self, layout: Candidate) -> tuple[float, float]:
        """The seconds of a step, and the most bytes that a device holds."""
        replicas, count = layout.replicas, layout.microbatches
        stages = self._used(layout)
        rows = math.ceil(self._rows / (replicas * count))
        one = _Microbatch(*self._one + (rows - 1) * (self._two - self._one))
        weights, trained, topology = self._weights / stages, self._trained / stages, self._topology
        # Two messages for each byte of a sum, and one for each that is gathered.
        link = topology.between(0, layout.devices - 1)
        per_byte = (replicas - 1) / replicas / link.bandwidth
        each = (one.forward * (1 + layout.recompute) + one.backward) / stages
        each += _UNEVEN * one.grain * (stages > 1)
        end = _UPDATE_TRAFFIC * trained / replicas / topology.chip_of(0).bandwidth
        lasting = weights + trained * (1 + self._state / replicas)
        if layout.shard_parameters:
            messages = 6 * len(self._sizes) / stages * (replicas - 1) * topology.message_time
            each = max(each, (2 * weights + trained) * per_byte) + messages
            lasting = self.sharded(layout) / replicas + _GATHERED * max(self._sizes)
        else:
            end += 2 * trained * per_byte
            lasting += trained * (replicas > 1)  # the other replicas' gradients, as they arrive
        flow = SCHEDULES.get(layout.schedule if stages > 1 else "", SCHEDULES["1f1b"])
        in_flight = min(count, stages) * flow.held
        saved = one.saved * in_flight
        if layout.recompute:
            saved = one.checkpoints * in_flight if one.checkpoints else one.saved
        bubble = (stages - 1) * (flow.bubble if count >= stages else 1)
        return (count + bubble) * each + end, lasting + saved / stages + one.passing
