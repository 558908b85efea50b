"""The driver's commands on a device, in a queue for each program, so that none waits for another.

A session uses its pipeline's queue, since it reads that one's parameters and code.
"""

from collections import deque

from oarlock.devices.transport import wire
from oarlock.devices.transport.wire import Message

ALL = 0  # in place of a program: the queue of commands that concern all, and so run by themselves


class Queues:
    def __init__(self) -> None:
        self.by_program: dict[int, deque[Message]] = {}
        self.unsorted: deque[Message] = deque()
        self.open: set[int] = set()  # the calls that have come, and have not ended
        self._latest = 0  # call. They come in the order of their numbers.
        self._owners: dict[int, int] = {}  # by the number of a plan, of code or of a session

    def add(self, command: Message) -> None:
        self.unsorted.append(command)
        if command.call:
            self._latest = command.call
            self.open.add(command.call)

    def is_over(self, call: int) -> bool:
        """Also if it has never reached this device, and will not."""
        return call <= self._latest and call not in self.open

    def sort(self, one_by_one: bool) -> None:
        """Move commands to their queues, up to one that must wait for all that came before it."""
        unsorted, queues = self.unsorted, self.by_program
        while unsorted:
            owner = self._owner(unsorted[0])
            program = ALL if one_by_one else owner
            if program not in queues:
                if queues and (program == ALL or ALL in queues):
                    return
                queues[program] = deque()
            queues[program].append(command := unsorted.popleft())
            if command.kind == wire.FORGET:
                self._owners.pop(command.tag, None)

    def _owner(self, command: Message) -> int:
        _, kind, _, tag, _ = command
        owners = self._owners
        if kind == wire.CALL or kind == wire.FORGET:
            return int(owners.get(tag, tag))
        if kind == wire.INSTALL or kind == wire.INHERIT:
            owners[tag[0]] = owners.get(tag[1], tag[1])
        elif kind != wire.WRITE and kind != wire.READ:
            return ALL
        return int(owners.get(tag[0], tag[0]))
