"""Putting dependent things in order, or showing why there is none."""

import heapq
from collections.abc import Callable, Collection, Hashable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from oarlock.devices.base.errors import ScheduleError

T = TypeVar("T", bound=Hashable)


class CircularError(ScheduleError):
    """`cycle` has the nodes, each of which waits for the next."""

    cycle: list[Any]


def in_order(
    after: Mapping[T, Collection[T]], priority: Callable[[T], Any], describe: Callable[[T], str]
) -> list[T]:
    """Each node after those it waits for; of those ready, the lowest priority, then the least."""
    followers: dict[T, list[T]] = {node: [] for node in after}
    unmet = {}
    for node, earlier in after.items():
        unmet[node] = len(earlier)
        for other in earlier:
            followers[other].append(node)
    ready = sorted((priority(node), node) for node, count in unmet.items() if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for node in followers[order[-1]]:
            unmet[node] -= 1
            if not unmet[node]:
                heapq.heappush(ready, (priority(node), node))
    if len(order) < len(after):
        try:  # graphlib finds the cycle, but would take three times as long to find an order
            TopologicalSorter(after).prepare()
        except CycleError as error:
            cycle = "\n  waits for ".join(map(describe, reversed(error.args[1])))
            circular = CircularError(f"this order is a cycle, and would hang:\n  {cycle}")
            circular.cycle = error.args[1][::-1]
            raise circular from None
    return order
