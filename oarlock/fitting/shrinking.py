"""The replicas that a trainer can still have, when some devices are gone for good."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from oarlock.devices.base.place import Place
from oarlock.graph.placement.devices import Placement
from oarlock.stepping.arrangement import Arrangement


def shrunk(
    old: Arrangement, placement: Placement, places: Sequence[Place], gone: Collection[int]
) -> Arrangement:
    """The same if it has used none of them. It may have no replica at all."""
    homes = sorted(home for home in placement.replicas[0] if not home.rank % old.width)
    if (found := _survivors(placement, homes, places, gone)) is None:
        return old
    if not (replicas := len(found) // len(homes)):
        return replace(old, replicas=0)
    successors = {home.rank // old.width: new.name for home, new in zip(homes, found, strict=False)}
    # So that no micro-batch grows, and needs more memory.
    microbatches = -(-old.microbatches * old.replicas // replicas)
    return replace(
        old,
        replicas=replicas,
        microbatches=old.microbatches if old.policy.by_hand else microbatches,
        placement=placement.given and {s: successors[n] for s, n in placement.given.items()},
        cut=old.cut and replace(old.cut, measure=False),  # which would take all devices
        among=found[: replicas * len(homes)],
    )


def _survivors(
    placement: Placement, homes: Sequence[Place], places: Sequence[Place], gone: Collection[int]
) -> list[Place] | None:
    """Replica by replica, a device or a group for each of `homes`. Whole replicas stay together."""

    def is_whole(devices: Collection[Place]) -> bool:
        return all(device.rank not in gone for device in devices)

    intact = [mirror for mirror in placement.replicas if is_whole(mirror.values())]
    if len(intact) == len(placement.replicas):
        return None
    found, width = [mirror[home] for mirror in intact for home in homes], placement.width
    firsts = places[: len(places) - len(places) % width : width]
    free = [first for first in firsts if first not in found and is_whole(placement.group(first))]
    while len(found) < len(placement.replicas) * len(homes):
        is_gpu = homes[len(found) % len(homes)].is_gpu
        if (place := next((x for x in free if x.is_gpu == is_gpu), None)) is None:
            break
        found.append(free.pop(free.index(place)))
    return found
