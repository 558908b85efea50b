"""Buckets: parameters that lie in one buffer, as their gradients and optimizer state do."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from oarlock.devices.place import Place
from oarlock.devices.plan import Variables
from oarlock.devices.values import Array, Hollow, SelectedRows, array_module, numbers_of
from oarlock.handles.coalesce import coalesce_tensor, slot_starts
from oarlock.handles.spec import Spec
from oarlock.handles.transfer import gradient_name

_MOST_PEERS = 8  # in one round; more replicas than that take several


@cache
def rounds(replica: int, replicas: int) -> list[dict[int, range]]:
    """How replicas share out a sum: for each round, the chunks that this one and its peers take.

    They divide the chunks that this one took in the round before, until only its own is left.
    """
    found, span = [], replicas
    while span > 1:
        divisors = [d for d in range(2, span + 1) if span % d == 0]
        part = span // max((d for d in divisors if d <= _MOST_PEERS), default=divisors[0])
        first = replica // span * span
        starts = range(first, first + span, part)
        found.append({start + replica % part: range(start, start + part) for start in starts})
        span = part
    return found


@dataclass(frozen=True, eq=False)
class Bucket:
    """Parameters of one device, dtype and weight decay. Each replica sums one chunk of it."""

    name: str
    owner: Place  # in the first replica
    specs: dict[str, Spec]
    decays: bool
    replicas: int
    is_sharded: bool  # whether a replica also updates, and keeps state for, its chunk only

    @cached_property
    def starts(self) -> list[int]:
        """Of each parameter, and then the end. Padding would make Adam divide 0 by 0."""
        return slot_starts(self.specs.values(), 1, 1)

    @property
    def dtype(self) -> np.dtype[Any]:
        return next(iter(self.specs.values())).dtype

    def hollow(self, part: slice | None = None) -> Hollow:
        """The whole buffer, or a part of it, without its numbers."""
        return Hollow((self.starts[-1] if part is None else part.stop - part.start,), self.dtype)

    def hollow_parts(self, replica: int) -> dict[str, Hollow]:
        return {name: self.hollow(part) for name, part in self.parts(replica).items()}

    def place_of(self, chunks: range) -> slice:
        size = self.starts[-1]
        return slice(size * chunks.start // self.replicas, size * chunks.stop // self.replicas)

    def shard(self, replica: int) -> slice:
        """What a replica updates."""
        return self.place_of(
            range(replica, replica + 1) if self.is_sharded else range(self.replicas)
        )

    def name_of(self, chunks: range) -> str:
        """Of some chunks of the parameters. That of their gradient follows from it."""
        return f"{self.name}[{chunks.start}:{chunks.stop}]"

    def own_chunk(self, replica: int) -> str:
        return self.name_of(range(replica, replica + 1))

    def parts(self, replica: int) -> dict[str, slice]:
        """All that a replica sums, sends or gets, by name."""
        chunks = [c for peers in rounds(replica, self.replicas) for c in peers.values()]
        return {self.name_of(c): self.place_of(c) for c in chunks or [range(1)]}

    def __str__(self) -> str:
        first, *others = self.specs
        return f"{self.name} ({first}{f' and {len(others)} more' if others else ''})"


class Fused:
    """A bucket's buffers on one device. Its parameters in the main scope become views."""

    def __init__(self, main: Variables, bucket: Bucket, replica: int) -> None:
        self._bucket, self._main = bucket, main
        arrays = [numbers_of(main[name]) for name in bucket.specs]
        if len(arrays) == 1:  # perhaps a table, with no room for a copy
            self.values = arrays[0].reshape(-1)
            views = [self.values.reshape(arrays[0].shape)]
        else:
            views, self.values = coalesce_tensor(arrays, copy_data=True, use_align=False)
        for name, view in zip(bucket.specs, views, strict=True):
            if isinstance(main[name], SelectedRows):
                main[name].value = view
            else:
                main[name] = view
        self._parts, self._shard = bucket.parts(replica), bucket.shard(replica)
        self.state: dict[str, Array] | None = None
        self._steps = np.zeros(len(arrays), np.int64)  # each parameter's updates
        self._is_even = True

    def __reduce__(self) -> tuple[Any, ...]:
        """A look at the device's scope shows the views, and so needs only a word on the buffers."""
        return str, (f"{self.values.dtype}[{len(self.values)}] of {', '.join(self._bucket.specs)}",)

    def _slots(self, buffer: Array, start: int = 0) -> Iterator[Array]:
        """Each parameter's view of a buffer that begins at `start`; flat, if it is only a part."""
        for spec, first in zip(self._bucket.specs.values(), self._bucket.starts, strict=False):
            size = math.prod(spec.shape)
            view = buffer[max(first - start, 0) : max(first + size - start, 0)]
            yield view.reshape(spec.shape) if len(view) == size else view

    def parts(self, buffer: Array) -> dict[str, Array]:
        return {name: buffer[place] for name, place in self._parts.items()}

    @cached_property
    def gradients(self) -> Array:
        return array_module(self.values).zeros_like(self.values)

    @cached_property
    def _gradient_views(self) -> dict[str, Array]:
        slots = dict(zip(self._bucket.specs, self._slots(self.gradients), strict=True))
        return {gradient_name(k): v for k, v in (slots | self.parts(self.gradients)).items()}

    def open_gradients(self) -> None:
        """Put zeroed slots and chunks into the main scope, for one call."""
        self.gradients.fill(0)
        self._main.update(self._gradient_views)

    def open_state(self, names: Sequence[str]) -> None:
        """A buffer for each of an optimizer's `names`, shown by parameter as `name@state`."""
        if self.state is not None:
            return
        start, stop = self._shard.start, self._shard.stop
        xp = array_module(self.values)
        state = {name: xp.zeros(stop - start, self.values.dtype) for name in names}
        views = {name: self._slots(buffer, start) for name, buffer in state.items()}
        for number, parameter in enumerate(self._bucket.specs):
            own = {name: next(slots) for name, slots in views.items()}
            self._main[state_name(parameter)] = own | {"step": self._steps[number, ...]}
        self.state = state

    def count_update(self, members: Array | None) -> None:
        """Of the parameters that this mask picks, or of all."""
        self._steps += 1 if members is None else members
        self._is_even &= members is None

    def runs(self, members: Array | None) -> Iterator[tuple[slice, slice, int]]:
        """The stretches of `members` that one kernel can update, within this device's shard.

        Each comes as its place among the values, its place in the state, and its count of updates.
        """
        low, high = self._shard.start, self._shard.stop
        if self._is_even:
            yield self._shard, slice(None), int(self._steps[0])
            return
        steps = self._steps if members is None else self._steps * members
        edges = [0, *(np.flatnonzero(np.diff(steps)) + 1), len(steps)]
        for first, last in itertools.pairwise(edges):
            start, stop = max(self._bucket.starts[first], low), min(self._bucket.starts[last], high)
            if steps[first] and start < stop:
                yield slice(start, stop), slice(start - low, stop - low), int(steps[first])


def state_name(parameter: str) -> str:
    return f"{parameter}@state"
