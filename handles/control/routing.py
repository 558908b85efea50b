"""The ops that send rows to their branches and bring them back. Each pair is a gradient's too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import Array, array_module, on_host, put_rows, take_rows
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.op_handle import Emitter, Primitive, one_or_all
from oarlock.handles.ir.sizes import Dim, batch_symbol, in_runs
from oarlock.handles.ir.spec import Spec, StandIn, ragged_size


def route(index: Array, count: int) -> Any:
    xp = array_module(index)
    routes = [xp.flatnonzero(index == branch) for branch in range(count)]
    if sum(map(len, routes)) != len(index):
        stray = index[(index < 0) | (index >= count)]
        raise BadValueError(f"the index {int(stray[0])} names none of the {count} branches")
    return one_or_all(routes)


@dataclass(eq=False, repr=False)
class Route(Primitive):
    """From each row's branch, each branch's rows in ascending order."""

    count: int

    def run(self, *values: Any) -> Any:
        return route(values[0], self.count)

    def infer(self, *specs: Spec) -> list[Spec]:
        rows = batch_symbol(specs[0].shape)
        sizes = (in_runs(ragged_size(*specs), rows.runs if rows else 1) for _ in range(self.count))
        return [Spec((size,), np.intp) for size in sizes]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(route, *args, count=self.count)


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
    adds = (0,)

    def run(self, *values: Any) -> Any:
        return split_rows(*values)

    def infer(self, *specs: Spec) -> list[Spec]:
        x, *routes = specs
        return [x.with_shape((rows.shape[0], *x.shape[1:])) for rows in routes]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(split_rows, *args)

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


@dataclass(eq=False, repr=False)
class MergeRows(Primitive):
    """Inputs: each branch's array or offsets, then each branch's route."""

    rows: Dim
    count: int
    allocates_output = True

    def __post_init__(self) -> None:
        self.adds = range(self.count)

    def run(self, *values: Any) -> Any:
        return merge_rows(*values)

    def infer(self, *specs: Spec) -> Spec:
        return specs[0].with_shape((self.rows, *specs[0].shape[1:]))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(merge_rows, *args)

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
        return Spec((ragged_size(*specs),), specs[0].dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(spread_index, *args)


def no_offsets(depth: int) -> Offsets:
    return Offsets([np.zeros(1, np.int64)] * depth, 0)


@dataclass(eq=False, repr=False)
class LeaveBranch(Primitive):
    """A branch's value for its parent scope: zeros, if the branch was skipped."""

    shape: tuple[Dim, ...]
    adds = (0,)
    rearranges = is_view = True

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
