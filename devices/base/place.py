"""The names of devices."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.devices.base import limits
from oarlock.devices.base.errors import BadValueError


class Place(NamedTuple):
    """A device: its rank in the cluster, which is also its channel address, and its name."""

    rank: int
    name: str

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("gpu")

    def __str__(self) -> str:
        return self.name


DRIVER = Place(-1, "driver")


def places(cpu: int, gpu: int = 0) -> tuple[Place, ...]:
    """A cluster's devices, CPUs first."""
    limits.DEVICES.check(cpu + gpu)
    names = [f"cpu:{i}" for i in range(cpu)] + [f"gpu:{i}" for i in range(gpu)]
    return tuple(Place(rank, name) for rank, name in enumerate(names))


def find_place(among: Sequence[Place], device: object) -> Place:
    """A device given by its index, by its name, or as one of `cluster.devices`."""
    name = getattr(device, "name", device)
    for place in among:
        if name in (place.rank, place.name) and not isinstance(name, bool):
            return place
    raise BadValueError(f"no device {device!r}; there are {', '.join(map(str, among))}")
