"""Grouping blocks into stages: first by a sum that stands for the slowest, then by the schedule."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock.devices.base.topology import Chip, Link
from oarlock.devices.base.values import Array
from oarlock.graph.cutting.footprint import Footprint
from oarlock.graph.schedules.actions import Costs

_POWER = 8  # a sum of such powers is nearly a maximum, and still balances all the others
_TINY = 1e-300
_REACH = 3  # blocks by which one change may move a cut


@dataclass
class Weights:
    """Of each block, for one micro-batch."""

    seconds: Mapping[Chip, Array]  # with a column each for F, B and W
    held: Footprint
    sent: Array  # by a cut before it


class Seat(NamedTuple):
    """Where a stage will run."""

    device: int
    chip: Chip
    memory: float  # the device's
    link: Link | None  # to the next stage, if that is elsewhere
    in_flight: float  # the most micro-batches whose activations it holds
    recomputes: bool


class Partition:
    """A cut is the first block of each stage, and then the number of blocks."""

    def __init__(self, weights: Weights, seats: Sequence[Seat], trains: bool) -> None:
        self._seats, self._trains = seats, trains
        self._seconds = {chip: _running(times) for chip, times in weights.seconds.items()}
        self._held, self._sent = weights.held, np.append(weights.sent, 0)

    def _bytes(self, seat: Seat, first: Array, end: Array) -> tuple[Array, Array]:
        """What a stage keeps, and what more it needs while it is its turn on the device."""
        held, received = self._held, self._sent[first]
        lasting, saved = held.lasting[first, end], held.saved[first, end]
        mail = received + self._sent[end] * self._trains  # a message from each side may be waiting
        passing = held.passing[first, end] + mail
        if seat.recomputes:
            return lasting + seat.in_flight * received, saved + passing
        return lasting + seat.in_flight * saved, passing

    def _times(self, stage: int, first: Array, end: Array) -> tuple[Array, Array, Array]:
        """Of F, B and W. A stage also pays for what it sends."""
        seat, running = self._seats[stage], self._seconds[self._seats[stage].chip]
        forward, backward, weight = (running[end, i] - running[first, i] for i in range(3))
        backward = backward + forward * seat.recomputes
        back = self._seats[stage - 1].link if stage and self._trains else None
        return (
            forward + (self._sent[end] / seat.link.bandwidth if seat.link else 0),
            backward + (self._sent[first] / back.bandwidth if back else 0),
            weight,
        )

    def memory(self, cut: Sequence[int]) -> dict[int, float]:
        """By device."""
        held = dict.fromkeys((seat.device for seat in self._seats), 0.0)
        most = held.copy()
        for seat, (first, end) in zip(self._seats, itertools.pairwise(cut), strict=True):
            kept, passing = map(float, self._bytes(seat, first, end))
            held[seat.device] += kept
            most[seat.device] = max(most[seat.device], passing)
        return {device: kept + most[device] for device, kept in held.items()}

    def excess(self, cut: Sequence[int]) -> float:
        """The largest share by which a device's memory is too small."""
        held = self.memory(cut)
        return max(0, *(held[seat.device] / seat.memory - 1 for seat in self._seats))

    def costs(self, cut: Sequence[int]) -> list[Costs]:
        costs = []
        for stage, seat in enumerate(self._seats):
            forward, backward, weight = np.maximum(self._times(stage, *cut[stage : stage + 2]), 0)
            costs.append(Costs(forward, backward, weight, seat.link.latency if seat.link else 0))
        return costs

    def best(self, step_time: Callable[[list[Costs]], float], tries: int) -> list[int]:
        """`step_time` judges up to `tries` cuts."""

        def score(cut: list[int]) -> tuple[float, float, float]:
            time = float(f"{step_time(self.costs(cut)):.6g}")
            return self.excess(cut), time, self._sent[cut].sum()

        cut = self._balanced(self._fitting_time) or self._balanced(self._share_of_memory)
        assert cut is not None
        best, is_better = score(cut), True
        while is_better and tries > 0:
            is_better = False
            for moves in itertools.islice(_moves(len(self._seats)), tries):
                tries -= 1
                other = [start + moves.get(i, 0) for i, start in enumerate(cut)]
                if (
                    all(a < b for a, b in itertools.pairwise(other))
                    and (found := score(other)) < best
                ):
                    cut, best, is_better = other, found, True
        return cut

    def _share_of_memory(self, stage: int, first: Array, end: Array) -> Array:
        seat = self._seats[stage]
        sharers = sum(other.device == seat.device for other in self._seats)
        kept, passing = self._bytes(seat, first, end)
        return (kept * sharers + passing) / seat.memory

    def _fitting_time(self, stage: int, first: Array, end: Array) -> Array:
        fits = self._share_of_memory(stage, first, end) <= 1
        return np.where(fits, sum(self._times(stage, first, end)), math.inf)

    def _balanced(self, load: Callable[[int, Array, Array], Array]) -> list[int] | None:
        """The cut with the least sum of powers of the stages' loads, if any sum is finite."""
        first, end = np.ogrid[: len(self._sent), : len(self._sent)]
        # Sums of powers are kept as their logarithms, which cannot overflow.
        least, choices = np.where(first[:, 0] == 0, -math.inf, math.inf), []
        for stage in range(len(self._seats)):
            loads = np.where(first < end, load(stage, first, end), math.inf)
            sums = np.logaddexp(least[:, None], _POWER * np.log(np.maximum(loads, _TINY)))
            least = sums.min(0)
            choices.append(sums.argmin(0))
        if least[-1] == math.inf:
            return None
        cut = [len(least) - 1]
        for choice in reversed(choices):
            cut.append(int(choice[cut[-1]]))
        return cut[::-1]


def _running(values: Array) -> Array:
    return np.concatenate([np.zeros_like(values[:1]), np.cumsum(values, 0)])


def _moves(stages: int) -> "itertools.chain[dict[int, int]]":
    """By how much to move which cuts: one at a time, and then runs of them."""
    steps = [sign * size for size in range(1, _REACH + 1) for sign in (1, -1)]
    return itertools.chain.from_iterable(
        (dict.fromkeys(range(first, first + length), step) for step in steps)
        for length in range(1, stages)
        for first in range(1, stages - length + 1)
    )
