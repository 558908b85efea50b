"""Gradients that are summed over calls, and wait on their devices for one update."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Apply, Load, Variables
from oarlock.devices.base.values import copied, scaled
from oarlock.graph.planning.plans import Plans
from oarlock.handles.comm.gather import gather_parts
from oarlock.handles.comm.transfer import gradient_name, rows_name
from oarlock.training.flat_buffers import Bucket
from oarlock.training.gradient_tasks import Slots
from oarlock.training.update import Gradients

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


def _by_owner(
    buckets: Sequence[Bucket], tables: Sequence[str], bucket_of: Mapping[str, Bucket]
) -> dict[Place, tuple[list[Bucket], list[str]]]:
    owned: defaultdict[Place, tuple[list[Bucket], list[str]]] = defaultdict(lambda: ([], []))
    for bucket in buckets:
        owned[bucket.owner][0].append(bucket)
    for name in tables:
        owned[bucket_of[name].owner][1].append(name)
    return owned


def commit_sums(plans: Plans, gradients: Gradients, bucket_of: Mapping[str, Bucket]) -> None:
    """The commit's numbers are the series' and the factor that the gradients lack."""
    owned = _by_owner(gradients.buckets(bucket_of), gradients.sparse, bucket_of)
    for owner, (buckets, tables) in owned.items():
        size = sum(bucket.shape_only().nbytes for bucket in buckets)
        task = partial(_add, [bucket.name for bucket in buckets], tables)
        for place in plans.mirrors(owner):
            step = Apply(
                "add the gradients to their sums", task, Load(2, size, holds={_SUMS: size})
            )
            plans.by_place[place].commit.append(step)


def recall_sums(plans: Plans, sums: Accumulated, bucket_of: Mapping[str, Bucket]) -> None:
    """Put them where a step's gradients would be."""
    owned = _by_owner(sums.gradients.buckets(bucket_of), sums.tables, bucket_of)
    for owner, (buckets, tables) in owned.items():
        for replica, place in enumerate(plans.mirrors(owner)):
            slots = Slots(replica, [bucket_of[name] for name in tables], buckets, [], tables)
            names = [bucket.name for bucket in buckets]
            task = partial(_recall, names, tables, {*sums.gradients.dense} & {*tables})
            plans.by_place[place].steps += [slots.task(), Apply("recall the sums", task)]
            plans.by_place[place].temporaries += slots.names()


def _add(
    buckets: Sequence[str], tables: Sequence[str], main: Variables, number: int, scale: float
) -> None:
    if main.get(_SUMS, (None,))[0] != number:
        main[_SUMS] = number, {}
    sums: dict[str, Any] = main[_SUMS][1]
    for name in buckets:
        part = main[name].gradients * scale
        if name in sums:
            part += sums[name]
        sums[name] = part
    for name in map(rows_name, tables):
        part = scaled(main[name], scale)
        sums[name] = gather_parts(sums[name], part).merged() if name in sums else part


def _recall(
    buckets: Sequence[str], tables: Sequence[str], dense: set[str], main: Variables
) -> None:
    sums = main[_SUMS][1]
    for name in buckets:
        main[name].gradients[...] = sums[name]
    for name in tables:
        rows = main[rows_name(name)] = copied(sums[rows_name(name)])
        if name in dense:
            main[gradient_name(name)][rows.rows] += rows.value
