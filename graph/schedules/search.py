"""The search for the order with the shortest span under a limit on memory.

A candidate says how many forward passes each device takes before it alternates, and its habits with
Ws. Good ones follow from the costs; small random changes then improve on the best. The effort is
counted in actions and not in seconds, so a search always ends alike.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from oarlock.devices.base.collector import collector_paused
from oarlock.devices.base.errors import ScheduleError
from oarlock.graph.schedules import families
from oarlock.graph.schedules.actions import Action, Costs
from oarlock.graph.schedules.filling import Habit, Score, Skeleton

_MOST_ACTIONS = 1_500_000  # that a search plays, which takes a second or two
_TRIES_A_DEVICE = 60
_SKELETON_TRIES = 3  # that building one is worth


class _Order(NamedTuple):
    shape: str  # "plain" with neighbouring stages on a device, "looped", or a V schedule's name
    warm_ups: tuple[int, ...]


class _Best(NamedTuple):
    score: Score
    rows: list[list[Action]]
    order: _Order
    skeleton: Skeleton
    habits: Sequence[Habit]


class _Search:
    def __init__(
        self, devices: int, microbatches: int, costs: Sequence[Costs], memory: float
    ) -> None:
        self._devices, self._microbatches = devices, microbatches
        self._costs, self._memory = costs, memory
        self._chunks = len(costs) // devices
        self._weight = max(cost.weight for cost in costs)
        self._row = cache(self._new_row)
        self._tries_left = _MOST_ACTIONS // (2 * len(costs) * microbatches)
        self._best: _Best | None = None

    def run(self) -> list[list[Action]]:
        for order in dict.fromkeys(self._orders()):
            if self._best is None or self._tries_left > 0:
                self._try(order, *self._usual_habits())
        chance = random.Random(0)
        for _ in range(_TRIES_A_DEVICE * self._devices):
            if self._tries_left > 0:
                self._try(*self._changed(chance))
        assert self._best is not None
        return self._best.rows

    def _orders(self) -> Iterator[_Order]:
        devices, chunks = self._devices, self._chunks
        room = self._memory - _most_growth_in_b(self._costs)
        most = int(min(room / chunks + 1e-9, self._microbatches))
        if chunks % 2 == 0:
            yield from (_Order(name, (0,) * devices) for name in ("zb-v", "dualpipe-v"))
        for slope in (2, 1, 3) if chunks > 1 else ():
            steps = (slope * (devices - 1 - device) + 1 for device in range(devices))
            yield _Order("looped", tuple((chunks - 1) * devices + step for step in steps))
        counts = [self._warm_ups(tolerance) for tolerance in (1, 0, 0.5, 0.75, 0.25)]
        counts += [[slope * (devices - 1 - d) + 1 for d in range(devices)] for slope in (1, 2)]
        for wanted, lead in itertools.product(counts, (1, 2, 0)):
            yield _Order("plain", _fitted(wanted, most, lead))

    def _warm_ups(self, tolerance: float) -> list[int]:
        """Enough to last until the first gradient comes, but for this share of one more."""
        counts: list[int] = []
        away = 0.0  # how long the first micro-batch is on the later devices
        for device in reversed(range(self._devices)):
            own = self._costs[device * self._chunks : (device + 1) * self._chunks]
            forward = sum(cost.forward for cost in own)
            away += 2 * own[-1].comm if counts else 0
            fitting = away / forward - tolerance + 1e-9 if forward else math.inf
            more = math.ceil(fitting) if fitting < math.inf else self._microbatches
            counts.append(max(1 + more, counts[-1]) if counts else 1)
            away = max(away + forward, counts[-1] * forward) + sum(cost.backward for cost in own)
        return counts[::-1]

    def _usual_habits(self) -> Iterator[list[Habit]]:
        devices, weight, never = range(self._devices), self._weight, math.inf
        for patience, leeway in ((0, 0), (weight, 0), (0, never), (never, 0)):
            yield [Habit(patience, leeway, never)] * self._devices
        for slope in (1, 2):  # as ZB-H1 and ZB-H2 do
            yield [Habit(never, 0, slope * device * self._chunks) for device in devices]

    def _changed(self, chance: random.Random) -> tuple[_Order, Sequence[Habit]]:
        """The best so far, changed on one device or on a run of them."""
        assert self._best is not None
        order, habits = self._best.order, self._best.habits
        first, other = chance.randrange(self._devices), chance.randrange(self._devices)
        ends = chance.choice([(first, first), (first, other), (0, first), (first, len(habits))])
        chosen = range(min(ends), max(ends) + 1)
        if order.shape not in families.FAMILIES and chance.random() < 0.3:
            step = chance.choice([-1, 1])
            counts = (max(n + step * (d in chosen), 1) for d, n in enumerate(order.warm_ups))
            return _Order(order.shape, tuple(itertools.accumulate(counts, min))), habits
        field = chance.choice(Habit._fields)
        scale = self._devices * self._chunks if field == "backlog" else self._weight
        new = {field: chance.choice([0, math.inf, 3 * chance.random() ** 2 * scale])}
        return order, [h._replace(**new) if d in chosen else h for d, h in enumerate(habits)]

    def _new_row(self, shape: str, device: int, warm_up: int) -> list[Action]:
        devices, count, chunks = self._devices, self._microbatches, self._chunks
        if shape == "plain":
            pattern = families.alternating(warm_up, [families.B], count)
            row = families.widened(families.numbered(pattern, [device], count), chunks)
        elif shape == "looped":
            stages = [families.looped(device, devices, chunk) for chunk in range(chunks)]
            pattern = families.looping(warm_up, "B", devices, count, chunks)
            row = families.numbered(pattern, stages, count)
        else:
            row = families.FAMILIES[shape].row(device, devices, count, chunks)
        return [action for action in row if action.kind != "W"]

    def _skeleton(self, order: _Order) -> Skeleton | None:
        if self._best is not None and self._best.order == order:
            return self._best.skeleton
        self._tries_left -= _SKELETON_TRIES
        rows = [self._row(order.shape, *pair) for pair in enumerate(order.warm_ups)]
        try:
            return Skeleton(rows, self._costs)
        except ScheduleError:  # it is circular
            return None

    def _try(self, order: _Order, *choices: Sequence[Habit]) -> None:
        skeleton = self._skeleton(order)
        for habits in choices:
            if skeleton is None or (self._best and skeleton.bound > self._best.score.span):
                return
            self._tries_left -= 1
            if (found := skeleton.filled(self._memory, habits)) is None:
                return
            if self._best is None or found[0] <= self._best.score:
                self._best = _Best(*found, order, skeleton, habits)


def _most_growth_in_b(costs: Sequence[Costs]) -> float:
    return max(0, *(cost.growth["B"] for cost in costs))


def _fitted(wanted: Sequence[int], most: int, lead: int) -> tuple[int, ...]:
    """Warm-ups of at most `most`. A device with a lead on the next can make up for delays."""
    counts = [min(wanted[0], most)]
    for count in wanted[1:]:
        counts.append(max(min(count, counts[-1] - lead), 1))
    return tuple(counts)


@collector_paused()
def searched(
    devices: int, microbatches: int, costs: Sequence[Costs], memory: float | None
) -> list[list[Action]]:
    """`costs` are each stage's, and every device gets as many. By default `memory` is 1F1B's."""
    needed = len(costs) // devices + _most_growth_in_b(costs)
    memory = max(len(costs), needed) if memory is None else memory
    if memory < needed - 1e-10:
        raise ScheduleError(
            f"no schedule fits into memory={memory:g}: one micro-batch alone takes {needed:g}"
        )
    return _Search(devices, microbatches, costs, memory).run()
