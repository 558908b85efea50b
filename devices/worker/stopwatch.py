"""A device's part in a profile: the time after each instruction, and nothing more until the end."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from oarlock.devices.backends.backend import Backend
from oarlock.devices.base.plan import Apply, Instruction, Run, Send
from oarlock.devices.worker.line_timer import LineTimer
from oarlock.devices.worker.module import Module


class Lap(NamedTuple):
    """One instruction that a device followed. Times are seconds."""

    call: int
    kind: str  # "F", "B", "W" or "BW" for a segment; else "apply", "send" or "wait"
    what: str  # a segment, a task or an event
    microbatch: int | None
    start: float
    end: float
    stage: int | None = None  # of a segment
    to: str | None = None  # of a send


class Timings(NamedTuple):
    """One device's."""

    laps: list[Lap]
    lead: float  # of the calendar's clock over that of the laps
    peak_memory: int
    lines: dict[str, float]


T = TypeVar("T", bound=Instruction)
_second = itemgetter(1)


class Stopwatch:
    """Timing runs no Python between instructions, and makes nothing for the collector to visit."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.logs: dict[int, int] = {}  # where each open profile's part of the log starts
        self.line_timers: dict[int, LineTimer] = {}  # of the open profiles that want lines
        self._log: list[Any] = []  # for each call its number and its steps, and then the times
        self._ticks = map(self._log.append, iter(backend.clock, None))
        self._passes: dict[int, Mapping[str, tuple[str, int]]] = {}  # of code that has been dropped

    def start(self, profile: int, times_lines: bool) -> None:
        if times_lines:
            self.line_timers[profile] = LineTimer(self._backend.real_clock)
        if not self.logs:
            self._backend.reset_peak_memory()
            self._log.clear()
        self.logs[profile] = len(self._log)

    def timed(self, call: int, steps: Sequence[T]) -> Iterator[T]:
        """The steps. Asking for one, or for one more after the last, notes the time."""
        if not steps:
            return iter(steps)
        self._log += call, steps
        return map(_second, zip(self._ticks, steps))  # noqa: B905  # a keyword would slow it

    def by_lines(self, segment: Callable[..., None]) -> Callable[..., None]:
        """Python traces for one at a time, so the newest profile gets the lines."""
        return self.line_timers[max(self.line_timers)].timed(segment)

    def forget(self, profile: int) -> None:
        self.logs.pop(profile, None)
        self.line_timers.pop(profile, None)

    def remember(self, modules: Mapping[int, Module]) -> None:
        """Before any of them is dropped."""
        if self.logs:
            self._passes |= {number: module.passes for number, module in modules.items()}

    def stop(self, profile: int, modules: Mapping[int, Module]) -> Timings:
        self.remember(modules)
        log = self._log[self.logs.pop(profile, len(self._log)) :]
        heads = [at - 1 for at, entry in enumerate(log) if not isinstance(entry, float | int)]
        laps = [
            self._lap(log[head], step, start, end)
            for head, following in pairwise([*heads, len(log)])
            for step, (start, end) in zip(
                log[head + 1], pairwise(log[head + 2 : following]), strict=False
            )
        ]
        if not self.logs:
            self._log.clear()
            self._passes.clear()
        timer = self.line_timers.pop(profile, None)
        lead, peak = time.time() - self._backend.clock(), self._backend.peak_memory()
        return Timings(laps, lead, peak, dict(timer.seconds) if timer else {})

    def _lap(self, call: int, step: Instruction, start: float, end: float) -> Lap:
        if isinstance(step, Apply):
            return Lap(call, "apply", step.what, None, start, end)
        m = None if step.microbatch < 0 else step.microbatch
        if isinstance(step, Run):
            kind, stage = self._passes[step.code][step.segment]
            return Lap(call, kind, step.segment, m, start, end, stage)
        if isinstance(step, Send):
            return Lap(call, "send", step.event, m, start, end, to=step.to.name)
        return Lap(call, "wait", step.event, m, start, end)
