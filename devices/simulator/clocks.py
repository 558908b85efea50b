"""Vector clocks: whether one thing must happen before another, whatever the timing."""

from typing import NamedTuple


class Moment(NamedTuple):
    thread: "Thread"
    tick: int


Knowledge = dict["Thread", int]  # the last tick of each thread that has surely happened


class Thread:
    """What does one thing after another: a host, or a GPU's stream."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.knows: Knowledge = {self: 0}

    def tick(self) -> Moment:
        self.knows[self] += 1
        return Moment(self, self.knows[self])

    def learn(self, other: Knowledge) -> None:
        """It has waited for something that knew this."""
        knows = self.knows
        for thread, tick in other.items():
            if knows.get(thread, 0) < tick:
                knows[thread] = tick

    def is_after(self, moment: Moment) -> bool:
        return self.knows.get(moment.thread, 0) >= moment.tick
