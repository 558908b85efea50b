"""When each action runs, if the stages form a chain and each starts as early as it can."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from oarlock.graph.ordering import in_order
from oarlock.graph.schedules import pictures
from oarlock.graph.schedules.actions import Action, Costs, Rows


class _Step(NamedTuple):
    number: int  # among all rows' actions
    device: int
    kind: str
    position: int  # of its stage in the chain
    source: int  # the number of the action on another device that it waits for, or -1
    edge: int  # the position whose `comm` delays that


class Chain:
    """A schedule's actions in an order in which they can run. There is none if it has a cycle."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        placement = {action.stage: device for device, row in enumerate(rows) for action in row}
        self.positions = {stage: position for position, stage in enumerate(sorted(placement))}
        actions = [action for row in rows for action in row]
        keys = [(kind[0], self.positions[stage], m) for kind, stage, m in actions]
        numbers = {key: number for number, key in enumerate(keys)}
        devices = [placement[action.stage] for action in actions]
        steps, after = [], {}
        for number, (kind, position, m) in enumerate(keys):
            neighbour = position - 1 if kind == "F" else position + 1
            at_an_end = numbers["F", position, m] if kind == "B" else -1  # where the passes turn
            source = -1 if kind == "W" else numbers.get((kind, neighbour, m), at_an_end)
            follows = number > 0 and devices[number - 1] == devices[number]
            after[number] = [number - 1] * follows + [source] * (source >= 0)
            source = -1 if devices[source] == devices[number] else source
            edge = min(position, neighbour)
            steps.append(
                _Step(number, devices[number], actions[number].kind, position, source, edge)
            )
        order = in_order(after, int, lambda n: f"{actions[n]} on device {devices[n]}")
        self.steps = [steps[number] for number in order]


class Timeline:
    """What a schedule comes to under some costs. It prints as a grid, and draws as SVG."""

    def __init__(self, chain: Chain, costs: Sequence[Costs], title: str = "") -> None:
        self._chain, self._costs, self._title = chain, costs, title
        times, comm = [one.times for one in costs], [one.comm for one in costs]
        self._starts, self._ends = starts, ends = [0.0] * len(chain.steps), [0.0] * len(chain.steps)
        free = [0.0] * len(chain.rows)
        for number, device, kind, position, source, edge in chain.steps:
            start = free[device]
            if source >= 0 and ends[source] + comm[edge] > start:
                start = ends[source] + comm[edge]
            starts[number] = start
            ends[number] = free[device] = start + times[position][kind]
        self.length = max(free)  # from the first action of all to the last

    @cached_property
    def slots(self) -> list[list[tuple[Action, float, float]]]:
        """For each device, its actions with their starts and ends."""
        times = zip(self._starts, self._ends, strict=True)
        return [[(action, *next(times)) for action in row] for row in self._chain.rows]

    @property
    def span(self) -> float:
        """The longest time from a device's first action to its last."""
        return max(row[-1][2] - row[0][1] for row in self.slots if row)

    @property
    def bubble_rate(self) -> float:
        """The share of the span for which the devices are idle, on average."""
        work = sum(self._ends) - sum(self._starts)
        total = self.span * sum(map(bool, self._chain.rows))
        return max(1 - work / total, 0) if total else 0

    @property
    def peak_memory(self) -> float:
        """The most activations that a device holds, in micro-batches of one stage."""
        growth = {stage: self._costs[at].growth for stage, at in self._chain.positions.items()}
        rows = ((growth[stage][kind] for kind, stage, _ in row) for row in self._chain.rows)
        return round(max(held for row in rows for held in itertools.accumulate(row)), 9)

    @property
    def most_in_flight(self) -> list[float]:
        """For each stage, the most micro-batches whose activations it holds."""
        growth = [cost.growth for cost in self._costs]
        held, most = [0.0] * len(growth), [0.0] * len(growth)
        for _, _, kind, position, _, _ in self._chain.steps:
            held[position] += growth[position][kind]
            most[position] = max(most[position], held[position])
        return most

    @property
    def summary(self) -> str:
        return (
            f"length {self.length:.6g}, span {self.span:.6g}, bubble rate {self.bubble_rate:.4f}, "
            f"peak memory {self.peak_memory:.4g}"
        )

    def __str__(self) -> str:
        return pictures.grid(self.slots)

    def svg(self) -> str:
        return pictures.svg(self.slots, f"{self._title}: {self.summary}".removeprefix(": "))

    def _repr_svg_(self) -> str:
        return self.svg()
