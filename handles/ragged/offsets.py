"""Ops on a LoDTensor's offsets, which are a value of their own beside its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import Array
from oarlock.handles.ir.bind import bind, tracer
from oarlock.handles.ir.layout import Partitioning, Proposal, Split, by_levels, levels_of
from oarlock.handles.ir.op_handle import Emitter, Primitive, listed
from oarlock.handles.ir.sizes import Dim, data_size, describe, may_equal
from oarlock.handles.ir.spec import Spec, StandIn, offsets_spec, preferred, spec_of


def depth_of(offsets: Any) -> int:
    spec = spec_of(offsets)
    assert spec is not None and spec.depth is not None
    return spec.depth


def entries_of(offsets: Any) -> Dim:
    spec = spec_of(offsets)
    assert spec is not None
    entries: Dim = spec.shape[0]
    return entries


class MakeOffsets(Primitive):
    """From one array a level, for data with `data_rows` rows."""

    data_rows: Dim

    def infer(self, *specs: Spec) -> Spec:
        for number, level in enumerate(specs):
            if level.ndim != 1:
                raise BadValueError(f"level {number} of the lod has shape {describe(level.shape)}")
        return offsets_spec(specs[0].shape[0] - 1 if specs else self.data_rows, len(specs))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(Offsets.checked, listed(args), rows=self.data_rows)


class FitOffsets(Primitive):
    """Its input, once that is known to end at `data_rows`."""

    data_rows: Dim

    def run(self, *values: Any) -> Any:
        return values[0].fitted(self.data_rows)

    def infer(self, *specs: Spec) -> Spec:
        return specs[0]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(f"{args[0]}.fitted", emit.literal(self.data_rows))

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        split = proposal.split
        rows = (split.part, *split.levels)[-1]
        fits = not proposal.at and proposal.split_of(self.data_rows) == Split(0, rows)
        return Partitioning([split], [split], {"data_rows": rows}) if fits else None


class SameOffsets(Primitive):
    """Its first input, once that is known to equal the second."""

    def run(self, *values: Any) -> Any:
        self.infer(*map(spec_of, values))
        return values[0].same_as(values[1])

    def infer(self, *specs: Any) -> Spec:
        a, b = specs
        if a.depth != b.depth:
            raise BadValueError(f"a lod of depth {a.depth} does not go with one of depth {b.depth}")
        if not may_equal(a.shape[0], b.shape[0]):
            raise BadValueError(
                f"a lod of {describe(a.shape[0])} sequences does not go with one of "
                f"{describe(b.shape[0])}"
            )
        return offsets_spec(preferred(a.shape[0], b.shape[0]), a.depth)

    def code(self, emit: Emitter, *args: str) -> str:
        return f"{args[0]}.same_as({args[1]})"

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        levels = levels_of(self.inputs[0])
        return by_levels(proposal, [levels, levels], [levels])


def same_offsets(first: Any, *others: Any) -> Any:
    for other in {id(x): x for x in others if x is not first}.values():
        first = bind(SameOffsets(), first, other)
    return first


class CoarseOffsets(Primitive):
    """The first `depth` levels."""

    depth: int

    def run(self, *values: Any) -> Any:
        return values[0].coarse(self.depth)

    def infer(self, *specs: Spec) -> Spec:
        return offsets_spec(specs[0].shape[0], self.depth)

    def code(self, emit: Emitter, *args: str) -> str:
        return f"{args[0]}.coarse({self.depth})"

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        levels = levels_of(self.inputs[0])
        return by_levels(proposal, [levels], [levels[: self.depth + 1]])


class FineOffsets(Primitive):
    """What lies below the first `depth` levels."""

    depth: int

    def infer(self, *specs: Any) -> Spec:
        return offsets_spec(data_size(), specs[0].depth - self.depth)

    def code(self, emit: Emitter, *args: str) -> str:
        return f"{args[0]}.fine({self.depth})"

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        levels = levels_of(self.inputs[0])
        return by_levels(proposal, [levels], [levels[self.depth :]])


def coarse_offsets(offsets: Any, depth: int) -> Any:
    return offsets if depth == depth_of(offsets) else bind(CoarseOffsets(depth), offsets)


class Level(Primitive):
    """One level as an array: its offsets, or with `as_lengths` their differences."""

    number: int
    as_lengths: bool = False

    def run(self, *values: Any) -> Array:
        level = values[0].levels[self.number]
        return np.diff(level) if self.as_lengths else level.copy()

    def infer(self, *specs: Spec) -> Spec:
        count = data_size() if self.number else specs[0].shape[0] + (not self.as_lengths)
        return Spec((count,), np.int64)

    def code(self, emit: Emitter, *args: str) -> str:
        level = f"{args[0]}.levels[{self.number}]"
        return emit.on_device(emit.call(np.diff if self.as_lengths else np.copy, level))

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        if not self.as_lengths:
            return None  # each piece's offsets start at 0
        return by_levels(proposal, [levels_of(self.inputs[0])], [[self.number]])


def level_of(value: Any, as_lengths: bool = False) -> tuple[int, Any] | None:
    """If `value` is a traced `x.lod[i]`, or else its lengths: i, and the offsets of x."""
    producer, recorder = value.handle.producer if isinstance(value, StandIn) else None, tracer.get()
    if not isinstance(producer, Level) or producer.as_lengths != as_lengths or recorder is None:
        return None
    return producer.number, recorder.stand_in(producer.inputs[0])


def offsets_behind(lod: Sequence[Any]) -> Any:
    """If `lod` is a traced `x.lod`, or a slice of it: those levels of the offsets of x."""
    found = [origin for origin in map(level_of, lod) if origin is not None]
    first = found[0][0] if found else 0
    is_slice = [number for number, _ in found] == [*range(first, first + len(lod))]
    if not is_slice or len({offsets.handle for _, offsets in found}) != 1:
        return None
    offsets = coarse_offsets(found[0][1], first + len(lod))
    return bind(FineOffsets(first), offsets) if first else offsets
