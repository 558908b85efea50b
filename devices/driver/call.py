"""A call, as the driver keeps it from its start to its result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.devices.transport.wire import Message

Replies = dict[int, Message]  # by rank
# Turns the replies into the result, and into the numbers to commit with or None to commit nothing.
Conclude = Callable[[Replies], tuple[Any, Sequence[Any] | None]]


@dataclass(eq=False)
class Command:
    """What the devices are told to do. Many calls may have the same."""

    kind: int
    tags: Mapping[int, Any]  # by rank, in the order in which the devices are told
    repliers: int  # how many of them answer
    voters: Collection[int] = ()  # those that then wait for a verdict
    program: int | None = None


class Call:
    done = False
    result: Any = None
    error: BaseException | None = None

    def __init__(self, number: int, command: Command, conclude: Conclude) -> None:
        self.number = number
        self.command = command
        self.conclude = conclude
        self.replies: Replies = {}
