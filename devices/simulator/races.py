"""The check that a device's segments run after all that they depend on, and on the right values.

It compares what the graph demands with what the plans' waits ensure. So it finds a race whichever
way the timing happened to go.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from oarlock.devices.plan import MAIN, Run, Send, Variables, Wait
from oarlock.devices.simulator.clocks import Moment, Thread
from oarlock.devices.simulator.profile import Profile

Finishes = dict[tuple[int, str], Moment]  # of one call's segments, by micro-batch and name


class Origin(NamedTuple):
    """What travels beside a message."""

    moment: Moment  # the sender's; every conflict has a wait of its own, so no other matters
    send: Send
    code: int | None  # of the segment before it


class Watch:
    """One device's, for one call."""

    def __init__(
        self, host: Thread, finishes: Finishes, profiles: Mapping[int, Mapping[str, Profile]]
    ) -> None:
        self._host = host
        self._finishes = finishes
        self._profiles = profiles
        self._code: int | None = None
        self._arrived: dict[tuple[int, str], tuple[int, str, int | None]] = {}
        self._last_readers: dict[tuple[int, str], str] = {}
        self._instances: dict[Hashable, tuple[int, str]] = {}

    def origin(self, send: Send) -> Origin:
        return Origin(self._host.tick(), send, self._code)

    def waited(self, wait: Wait, origin: Origin) -> None:
        self._host.learn(dict([origin.moment]))
        if wait.microbatch != MAIN:
            for name, sent in zip(wait.names, origin.send.names, strict=False):
                source = origin.send.microbatch, sent.rpartition("@")[0], origin.code
                self._arrived[wait.microbatch, name] = source

    def races(self, run: Run, profile: Profile, micro: Variables) -> Iterator[str]:
        m = run.microbatch
        here = f"on {self._host.name}, micro-batch {m}"
        for name, need in profile.needs.items():
            source = self._arrived.get((m, name))
            if source is not None and source[:2] != (m, name):
                yield (
                    f"{need.reader} {here}, must read the result of {need.writer}, but is given "
                    f"that of {self._writer(*source[1:])} in micro-batch {source[0]}"
                )
        for order in profile.follows:
            finish = self._finishes.get((m, order.segment))
            if finish is None or not self._host.is_after(finish):
                yield f"{order.second} {here}, must follow {order.first}, but does not wait for it"
        for name, need in profile.needs.items():
            if name not in micro:
                freer = self._last_readers.get((m, name))
                fate = f"it was freed after {freer}" if freer else "no wait brings it"
                yield f"{need.reader} {here}, reads the result of {need.writer}, but {fate}"
        for instance, op in profile.instances:
            last, other = self._instances.get(instance, (m, op))
            if last > m:
                yield f"{op} {here}, must come before {other} of micro-batch {last}, but follows it"
        yield from (f"{flaw}, {here}" for flaw in profile.flaws)

    def _writer(self, name: str, code: int | None) -> str:
        profiles = () if code is None else self._profiles[code].values()
        return next((p.needs[name].writer for p in profiles if name in p.needs), name)

    def ran(self, run: Run, profile: Profile) -> None:
        m, self._code = run.microbatch, run.code
        self._finishes[m, run.segment] = self._host.tick()
        for name, need in profile.needs.items():
            self._last_readers[m, name] = need.reader
        for instance, op in profile.instances:
            self._instances[instance] = m, op
