"""The ops that send rows to their branches and bring them back. Each pair is a gradient's too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import Array, array_module, on_host, put_rows, take_rows
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.layout import (
    Layout,
    Partitioning,
    Proposal,
    Split,
    by_levels,
    levels_of,
)
from oarlock.handles.ir.op_handle import Elementwise, Emitter, Primitive, one_or_all
from oarlock.handles.ir.sizes import Dim, data_size
from oarlock.handles.ir.spec import Spec, StandIn
from oarlock.handles.ir.var_handle import VarHandle


def route(index: Array, count: int) -> Any:
    xp = array_module(index)
    routes = [xp.flatnonzero(index == branch) for branch in range(count)]
    if sum(map(len, routes)) != len(index):
        stray = index[(index < 0) | (index >= count)]
        raise BadValueError(f"the index {int(stray[0])} names none of the {count} branches")
    return one_or_all(routes)


class _Routed(NamedTuple):
    """A route is private: it numbers the rows of its piece from 0."""

    flags: VarHandle  # that the user gave, which may have been spread over ragged rows
    branch: int
    source: Dim  # the part that it picks from
    is_spread: bool


def _routes(layouts: Sequence[Layout]) -> list[tuple[Split, _Routed]]:
    """None at all, unless each of them is split."""
    splits = [layout for layout in layouts if isinstance(layout, Split)]
    found = [(split, split.private) for split in splits if isinstance(split.private, _Routed)]
    return found if len(found) == len(layouts) else []


class Route(Primitive):
    """From each row's branch, each branch's rows in ascending order."""

    count: int

    def run(self, *values: Any) -> Any:
        return route(values[0], self.count)

    def infer(self, *specs: Spec) -> list[Spec]:
        return [Spec((data_size(),), np.intp) for _ in range(self.count)]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(route, *args, count=self.count)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        part, index = proposal.split.part, self.inputs[0]
        if proposal.at or proposal.split != Split(0, part):
            return None
        is_spread = isinstance(index.producer, SpreadIndex)
        index = index.producer.inputs[0] if index.producer and is_spread else index
        routes = [
            Split(0, proposal.part_by(index, i, part), private=_Routed(index, i, part, is_spread))
            for i in range(self.count)
        ]
        return Partitioning([proposal.split], routes)


def split_rows(x: Any, *routes: Array) -> Any:
    if x.shape[0] != (flags := sum(map(len, routes))):
        unit = "sequences" if isinstance(x, Offsets) else "rows"
        raise BadValueError(
            f"the mask or index has length {flags}, but there are {x.shape[0]} {unit}"
        )
    if isinstance(x, Offsets):
        return one_or_all([x.take(on_host(rows))[0] for rows in routes])
    return one_or_all([take_rows(x, rows) for rows in routes])


class SplitRows(Primitive):
    """Inputs: an array or offsets, then the routes."""

    allocates_output = True

    def run(self, *values: Any) -> Any:
        return split_rows(*values)

    def infer(self, *specs: Spec) -> list[Spec]:
        x, *routes = specs
        return [x.with_shape((rows.shape[0], *x.shape[1:])) for rows in routes]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(split_rows, *args)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        given, routes = proposal.layouts[0], _routes(proposal.layouts[1:])
        if not routes:
            return None
        below = given.levels if isinstance(given, Split) else ()
        parts = [
            Split(0, split.part, 1, tuple(proposal.part_by(*routed[:2], level) for level in below))
            for split, routed in routes
        ]
        return Partitioning([Split(0, routes[0][1].source), *proposal.layouts[1:]], parts)

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        x, *routes = args
        return [bind(MergeRows(x.spec.shape[0], len(gs)), *gs, *routes), *[None] * len(routes)]


def merge_rows(*values: Any) -> Any:
    pairs = list(zip(values[: len(values) // 2], values[len(values) // 2 :], strict=True))
    pairs = [(part, rows) for part, rows in pairs if len(rows)] or pairs[:1]
    first = pairs[0][0]
    for part, rows in pairs:
        if part.shape != (len(rows), *first.shape[1:]):
            raise BadValueError(
                f"a branch was given {len(rows)} rows, and returned shape {part.shape} "
                f"where {(len(rows), *first.shape[1:])} was due"
            )
    if isinstance(first, Offsets):
        places = np.argsort(np.concatenate([on_host(rows) for _, rows in pairs]))
        return Offsets.joined([part for part, _ in pairs]).take(places)[0]
    xp = array_module(first)
    merged = xp.empty((sum(len(rows) for _, rows in pairs), *first.shape[1:]), first.dtype)
    for part, rows in pairs:
        put_rows(merged, rows, part)
    return merged


class MergeRows(Primitive):
    """Inputs: each branch's array or offsets, then each branch's route."""

    rows: Dim
    count: int
    allocates_output = True

    def run(self, *values: Any) -> Any:
        return merge_rows(*values)

    def infer(self, *specs: Spec) -> Spec:
        return specs[0].with_shape((self.rows, *specs[0].shape[1:]))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(merge_rows, *args)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        given, routes = proposal.layouts[: self.count], _routes(proposal.layouts[self.count :])
        if not routes:
            return None
        # A LoDTensor's rows fit its offsets, whatever their parts are called.
        parts = [
            Split(0, own.part if routed.is_spread and isinstance(own, Split) else split.part)
            for own, (split, routed) in zip(given, routes, strict=True)
        ]
        depth = len(given[0].levels) if isinstance(given[0], Split) else 0
        below = tuple(proposal.part_by(self.outputs[0], level) for level in range(depth))
        merged = Split(0, routes[0][1].source, 1, below)
        return Partitioning([*parts, *proposal.layouts[self.count :]], [merged])

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        parts = bind_all(SplitRows(), gs[0], *args[self.count :])
        return [parts[i] if is_wanted else None for i, is_wanted in enumerate(wanted)]


def spread_index(index: Array, offsets: Offsets) -> Array:
    if len(index) != offsets.shape[0]:
        raise BadValueError(
            f"the mask or index has length {len(index)}, but there are {offsets.shape[0]} sequences"
        )
    lengths = np.diff(offsets.first_rows(np.arange(len(index) + 1)))
    return take_rows(index, np.repeat(np.arange(len(index)), lengths))


class SpreadIndex(Primitive):
    """From each top-level sequence's branch, each row's."""

    def run(self, *values: Any) -> Array:
        return spread_index(*values)

    def infer(self, *specs: Spec) -> Spec:
        return Spec((data_size(),), specs[0].dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(spread_index, *args)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        levels = levels_of(self.inputs[1])
        return by_levels(proposal, [levels[:1], levels], [levels[-1:]])


def no_offsets(depth: int) -> Offsets:
    return Offsets([np.zeros(1, np.int64)] * depth, 0)


class LeaveBranch(Elementwise):
    """A branch's value for its parent scope: zeros, if the branch was skipped."""

    shape: tuple[Dim, ...]
    is_view = True

    def infer(self, *specs: Spec) -> Spec:
        return specs[0]

    def code(self, emit: Emitter, *args: str) -> str:
        spec = self.outputs[0].spec
        assert spec is not None
        if spec.depth is not None:
            zeros = emit.call(no_offsets, depth=spec.depth)
        else:
            zeros = emit.call("xp.zeros", emit.literal(self.shape), dtype=spec.dtype)
        return f"{zeros} if {args[0]} is None else {args[0]}"

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return g


def leave_branch(value: Any) -> Any:
    spec = value.known_spec if isinstance(value, StandIn) else None
    return value if spec is None else bind(LeaveBranch(spec.shape), value)
