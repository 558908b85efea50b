"""Gradients that are summed over calls, and wait on their devices for one update."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Load, Variables
from oarlock.devices.base.values import copied, scaled
from oarlock.graph.planning.main_graph import MainGraph, MainOp, Names, When
from oarlock.handles.comm.gather import gather_parts
from oarlock.handles.comm.transfer import gradient_name, rows_name
from oarlock.stepping.flat_buffers import Bucket
from oarlock.stepping.gradient_allreduce import Gradients, gradients_of, grouped
from oarlock.stepping.gradient_ops import ZeroGradients

_SUMS = "@sums"


class Accumulated(NamedTuple):
    """What the driver knows of the sums."""

    number: int  # of this series of calls. Sums that a device has under another are stale.
    calls: int = 0
    gradients: Gradients = Gradients()
    tables: tuple[str, ...] = ()  # that have had sparse gradients, though perhaps dense ones too

    def plus(self, more: Gradients) -> "Accumulated":
        ours = self.gradients
        dense, tables = _union(ours.dense, more.dense), _union(self.tables, more.sparse)
        sparse = tuple(name for name in tables if name not in dense)
        gradients = Gradients(dense, sparse, _union(ours.made_dense, more.made_dense))
        return Accumulated(self.number, self.calls + 1, gradients, tables)


def _union(a: Sequence[str], b: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*a, *b]))


def add_to_sums(graph: MainGraph, gradients: Gradients, bucket_of: Mapping[str, Bucket]) -> None:
    for owner, buckets, tables in _by_owner(
        gradients.buckets(bucket_of), gradients.sparse, bucket_of
    ):
        graph.run(AddToSums(buckets, tables), owner, gradients_of(buckets, tables), [_SUMS])


def recall_sums(graph: MainGraph, sums: Accumulated, bucket_of: Mapping[str, Bucket]) -> None:
    """Put them where a step's gradients would be."""
    for owner, buckets, tables in _by_owner(
        sums.gradients.buckets(bucket_of), sums.tables, bucket_of
    ):
        slots = gradients_of(buckets, tables)
        graph.run(
            ZeroGradients([bucket_of[n] for n in tables], buckets, [], tables), owner, writes=slots
        )
        graph.run(RecallSums(buckets, tables, {*sums.gradients.dense}), owner, [_SUMS], slots)


def _by_owner(
    buckets: Sequence[Bucket], tables: Sequence[str], bucket_of: Mapping[str, Bucket]
) -> list[tuple[Place, list[Bucket], list[str]]]:
    dense = grouped((bucket.owner, bucket) for bucket in buckets)
    sparse = grouped((bucket_of[name].owner, name) for name in tables)
    return [(owner, dense[owner], sparse[owner]) for owner in [*dense | sparse]]


class AddToSums(MainOp):
    """Its numbers are that of the series, and the factor that the gradients lack."""

    buckets: Sequence[Bucket]
    tables: Sequence[str]
    when = When.COMMIT

    def describe(self, names: Names) -> str:
        return "add the gradients to their sums"

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        number, scale = numbers
        if main.get(_SUMS, (None,))[0] != number:
            main[_SUMS] = number, {}
        sums: dict[str, Any] = main[_SUMS][1]
        for bucket in self.buckets:
            part = main[bucket.name].gradients * scale
            if bucket.name in sums:
                part += sums[bucket.name]
            sums[bucket.name] = part
        for name in map(rows_name, self.tables):
            part = scaled(main[name], scale)
            sums[name] = gather_parts(sums[name], part).merged() if name in sums else part

    def load(self, replica: int, names: Names) -> Load:
        size = sum(bucket.shape_only().nbytes for bucket in self.buckets)
        return Load(2, size, holds={_SUMS: size})


class RecallSums(MainOp):
    buckets: Sequence[Bucket]
    tables: Sequence[str]
    dense: Collection[str]  # the parameters with a dense gradient, to which any rows are added

    def describe(self, names: Names) -> str:
        return "recall the sums"

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        sums = main[_SUMS][1]
        for bucket in self.buckets:
            main[bucket.name].gradients[...] = sums[bucket.name]
        for name in self.tables:
            rows = main[rows_name(name)] = copied(sums[rows_name(name)])
            if name in self.dense:
                main[gradient_name(name)][rows.rows] += rows.value
