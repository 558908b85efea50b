"""Which device each stage runs on."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.place import Place, find_place
from oarlock.graph.schedules.policy import spread


class Placement:
    """A stage keeps the device that it first gets, since its parameters and state are there."""

    def __init__(
        self,
        places: Sequence[Place],
        given: Sequence[int | str] | Mapping[int, int | str] | None = None,
        replicas: int = 1,
        device_of: Callable[
            [int, int, int], int
        ] = spread,  # from the numbers of stages and devices
    ) -> None:
        if given is not None and (isinstance(given, str) or not hasattr(given, "__getitem__")):
            raise BadTypeError(f"placement must list a device for each stage, not be {given!r}")
        if replicas > len(places):
            raise BadValueError(
                f"replicas={replicas} needs as many devices, but there are {len(places)}"
            )
        self._places = places[: len(places) // replicas]
        self._device_of = device_of
        pairs = (
            given.items()
            if isinstance(given, Mapping)
            else enumerate(() if given is None else given)
        )
        self.chosen = {stage: find_place(places, device) for stage, device in pairs}
        self.given = None if given is None else {s: p.rank for s, p in self.chosen.items()}
        # For each replica, the device that stands for each of the first replica's.
        self.replicas = _mirrored(places, sorted({*self.chosen.values()} or self._places), replicas)

    @property
    def given_stages(self) -> int:
        """How many the user has placed, counting from stage 0."""
        return next(n for n in itertools.count() if n not in (self.given or ()))

    @property
    def alike(self) -> list[Place]:
        """The first replica's devices of its first one's kind."""
        places = [*self.chosen.values()] if self.given else self._places
        return [place for place in places if place.is_gpu == places[0].is_gpu]

    def keep_to_one_kind(self) -> None:
        """Code that names no stage may not be written for both CPUs and GPUs."""
        self._places = self.alike

    def forget_choices(self) -> None:
        if self.given is None:
            self.chosen.clear()

    def divide(self, origins: Sequence[int]) -> None:
        """From now on stage `i` is a part of what was stage `origins[i]`, on that one's device."""
        self.chosen = {part: self.chosen[origin] for part, origin in enumerate(origins)}

    def of(self, stage: int, stages: int) -> Place:
        if stage not in self.chosen:
            if self.given is not None:
                raise BadValueError(
                    f"stage {stage} has no device: the placement, or the schedule, covers only "
                    f"stages {sorted(self.chosen)}"
                )
            self.chosen[stage] = self._places[self._device_of(stage, stages, len(self._places))]
        return self.chosen[stage]


def _mirrored(
    places: Sequence[Place], first: Sequence[Place], replicas: int
) -> list[dict[Place, Place]]:
    """Equal blocks of devices, if the first replica keeps to its own; else those that are free."""
    width = len(places) // replicas
    if first[-1].rank < width:
        blocks = [{p: places[p.rank + r * width] for p in first} for r in range(replicas)]
        if all(ours.is_gpu == theirs.is_gpu for block in blocks for ours, theirs in block.items()):
            return blocks
    mirrors, free = [{place: place for place in first}], [p for p in places if p not in first]
    for _ in range(1, replicas):
        mirrors.append({})
        for place in first:
            # A CPU and a GPU round differently, so their copies of a parameter would drift apart.
            mirror = next((other for other in free if other.is_gpu == place.is_gpu), None)
            if mirror is None:
                raise BadValueError(
                    f"replicas={replicas}: the first runs on {', '.join(map(str, first))}, and no "
                    f"device like {place} is left for another. Give a placement that leaves enough"
                )
            mirrors[-1][place] = free.pop(free.index(mirror))
    return mirrors
