"""Putting dependent things in order, or showing why there is none."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from oarlock.devices.errors import ScheduleError

T = TypeVar("T", bound=Hashable)


def in_order(
    after: Mapping[T, Iterable[T]], priority: Callable[[T], Any], describe: Callable[[T], str]
) -> list[T]:
    """Each node after those it waits for; of the ready ones, the lowest priority first."""
    sorter = TopologicalSorter(after)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = "\n  waits for ".join(map(describe, reversed(error.args[1])))
        raise ScheduleError(f"this order is a cycle, and would hang:\n  {cycle}") from None
    ready: list[tuple[Any, T]] = []
    order = []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (priority(node), node))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return order
