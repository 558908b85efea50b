"""A call, as the driver keeps it from its start to its result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.devices.base.errors import DeviceLostError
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
    # If set, it takes over a call that has lost a device, and may have that repeated.
    rescue: "Callable[[Call], None] | None" = None


class Call:
    done = False
    result: Any = None
    error: BaseException | None = None
    loss: DeviceLostError | None = None  # for which it has been set aside
    values: Mapping[int, Sequence[Any]] = {}  # copies of those that it was sent with, for a repeat

    def __init__(self, number: int, command: Command, conclude: Conclude, began: float) -> None:
        self.number = self.first_number = number
        self.began = began  # by the dispatcher's clock
        self.ranks: Collection[int] = command.tags  # none while it is set aside
        self.command = command
        self.conclude = conclude
        self.replies: Replies = {}
