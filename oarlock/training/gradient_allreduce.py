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
from typing import TypeVar

from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import MAIN, Apply, Load, Send
from oarlock.graph.placement.segments import Segment
from oarlock.graph.planning.plans import Plans
from oarlock.handles.comm.transfer import gradient_name, rows_name
from oarlock.training import gradient_tasks as tasks
from oarlock.training.flat_buffers import Bucket

K = TypeVar("K")
V = TypeVar("V")
# For each device, the gradients to which it adds though another owns their parameter.
_Guests = defaultdict[Place, list[str]]


def _grouped(pairs: Iterable[tuple[K, V]]) -> defaultdict[K, list[V]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


class GradientAllReduce:
    """Adds to `plans` what leaves every gradient with its parameter's owner, in all replicas.

    Unless `whole`, each replica gets only its own chunk of a sharded bucket.
    """

    def __init__(self, plans: Plans, bucket_of: Mapping[str, Bucket], whole: bool) -> None:
        self._plans, self._bucket_of = plans, bucket_of
        graphs = list(dict.fromkeys(plans.lowered_of.values()))
        dense = {name: None for lowered in graphs for name in lowered.dense}
        self._with_rows = {name: None for lowered in graphs for name in lowered.sparse}
        only_rows = [name for name in self._with_rows if name not in dense]
        # These had a dense gradient in an earlier trace, and no device has all of their state.
        self.made_dense = [name for name in only_rows if bucket_of[name].is_sharded and not whole]
        self.dense = [*dense, *self.made_dense]
        self.sparse = [name for name in only_rows if name not in self.made_dense]
        self.buckets = list(dict.fromkeys(bucket_of[name] for name in self.dense))
        self._owner = {name: bucket_of[name].owner for name in (*self.dense, *self.sparse)}
        # By the device of the first replica that owns them:
        self._buckets_of = _grouped((bucket.owner, bucket) for bucket in self.buckets)
        self._tables_of = _grouped((self._owner[name], name) for name in self._with_rows)
        for replica in range(len(plans.replicas)):
            graphs = plans.graphs_of(replica)
            dense_guests = self._guests(graph.dense for graph in graphs)
            sparse_guests = self._guests(graph.sparse for graph in graphs)
            self._open(replica, dense_guests, sparse_guests)
            self._bring_home(replica, dense_guests, sparse_guests)
            if len(plans.replicas) > 1:
                self._send_early(
                    replica, {*self._with_rows, *itertools.chain(*dense_guests.values())}
                )
        self._across_replicas(whole)

    def _guests(self, adders: Iterable[Mapping[str, list[Segment]]]) -> _Guests:
        pairs = {(s.place, name) for found in adders for name in found for s in found[name]}
        return _grouped(
            (place, name) for place, name in sorted(pairs) if place != self._owner[name]
        )

    def _open(self, replica: int, dense: _Guests, sparse: _Guests) -> None:
        for first in sorted({*self._owner.values(), *dense, *sparse}):
            place, buckets = self._plans.replicas[replica][first], self._buckets_of[first]
            rows = self._tables_of[first] + sparse[first]
            tables = [self._bucket_of[name] for name in self._tables_of[first]]
            slots = tasks.Slots(replica, tables, buckets, dense[first], rows)
            self._plans.prepare(place, slots.task())
            self._plans.by_place[place].temporaries += slots.names()

    def _bring_home(self, replica: int, dense: _Guests, sparse: _Guests) -> None:
        """The owner adds the parts from other devices, and sparse rows to a dense gradient."""
        mirror = self._plans.replicas[replica]
        for place, names in sparse.items():
            self._gather(mirror[place], {rows_name(name): [rows_name(name)] for name in names})
        sent = _grouped(
            ((mirror[place], mirror[self._owner[name]]), name_of(name))
            for guests, name_of in ((dense, gradient_name), (sparse, rows_name))
            for place, names in guests.items()
            for name in names
        )
        arrived = self._plans.exchange("gradients", sent)
        for owner in sorted(set(self._owner.values())):
            place, parts, tables = mirror[owner], arrived[mirror[owner]], self._tables_of[owner]
            rows = {name: [name, *parts.pop(name, ())] for name in map(rows_name, tables)}
            self._add(place, parts)
            self._gather(place, rows)
            mixed = {gradient_name(n): [rows_name(n)] for n in tables if n not in self.sparse}
            _merge(self._plans, place, "add rows to", tasks.add_rows, mixed, kernels=3)

    def _send_early(self, replica: int, late: set[str]) -> None:
        """The first round, for each bucket as soon as it is whole. `late` ones are only now."""
        plans, graphs = self._plans, self._plans.graphs_of(replica)
        for bucket in self.buckets:
            place, sends = plans.replicas[replica][bucket.owner], self._scatter(bucket, replica, 0)
            if late.isdisjoint(bucket.specs):
                adders = [s for g in graphs for n in bucket.specs for s in g.dense.get(n, ())]
                plans.send_after(place, adders, sends)
            else:
                plans.by_place[place].steps += sends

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
            outline=tasks.gather_shape_only,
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
                later = self.buckets if number else []  # the first round's have left already
                for bucket in later:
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
        tables = _grouped((self._owner[name], rows_name(name)) for name in self.sparse)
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
        step = Apply(f"{what} {', '.join(parts)}", partial(task, parts), load)
        plans.by_place[place].steps.append(step)
