"""The collectives among replicas. An all-reduce is a ReduceScatter and then an AllGather.

Each replica sends every other its chunk of a bucket, sums what it gets in the replicas' order, and
sends the sum back. So each sends less than twice the bucket, whatever their number, and all get the
same bits. Unlike a ring, the first sends wait for nobody, and so can leave in the backward pass.
Many replicas do this in rounds of a few.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import MAIN, Send
from oarlock.graph.planning.main_graph import MainOp, Names
from oarlock.graph.planning.plans import Plans
from oarlock.handles.comm.transfer import gradient_name
from oarlock.stepping.flat_buffers import Bucket
from oarlock.stepping.gradient_ops import Add, GatherRows, Store


class ReduceScatter(MainOp):
    """Leaves each replica with the sum of its own chunk of each bucket's gradients."""

    buckets: Sequence[Bucket]
    late: Collection[str]  # parameters whose gradients are not whole when the segments have run

    def lower(self, plans: Plans, names: Sequence[Names]) -> None:
        places = self.places(plans)
        for number in range(len(plans.rounds[0])):
            for replica, place in enumerate(places):
                graphs, peers = plans.graphs_of(replica), plans.rounds[replica][number]
                for bucket in self.buckets:
                    event = f"{bucket.name}/{number}@{replica}"
                    sends = [
                        Send(event, places[peer], MAIN, (gradient_name(bucket.name_of(c)),), True)
                        for peer, c in peers.items()
                        if peer != replica
                    ]
                    if number or any(name in self.late for name in bucket.specs):
                        plans.by_place[place].steps += sends
                    else:  # as soon as the bucket is whole
                        adders = [
                            s for g in graphs for n in bucket.specs for s in g.dense.get(n, ())
                        ]
                        plans.send_after(place, adders, sends)
                for bucket in self.buckets:
                    own = gradient_name(bucket.name_of(peers[replica]))
                    others = {peer: f"{own}@{peer}" for peer in peers if peer != replica}
                    for peer, name in others.items():
                        plans.wait(place, f"{bucket.name}/{number}@{peer}", [name])
                    step = Add().step(replica, {own: [own, *others.values()]})
                    plans.by_place[place].steps.append(step)


class AllGather(MainOp):
    """Brings each replica's own chunks, of the gradients or of the parameters, to all others."""

    buckets: Sequence[Bucket]
    of_gradients: bool

    def lower(self, plans: Plans, names: Sequence[Names]) -> None:
        places = self.places(plans)
        for number in reversed(range(len(plans.rounds[0]))):
            sent: defaultdict[tuple[Place, Place], list[str]] = defaultdict(list)
            for (replica, place), bucket in itertools.product(enumerate(places), self.buckets):
                peers = plans.rounds[replica][number]
                name = bucket.name_of(peers[replica])
                for peer in (peer for peer in peers if peer != replica):
                    sent[place, places[peer]].append(
                        gradient_name(name) if self.of_gradients else name
                    )
            arrived = plans.exchange(f"chunks/{number}", sent, keep=True)
            for replica, place in enumerate(places):
                chunks = {name: [name, *others] for name, others in arrived[place].items()}
                plans.by_place[place].steps.append(Store().step(replica, chunks))


class AllGatherRows(MainOp):
    """Gives every replica all replicas' sparse rows, merged in one order."""

    def lower(self, plans: Plans, names: Sequence[Names]) -> None:
        places, tables = self.places(plans), [*names[0]]
        for number in range(len(plans.rounds[0])):
            groups = [[places[peer] for peer in own[number]] for own in plans.rounds]
            pairs = zip(places, groups, strict=True)
            sent = {(a, b): tables for a, group in pairs for b in group if a != b}
            plans.exchange(f"rows/{number}", sent, keep=True)
            for replica, here in enumerate(places):
                parts = {
                    n: [n if p == here else f"{n}@{p}" for p in groups[replica]] for n in tables
                }
                plans.by_place[here].steps.append(GatherRows().step(replica, parts))
