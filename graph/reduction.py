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

from oarlock.devices.place import Place
from oarlock.devices.plan import MAIN, Apply, Load, Send
from oarlock.graph.plans import Plans
from oarlock.graph.segments import Segment
from oarlock.handles import gradient_tasks as tasks
from oarlock.handles.fused import Bucket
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
        self._owned: defaultdict[Place, list[Bucket]] = defaultdict(list)
        for bucket in self.buckets:
            self._owned[bucket.owner].append(bucket)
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
            self._add(place, parts)
            self._gather(place, rows)
            mixed = {gradient_name(n): [rows_name(n)] for n in own if n not in self.sparse}
            _merge(plans, place, "add rows to", tasks.add_rows, mixed, kernels=3)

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
        buckets = self._owned[first]
        what = tasks.Slots(replica, tables, buckets, dense, sparse)
        sizes = {gradient_name(bucket.name): bucket.hollow().nbytes for bucket in buckets}
        load = Load(
            1, sum(sizes.values()) // 2, holds=sizes, outline=partial(tasks.open_hollow, what)
        )
        text = f"zero {_listed([*buckets, *dense, *sparse])}"
        self._plans.prepare(place, Apply(text, partial(tasks.open_slots, what), load))
        slots = [n for b in buckets for n in (*b.specs, *b.parts(replica))]
        temporaries = [*map(gradient_name, [*slots, *dense]), *map(rows_name, sparse)]
        self._plans.by_place[place].temporaries += temporaries

    def _add(self, place: Place, parts: Mapping[str, Sequence[str]]) -> None:
        _merge(self._plans, place, "add", tasks.add, parts)

    def _gather(self, place: Place, parts: Mapping[str, Sequence[str]]) -> None:
        _merge(
            self._plans,
            place,
            "gather",
            tasks.gather,
            parts,
            kernels=4,
            outline=tasks.gather_hollow,
        )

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
        self._add(place, {own: [*others.values()]})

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
            _merge(plans, place, "store", tasks.store, parts)


def _merge(
    plans: Plans,
    place: Place,
    what: str,
    task: Callable[..., None],
    parts: Mapping[str, Sequence[str]],
    kernels: int = 1,
    outline: Callable[..., None] | None = None,
) -> None:
    """Have `task` merge into each name of `parts` the values that it lists, and drop those."""
    if parts:
        sources = [source for sources in parts.values() for source in sources]
        load = Load(kernels, over=sources, outline=partial(outline or tasks.drop, parts))
        step = Apply(f"{what} {_listed(parts)}", partial(task, parts), load)
        plans.by_place[place].steps.append(step)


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
