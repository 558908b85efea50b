"""Summing a call's gradients: over the devices of each replica, and then over the replicas.

Each replica sends every other its chunk of a bucket, sums what it gets in the replicas' order, and
sends the sum back. So each sends less than twice the bucket, whatever their number, and all get the
same bits. Unlike a ring, the first sends wait for nobody, and so can leave in the backward pass.
Many replicas do this in rounds of a few. Sparse rows are gathered instead.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from oarlock.devices.place import Place
from oarlock.devices.plan import MAIN, Apply, Send, Variables
from oarlock.devices.values import SelectedRows, array_module, numbers_of
from oarlock.graph.plans import Plans
from oarlock.graph.segments import Segment
from oarlock.handles.fused import Bucket, Fused
from oarlock.handles.gather import GatherOpHandle
from oarlock.handles.transfer import gradient_name, rows_name


class Reduction:
    """Adds to `plans` what leaves every gradient with its parameter's owner, in all replicas.

    Unless `whole`, each replica gets only its own chunk of a sharded bucket.
    """

    def __init__(self, plans: Plans, bucket_of: Mapping[str, Bucket], whole: bool) -> None:
        self._plans, self._bucket_of = plans, bucket_of
        graphs = list(dict.fromkeys(plans.pieces.values()))
        dense = {name: None for lowered in graphs for name in lowered.dense}
        self._with_rows = {name: None for lowered in graphs for name in lowered.sparse}
        only_rows = [name for name in self._with_rows if name not in dense]
        # These had a dense gradient in an earlier trace, and no device has all of their state.
        self.made_dense = [name for name in only_rows if bucket_of[name].is_sharded and not whole]
        self.dense = [*dense, *self.made_dense]
        self.sparse = [name for name in only_rows if name not in self.made_dense]
        self.buckets = list(dict.fromkeys(bucket_of[name] for name in self.dense))
        for replica in range(len(plans.replicas)):
            self._within_replica(replica)
        if len(plans.replicas) > 1:
            self._across_replicas(whole)

    def _within_replica(self, replica: int) -> None:
        plans, mirror = self._plans, self._plans.replicas[replica]
        graphs = plans.graphs_of(replica)
        owners = {name: self._bucket_of[name].owner for name in (*self.dense, *self.sparse)}
        dense = _guests(((n, s) for graph in graphs for n, s in graph.dense.items()), owners)
        sparse = _guests(((n, s) for graph in graphs for n, s in graph.sparse.items()), owners)
        for place in sorted({*owners.values(), *dense, *sparse}):
            own = [name for name in self._with_rows if owners[name] == place]
            tables = [self._bucket_of[name] for name in own]
            self._open(mirror[place], replica, place, tables, dense[place], own + sparse[place])
            if sparse[place]:
                self._gather(mirror[place], {rows_name(n): [rows_name(n)] for n in sparse[place]})

        sent: defaultdict[tuple[Place, Place], list[str]] = defaultdict(list)
        for guests, name_of in ((dense, gradient_name), (sparse, rows_name)):
            for place, names in guests.items():
                for name in names:
                    sent[mirror[place], mirror[owners[name]]].append(name_of(name))
        arrived = plans.exchange("gradients", sent)
        for owner in sorted(set(owners.values())):
            place, parts = mirror[owner], arrived[mirror[owner]]
            own = [name for name in self._with_rows if owners[name] == owner]
            rows = {name: [name, *parts.pop(name, ())] for name in map(rows_name, own)}
            self._apply(place, "add", _add, parts)
            self._gather(place, rows)
            self._apply(
                place, "add the rows of", _add_rows, [n for n in own if n not in self.sparse]
            )

        waits = {*self._with_rows, *(name for names in dense.values() for name in names)}
        for bucket in self.buckets if len(plans.replicas) > 1 else ():
            sends = self._scatter(bucket, replica, 0)
            if waits.isdisjoint(bucket.specs):
                adders = [s for g in graphs for n in bucket.specs for s in g.dense.get(n, ())]
                plans.send_after(mirror[bucket.owner], adders, sends)
            else:
                plans.by_place[mirror[bucket.owner]].steps += sends

    def _open(
        self,
        place: Place,
        replica: int,
        first: Place,
        tables: list[Bucket],
        dense: list[str],
        sparse: list[str],
    ) -> None:
        """`first` is the device of the first replica that `place` stands for."""
        buckets = [bucket for bucket in self.buckets if bucket.owner == first]
        task = partial(
            _open, replica=replica, tables=tables, buckets=buckets, dense=dense, sparse=sparse
        )
        self._plans.prepare(place, Apply(f"zero {_listed([*buckets, *dense, *sparse])}", task))
        slots = [n for b in buckets for n in (*b.specs, *b.parts(replica))]
        temporaries = [*map(gradient_name, [*slots, *dense]), *map(rows_name, sparse)]
        self._plans.by_place[place].temporaries += temporaries

    def _apply(
        self, place: Place, what: str, task: Callable[..., None], names: Iterable[str]
    ) -> None:
        if names:
            self._plans.by_place[place].steps.append(
                Apply(f"{what} {_listed(names)}", partial(task, names))
            )

    def _gather(self, place: Place, parts: Mapping[str, Sequence[str]]) -> None:
        self._apply(place, "gather", _gather, parts)

    def _scatter(self, bucket: Bucket, replica: int, number: int) -> list[Send]:
        """A replica's sends in one round."""
        event, replicas = f"{bucket.name}/{number}@{replica}", self._plans.replicas
        return [
            Send(
                event, replicas[peer][bucket.owner], MAIN, (gradient_name(bucket.name_of(c)),), True
            )
            for peer, c in self._plans.rounds[replica][number].items()
            if peer != replica
        ]

    def _across_replicas(self, whole: bool) -> None:
        plans = self._plans
        for number in range(len(plans.rounds[0])):
            self._gather_round(number)
            for replica, mirror in enumerate(plans.replicas):
                for bucket in self.buckets if number else ():
                    plans.by_place[mirror[bucket.owner]].steps += self._scatter(
                        bucket, replica, number
                    )
                for bucket in self.buckets:
                    self._sum_round(bucket, replica, number)
        share_chunks(plans, [b for b in self.buckets if whole or not b.is_sharded], gradient_name)

    def _sum_round(self, bucket: Bucket, replica: int, number: int) -> None:
        place, peers = (
            self._plans.replicas[replica][bucket.owner],
            self._plans.rounds[replica][number],
        )
        own = gradient_name(bucket.name_of(peers[replica]))
        others = {peer: f"{own}@{peer}" for peer in peers if peer != replica}
        for peer, name in others.items():
            self._plans.wait(place, f"{bucket.name}/{number}@{peer}", [name])
        self._apply(place, "add", _add, {own: [*others.values()]})

    def _gather_round(self, number: int) -> None:
        plans = self._plans
        tables: defaultdict[Place, list[str]] = defaultdict(list)
        for name in self.sparse:
            tables[self._bucket_of[name].owner].append(rows_name(name))
        for owner, names in tables.items():
            places = plans.mirrors(owner)
            groups = {
                p: [places[peer] for peer in plans.rounds[r][number]] for r, p in enumerate(places)
            }
            sent = {(a, b): names for a, group in groups.items() for b in group if a != b}
            plans.exchange(f"rows/{number}", sent, keep=True)
            for here, group in groups.items():
                self._gather(
                    here, {n: [n if p == here else f"{n}@{p}" for p in group] for n in names}
                )


def share_chunks(plans: Plans, buckets: Sequence[Bucket], name_of: Callable[[str], str]) -> None:
    """Bring each replica's own chunks, which are in the main scope, to all the others."""
    for number in reversed(range(len(plans.rounds[0]))):
        sent: defaultdict[tuple[Place, Place], list[str]] = defaultdict(list)
        for (replica, mirror), bucket in itertools.product(enumerate(plans.replicas), buckets):
            peers = plans.rounds[replica][number]
            name = name_of(bucket.name_of(peers[replica]))
            for peer in peers:
                if peer != replica:
                    sent[mirror[bucket.owner], plans.replicas[peer][bucket.owner]].append(name)
        for place, parts in plans.exchange(f"chunks/{number}", sent, keep=True).items():
            plans.by_place[place].steps.append(
                Apply(f"store {_listed(parts)}", partial(_store, parts))
            )


def _guests(
    adders: Iterable[tuple[str, list[Segment]]], owners: Mapping[str, Place]
) -> defaultdict[Place, list[str]]:
    """For each device, the gradients to which it adds though another owns their parameter."""
    guests: defaultdict[Place, list[str]] = defaultdict(list)
    pairs = {(segment.place, name) for name, segments in adders for segment in segments}
    for place, name in sorted(pairs):
        if place != owners[name]:
            guests[place].append(name)
    return guests


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _open(
    main: Variables,
    replica: int,
    tables: Sequence[Bucket],
    buckets: Sequence[Bucket],
    dense: Sequence[str],
    sparse: Sequence[str],
) -> None:
    for bucket in (*tables, *buckets):
        if bucket.name not in main:
            main[bucket.name] = Fused(main, bucket, replica)
    for bucket in buckets:
        main[bucket.name].open_gradients()
    for name in dense:
        lent = numbers_of(main[name])
        main[gradient_name(name)] = array_module(lent).zeros_like(lent)
    for name in sparse:
        table = main[name]
        no_rows = array_module(table).zeros(0, np.int64)
        main[rows_name(name)] = [SelectedRows.unchecked(no_rows, table[:0], len(table))]


def _add(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    for name, sources in parts.items():
        for source in sources:
            main[name] += main.pop(source)


def _store(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    for name, (source,) in parts.items():
        main[name][...] = main.pop(source)


def _gather(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    """Repeated rows are merged at once: they would distort a norm or an adaptive update."""
    for name, sources in parts.items():
        values = [main.pop(source) for source in sources]
        flat = [part for value in values for part in (value if type(value) is list else [value])]
        main[name] = GatherOpHandle().run(*flat).merged()


def _add_rows(names: Sequence[str], main: Variables) -> None:
    for name in names:
        part = main.pop(rows_name(name))
        main[gradient_name(name)][part.rows] += part.value
