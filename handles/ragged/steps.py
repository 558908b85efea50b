"""Ragged sequences step by step: the rank table, and the two operators that undo each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from oarlock.devices.base.errors import (
    BadTypeError,
    BadValueError,
    MixedDtypesError,
    TraceError,
    whole_number,
)
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import Array, put_rows, take_rows
from oarlock.handles.ir.bind import bind, is_tracing
from oarlock.handles.ir.layout import (
    Layout,
    Partitioning,
    Proposal,
    Split,
    by_levels,
    levels_of,
)
from oarlock.handles.ir.op_handle import Emitter, Primitive
from oarlock.handles.ir.sizes import data_size, describe
from oarlock.handles.ir.spec import Spec, StandIn, array_spec, offsets_spec, same_rows
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ragged.lod_tensor import LoDTensor, checked_lod, joined_rows
from oarlock.handles.ragged.offsets import coarse_offsets, depth_of


def _known(offsets: Any, what: str) -> Offsets:
    if isinstance(offsets, StandIn):
        raise TraceError(
            f"Python asks for {what}, which only the data can tell. Loop with ol.dynamic_rnn, or "
            "work on the whole LoDTensor"
        )
    known: Offsets = offsets
    return known


@dataclass(eq=False, repr=False)
class LoDRankTable:
    """One level's sequences, longest first, and of equal ones the earlier first."""

    offsets: Any  # that level and those above it

    @property
    def items(self) -> list[tuple[int, int]]:
        """The pairs (index, length)."""
        ranking = _known(self.offsets, "a rank table's items").ranking
        lengths = ranking.lengths[ranking.order]
        return list(zip(ranking.order.tolist(), lengths.tolist(), strict=True))

    def __repr__(self) -> str:
        return f"LoDRankTable({self.offsets})"


def lod_rank_table(x: LoDTensor, level: int = 0) -> LoDRankTable:
    """Rank the sequences of one level of `x` by how many entries of the next they have."""
    depth = depth_of(checked_lod("lod_rank_table", x).offsets)
    if whole_number("level", level, 0) >= depth:
        raise BadValueError(f"there is no level {level} in a lod of depth {depth}")
    return LoDRankTable(coarse_offsets(x.offsets, level + 1))


@dataclass(eq=False, repr=False)
class LoDTensorArray(Sequence[LoDTensor]):
    """Step t holds element t of every sequence that is longer than t, in the table's order."""

    packed: LoDTensor  # all steps, end to end
    table: LoDRankTable

    def __len__(self) -> int:
        return len(_known(self.table.offsets, "the number of steps").ranking.counts)

    @overload
    def __getitem__(self, t: int) -> LoDTensor: ...
    @overload
    def __getitem__(self, t: slice) -> list[LoDTensor]: ...
    def __getitem__(self, t: int | slice) -> LoDTensor | list[LoDTensor]:
        chosen = range(len(self))[t]
        if isinstance(chosen, range):
            return [self[step] for step in chosen]
        start, stop = self.table.offsets.ranking.bounds[chosen : chosen + 2].tolist()
        inner = self.packed.offsets
        rows = slice(inner.first_rows(start), inner.first_rows(stop))
        return LoDTensor.of(self.packed.data[rows], inner[start:stop])

    def __iter__(self) -> Iterator[LoDTensor]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, more: Sequence[Any]) -> list[Any]:
        return [*self, *more]

    def __radd__(self, more: Sequence[Any]) -> list[Any]:
        return [*more, *self]

    def __eq__(self, other: object) -> bool:
        return self is other or (other == [] and not len(self))

    def __repr__(self) -> str:
        return f"LoDTensorArray({self.packed!r}, {self.table!r})"


def to_steps(data: Array, offsets: Offsets, table: Offsets) -> tuple[Array, Offsets]:
    ours = offsets.fitted(len(data)).coarse(table.depth)
    if ours is not table and not np.array_equal(ours.levels[-1], table.levels[-1]):
        raise BadValueError(f"the rank table was made for the lod {table}, not for {ours}")
    inner, rows = offsets.fine(table.depth).take(table.ranking.to_steps)
    return take_rows(data, rows), inner


def from_steps(packed: Array, inner: Offsets, table: Offsets) -> tuple[Array, Offsets]:
    inner, rows = inner.fitted(len(packed)).take(table.ranking.from_steps)
    offsets = Offsets((*table.levels, *inner.levels)) if inner.depth else table
    return take_rows(packed, rows), offsets


def in_steps(layout: Layout, table: VarHandle) -> Split:
    """A piece orders its steps by its own rank table, and not as the whole batch would."""
    assert isinstance(layout, Split)
    return replace(layout, private=table)


class _Reordering(Primitive):
    """Inputs: rows, their offsets, and a rank table's. Results: the same in another order."""

    spec: Spec | None = None  # of the rows, where they are some earlier value's gradient
    allocates_output = True


class ToSteps(_Reordering):
    def run(self, *values: Any) -> Any:
        return to_steps(*values)

    def infer(self, *specs: Any) -> list[Spec]:
        data, offsets, table = specs
        rows, elements = data_size(), data_size()
        depth = offsets.depth - table.depth
        return [
            self.spec or data.with_shape((rows, *data.shape[1:])),
            offsets_spec(elements, depth),
        ]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(to_steps, *args)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        levels, ranked = levels_of(self.inputs[1]), levels_of(self.inputs[2])
        found = by_levels(
            proposal, [levels[-1:], levels, ranked], [levels[-1:], levels[ranked[-1] :]]
        )
        if found is None or proposal.split.private:
            return None
        steps = [in_steps(layout, self.inputs[2]) for layout in found.outputs]
        return found._replace(outputs=steps)

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        return [bind(FromSteps(args[0].spec), gs[0], outs[1], args[2])[0], None, None]


class FromSteps(_Reordering):
    def run(self, *values: Any) -> Any:
        return from_steps(*values)

    def infer(self, *specs: Any) -> list[Spec]:
        packed, inner, table = specs
        return [
            self.spec or packed.with_shape((data_size(), *packed.shape[1:])),
            offsets_spec(table.shape[0], table.depth + inner.depth),
        ]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(from_steps, *args)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        packed, inner, table = proposal.layouts
        if not (
            isinstance(packed, Split) and isinstance(inner, Split) and isinstance(table, Split)
        ):
            return None
        rows, offsets = Split(0, packed.part), replace(table, levels=(*table.levels, *inner.levels))
        steps = [in_steps(Split(0, layout.part), self.inputs[2]) for layout in (packed, inner)]
        return Partitioning([*steps, table], [rows, offsets])

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        return [bind(ToSteps(args[0].spec), gs[0], outs[1], args[2])[0], None, None]


def _check_counts(counts: Array, table: Offsets) -> None:
    wanted = table.ranking.counts
    if len(counts) != len(wanted):
        raise BadValueError(
            f"there are {len(counts)} steps, but the rank table's longest sequence has length "
            f"{len(wanted)}"
        )
    if (wrong := np.flatnonzero(counts != wanted)).size:
        t = wrong[0]
        raise BadValueError(
            f"step {t} has {counts[t]} elements, but {wanted[t]} of the rank table's sequences "
            f"are longer than {t}"
        )


def refit_steps(inner: Offsets, made_with: Offsets, table: Offsets) -> Offsets:
    _check_counts(made_with.ranking.counts, table)
    return inner


def join_steps(table: Offsets, *steps: Offsets) -> Offsets:
    counts = [step.shape[0] for step in steps]
    # Sequences that are all empty have no steps, but one empty step may show the rows' shape.
    if counts != [0] or table.rows:
        _check_counts(np.array(counts), table)
    return Offsets.joined(steps)


class RefitSteps(Primitive):
    """Packed steps' offsets, once steps made with one table are known to fit another."""

    def run(self, *values: Any) -> Any:
        return refit_steps(*values)

    def infer(self, *specs: Spec) -> Spec:
        return specs[0]

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(refit_steps, *args)


class JoinSteps(Primitive):
    """Inputs: a rank table's offsets, then each step's, which must fit it."""

    def run(self, *values: Any) -> Any:
        return join_steps(*values)

    def infer(self, *specs: Any) -> Spec:
        return offsets_spec(data_size(), specs[1].depth)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(join_steps, *args)


def _checked_table(table: Any) -> Any:
    if not isinstance(table, LoDRankTable):
        raise BadTypeError(f"expected a table from ol.lod_rank_table, not {table!r}")
    return table.offsets


def lod_tensor_to_array(x: LoDTensor, table: LoDRankTable) -> LoDTensorArray:
    """The steps of `x`. Each keeps the levels below the table's."""
    ranked, depth = _checked_table(table), depth_of(checked_lod("lod_tensor_to_array", x).offsets)
    if depth_of(ranked) > depth:
        raise BadValueError(
            f"the rank table is of level {depth_of(ranked) - 1}, but the lod has depth {depth}"
        )
    return LoDTensorArray(LoDTensor.of(*bind(ToSteps(), x.data, x.offsets, ranked)), table)


def array_to_lod_tensor(steps: Sequence[Any], table: LoDRankTable) -> LoDTensor:
    """The sequences of `steps`, in their first order. A step is a LoDTensor or an array."""
    ranked = _checked_table(table)
    if isinstance(steps, LoDTensorArray):
        data, inner = steps.packed.data, steps.packed.offsets
        if steps.table.offsets is not ranked:
            inner = bind(RefitSteps(), inner, steps.table.offsets, ranked)
        return LoDTensor.of(*bind(FromSteps(), data, inner, ranked))
    listed = _checked_steps(steps, ranked)
    inner = bind(JoinSteps(), ranked, *(step.offsets for step in listed))
    arrays = [step.data for step in listed]
    if not is_tracing() and not inner.depth and all(type(x) is np.ndarray for x in arrays):
        return LoDTensor.of(_scattered(arrays, ranked), ranked)
    return LoDTensor.of(*bind(FromSteps(), joined_rows(arrays), inner, ranked))


def _scattered(steps: Sequence[Array], table: Offsets) -> Array:
    """Each step straight to its rows, which saves joining them first."""
    data = np.empty((table.rows, *steps[0].shape[1:]), steps[0].dtype)
    firsts = table.levels[-1][table.ranking.order]
    for t, step in enumerate(steps):
        put_rows(data, firsts[: len(step)] + t, step)
    return data


def _checked_steps(given: Any, table: Any) -> list[LoDTensor]:
    if not isinstance(given, list | tuple):
        raise BadTypeError(f"steps must be a list of LoDTensors or arrays, not {given!r}")
    if not given:
        if not isinstance(table, StandIn):
            _check_counts(np.zeros(0), table)
        raise BadValueError(
            "the list of steps is empty, so the rows' shape is unknown. Pass what "
            "ol.lod_tensor_to_array gave, or one step with no rows"
        )
    steps = [x if isinstance(x, LoDTensor) else LoDTensor(x, []) for x in given]
    first = steps[0]
    for t, step in enumerate(steps):
        if step.dtype != first.dtype:
            raise MixedDtypesError(f"step {t} has dtype {step.dtype}, not {first.dtype}")
        if (depth := depth_of(step.offsets)) != depth_of(first.offsets):
            raise BadValueError(f"step {t} has {depth} levels, not {depth_of(first.offsets)}")
        ours, theirs = (array_spec(f"step {t}", x.data) for x in (step, first))
        if not same_rows(ours, theirs):
            raise BadValueError(
                f"step {t} has rows of shape {describe(ours.shape[1:])}, "
                f"not {describe(theirs.shape[1:])}"
            )
    return steps
