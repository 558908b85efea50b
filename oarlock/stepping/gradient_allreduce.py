"""Summing a call's gradients: over the devices of each replica, and then over the replicas."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from oarlock.devices.base.place import Place
from oarlock.graph.codegen.lower import Lowered
from oarlock.graph.placement.segments import Segment
from oarlock.graph.placement.sharding import is_shard
from oarlock.graph.planning.main_graph import MainGraph
from oarlock.handles.comm.transfer import gradient_name, rows_name
from oarlock.stepping.collectives import AllGather, AllGatherRows, ReduceScatter
from oarlock.stepping.flat_buffers import Bucket
from oarlock.stepping.gradient_ops import Add, AddRows, GatherRows, ZeroGradients

K = TypeVar("K")
V = TypeVar("V")


class Gradients(NamedTuple):
    """The parameters that have one, once it has been reduced."""

    dense: tuple[str, ...] = ()
    sparse: tuple[str, ...] = ()
    made_dense: tuple[str, ...] = ()  # among the dense: they came as rows

    def buckets(self, bucket_of: Mapping[str, Bucket]) -> list[Bucket]:
        return list(dict.fromkeys(bucket_of[name] for name in self.dense))


def grouped(pairs: Iterable[tuple[K, V]]) -> defaultdict[K, list[V]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def gradients_of(buckets: Iterable[Bucket], tables: Iterable[str] = ()) -> list[str]:
    """The variables that hold these dense and sparse gradients."""
    dense = (name for bucket in buckets for name in bucket.specs)
    return [*map(gradient_name, dense), *map(rows_name, tables)]


def all_reduce_gradients(
    graph: MainGraph, graphs: Sequence[Lowered], bucket_of: Mapping[str, Bucket], whole: bool
) -> Gradients:
    """Leave each gradient that `graphs` compute with its parameter's owner, in all replicas.

    Unless `whole`, each replica gets only its own chunk of a sharded bucket.
    """
    dense = {name: None for lowered in graphs for name in lowered.dense}
    with_rows = {name: None for lowered in graphs for name in lowered.sparse}
    only_rows = [name for name in with_rows if name not in dense]
    # These had a dense gradient in an earlier trace, and no device has all of their state.
    made_dense = [name for name in only_rows if bucket_of[name].is_sharded and not whole]
    sparse = [name for name in only_rows if name not in made_dense]
    gradients = Gradients((*dense, *made_dense), (*sparse,), (*made_dense,))
    buckets = grouped((bucket.owner, bucket) for bucket in gradients.buckets(bucket_of))
    tables = grouped((bucket_of[name].owner, name) for name in with_rows)
    dense_guests = _guests([lowered.dense for lowered in graphs], bucket_of)
    sparse_guests = _guests([lowered.sparse for lowered in graphs], bucket_of)
    owners = sorted({*buckets, *tables})
    for place in sorted({*owners, *dense_guests, *sparse_guests}):
        rows, own = tables[place] + sparse_guests[place], [bucket_of[n] for n in tables[place]]
        slots = [*gradients_of(buckets[place], rows), *map(gradient_name, dense_guests[place])]
        graph.run(
            ZeroGradients(own, buckets[place], dense_guests[place], rows), place, writes=slots
        )
        if sparse_guests[place]:
            graph.run(GatherRows(), place, writes=[*map(rows_name, sparse_guests[place])])
    late = {*with_rows, *(name for names in dense_guests.values() for name in names)}
    for owner in owners:
        parts, rows_parts = (
            [
                graph.on(place, name_of(name))
                for place, names in guests.items()
                for name in names
                if bucket_of[name].owner == owner
            ]
            for guests, name_of in ((dense_guests, gradient_name), (sparse_guests, rows_name))
        )
        if parts:
            graph.run(Add(), owner, parts, [*{var.name: None for var in parts}])
        if tables[owner]:
            graph.run(GatherRows(), owner, rows_parts, [*map(rows_name, tables[owner])])
        if mixed := [name for name in tables[owner] if name not in sparse]:
            graph.run(AddRows(mixed), owner, map(rows_name, mixed), [*map(gradient_name, mixed)])
        own_sparse = [name for name in tables[owner] if name in sparse]
        _across_replicas(graph, owner, buckets[owner], own_sparse, late, whole)
    return gradients


def _guests(
    adders: Iterable[Mapping[str, list[Segment]]], bucket_of: Mapping[str, Bucket]
) -> defaultdict[Place, list[str]]:
    """For each device, the gradients to which it adds though another owns their parameter."""
    pairs = {(s.place, name) for found in adders for name in found for s in found[name]}
    return grouped((at, name) for at, name in sorted(pairs) if at != bucket_of[name].owner)


def _across_replicas(
    graph: MainGraph,
    owner: Place,
    buckets: Sequence[Bucket],
    tables: Sequence[str],
    late: set[str],
    whole: bool,
) -> None:
    """The gradients of shards have been scattered as they were computed."""
    buckets = [bucket for bucket in buckets if not any(map(is_shard, bucket.specs))]
    tables = [name for name in tables if not is_shard(name)]
    if buckets:
        graph.run(ReduceScatter(buckets, late), owner, writes=gradients_of(buckets))
    if tables:
        graph.run(AllGatherRows(), owner, writes=gradients_of([], tables))
    if shared := [bucket for bucket in buckets if whole or not bucket.is_sharded]:
        graph.run(AllGather(shared, of_gradients=True), owner, writes=gradients_of(shared))
