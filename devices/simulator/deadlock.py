"""Saying who waits for whom, once nothing can move."""

from collections.abc import Mapping

from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Plan, Send, Wait


def describe(waits: Mapping[Place, Wait], plans: Mapping[Place, Plan]) -> str:
    """The cycle among `waits`, or else the chain that ends at an event that will never come."""
    senders = {
        (step.to, step.event): place
        for place, plan in plans.items()
        for step in plan.steps
        if type(step) is Send
    }
    lines: dict[Place, str] = {}
    place = min(waits, default=None)
    while place is not None and place in waits and place not in lines:
        event = waits[place].event
        sender = senders.get((place, event))
        source = f" from {sender}" if sender in waits else ", which no device is going to send"
        lines[place] = f"{place} waits for {event}{source}"
        place = sender
    cycle = list(lines)[list(lines).index(place) :] if place in lines else list(lines)
    return "\n  ".join(lines[member] for member in cycle) or "no device owes the driver a reply"
