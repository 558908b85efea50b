"""What the simulator tells of a run."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.devices.simulator.races import Finishes


class Event(NamedTuple):
    """One entry of the trace. Times are virtual seconds."""

    start: float
    end: float
    device: str
    kind: str  # "run", "apply", "send" or "fault"
    what: str
    microbatch: int | None = None


@dataclass
class Record:
    """One call's figures so far, by rank."""

    start: float
    end: float
    previous: "Record | None"  # a call's time counts from the end of the one before
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    peaks: dict[int, int] = field(default_factory=dict)
    sent: defaultdict[tuple[int, int], int] = field(default_factory=lambda: defaultdict(int))
    finishes: Finishes = field(default_factory=dict)


class Records:
    """Those of the calls that may still be running."""

    def __init__(self) -> None:
        self._by_call: dict[int, Record] = {}
        self.last: Record | None = None

    def begin(self, call: int, time: float, is_sequel: bool) -> None:
        if self.last is None or not is_sequel:
            if self.last is not None:
                self.last.previous = None
            self.last = Record(time, time, self.last)
        self._by_call[call] = self.last

    def of(self, call: int) -> Record:
        return self._by_call.get(call) or Record(0, 0, None)

    def forget_before(self, call: int) -> None:
        while (oldest := next(iter(self._by_call), call)) < call:
            del self._by_call[oldest]

    def count_bytes(self, call: int, sender: int, to: int, count: int) -> None:
        if count and call in self._by_call:
            self._by_call[call].sent[sender, to] += count


@dataclass(frozen=True)
class Report:
    """One step or call, by device name. Times are virtual seconds, and sizes bytes."""

    step_time: float
    idle_share: dict[str, float]
    peak_memory: dict[str, int]
    link_bytes: dict[tuple[str, str], int]  # by sender and receiver; the driver is "driver"
    memory: dict[str, float]  # what each device has

    @property
    def fits(self) -> bool:
        return all(peak <= self.memory[name] for name, peak in self.peak_memory.items())

    def __str__(self) -> str:
        sent: Counter[str] = Counter()
        for (sender, _), count in self.link_bytes.items():
            sent[sender] += count
        verdict = "" if self.fits else ", but it does not fit"
        lines = [f"a step takes {self.step_time * 1e3:,.3f} ms{verdict}"]
        lines.append(f"{'device':<10}{'idle':>6}{'peak memory':>14}{'of':>12}{'sends':>12}")
        # Of many devices, those that are the nearest to their limit.
        shown = sorted(self.peak_memory, key=lambda name: -self.peak_memory[name])[:_MOST_ROWS]
        for name in (name for name in self.peak_memory if name in shown):
            sizes = map(in_units, (self.peak_memory[name], self.memory[name], sent[name]))
            lines.append(
                "{:<10}{:>6.0%}{:>14}{:>12}{:>12}".format(name, self.idle_share[name], *sizes)
            )
        if hidden := len(self.peak_memory) - len(shown):
            lines.append(f"and {hidden} more, with no higher peak")
        return "\n".join(lines)


_MOST_ROWS = 16


def in_units(count: float) -> str:
    if count == math.inf:
        return "no limit"
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"
