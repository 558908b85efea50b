"""Profile: what the devices did for a while, as a table, a trace for Perfetto, and costs."""

import json
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from oarlock.devices.base.errors import DeviceLostError, OarlockError
from oarlock.devices.driver.call import Replies
from oarlock.devices.driver.dispatcher import Dispatcher
from oarlock.devices.simulator.report import in_units
from oarlock.devices.transport import wire
from oarlock.devices.worker.stopwatch import Lap, Timings
from oarlock.graph.planning.plans import ResultRef
from oarlock.graph.schedules.actions import Costs
from oarlock.program.results import fetched

_MOST_LINES = 10  # of the user's, in the table


class _Transfer(NamedTuple):
    sender: str
    send: Lap
    wait: Lap
    reader: Lap  # what the receiver does once it waits for nothing more


class Profile:
    """Records the calls within its `with` block. Figures are by device, in seconds and bytes."""

    def __init__(self, dispatcher: Dispatcher, nodes: Mapping[int, str], lines: bool) -> None:
        self._dispatcher, self._nodes, self._times_lines = dispatcher, nodes, lines
        self._laps: dict[str, list[Lap]] | None = None
        self.peak_memory: dict[str, int] = {}
        self.lines: dict[str, float] = {}  # over all devices, the dearest first

    def __enter__(self) -> Self:
        self._number = self._dispatcher.new_number()
        self._laps, self.peak_memory = None, {}
        for rank in self._dispatcher.living:
            self._dispatcher.tell(rank, wire.PROFILE, (self._number, self._times_lines))
        return self

    def __exit__(self, kind: object, error: object, _traceback: object) -> None:
        dispatcher, self._laps = self._dispatcher, {}
        if dispatcher.closed:
            return
        if not isinstance(error, Exception | None):  # Ctrl-C must not wait for a long op
            dispatcher.forget(self._number, dispatcher.living)
            return
        found: dict[int, Timings] = {}

        def read(replies: Replies) -> None:
            found.update({rank: fetched(replies, ResultRef(rank, 0)) for rank in replies})

        for rank in dispatcher.living:
            with suppress(DeviceLostError):
                dispatcher.ask(wire.LAPS, {rank: self._number}, read)
        # The devices of one node share a clock. Between nodes there is only the calendar's.
        leads = {self._nodes[rank]: timings.lead for rank, timings in found.items()}
        shifts = {r: 0 if dispatcher.simulation else leads[self._nodes[r]] for r in found}
        shifts = {rank: shift - min(shifts.values()) for rank, shift in shifts.items()}
        first = min((v.laps[0].start + shifts[r] for r, v in found.items() if v.laps), default=0)
        by_line: Counter[Any] = Counter()
        for rank, (laps, _, peak, lines) in found.items():
            by_line.update(lines)
            name, shift = dispatcher.places[rank].name, shifts[rank] - first
            self._laps[name] = [x._replace(start=x.start + shift, end=x.end + shift) for x in laps]
            self.peak_memory[name] = peak
        self.lines = dict(by_line.most_common())

    @property
    def laps(self) -> dict[str, list[Lap]]:
        """Each instruction that each device followed, timed from the first of all."""
        if self._laps is None:
            raise OarlockError("a profile has its figures once its `with` block has ended")
        return self._laps

    @property
    def duration(self) -> float:
        return max((laps[-1].end for laps in self.laps.values() if laps), default=0)

    def _seconds(self, *kinds: str) -> dict[str, float]:
        return {
            name: sum(lap.end - lap.start for lap in laps if lap.kind in kinds)
            for name, laps in self.laps.items()
        }

    @property
    def busy(self) -> dict[str, float]:
        return self._seconds("F", "B", "W", "BW", "apply")

    @property
    def transfer(self) -> dict[str, float]:
        """Spent on sending to other devices."""
        return self._seconds("send")

    @property
    def waiting(self) -> dict[str, float]:
        """All the rest of the duration: for other devices, and for the driver."""
        duration, transfer = self.duration, self.transfer
        return {name: max(duration - busy - transfer[name], 0) for name, busy in self.busy.items()}

    def __str__(self) -> str:
        calls = len({lap.call for laps in self.laps.values() for lap in laps})
        duration, columns = self.duration, (self.busy, self.waiting, self.transfer)
        lines = [
            f"{calls} call{'s' * (calls != 1)} in {duration * 1e3:,.3f} ms",
            f"{'device':<10}{'busy':>20}{'waiting':>20}{'transfer':>20}{'peak memory':>14}",
        ]
        for name, peak in self.peak_memory.items():
            cells = (f"{c[name] * 1e3:,.3f} ms {c[name] / (duration or 1):4.0%}" for c in columns)
            lines.append(f"{name:<10}{''.join(c.rjust(20) for c in cells)}{in_units(peak):>14}")
        total = sum(self.lines.values())
        for line, seconds in [*self.lines.items()][:_MOST_LINES]:
            lines.append(f"{seconds * 1e3:>12,.3f} ms {seconds / (total or 1):4.0%}  {line}")
        return "\n".join(lines)

    def _transfers(self) -> Iterator[_Transfer]:
        waits: dict[tuple[str | None, int, str], tuple[Lap, Lap]] = {}
        for name, laps in self.laps.items():
            reader = None
            for lap in reversed(laps):
                if lap.kind != "wait":
                    reader = lap
                else:
                    then = reader if reader and reader.call == lap.call else lap
                    waits[name, lap.call, lap.what] = lap, then
        for name, laps in self.laps.items():
            for lap in laps:
                if lap.to != name and (ends := waits.get((lap.to, lap.call, lap.what))):
                    yield _Transfer(name, lap, *ends)

    @property
    def costs(self) -> list[Costs]:
        """Each stage's median times, for `ol.schedule`. A BW counts half as B and half as W."""
        totals: defaultdict[tuple[int, str], Counter[Any]] = defaultdict(Counter)
        for lap in (lap for laps in self.laps.values() for lap in laps):
            for kind in lap.kind if lap.stage is not None else ():
                seconds: Any = (lap.end - lap.start) / len(lap.kind)
                totals[lap.stage or 0, kind][lap.call, lap.microbatch] += seconds
        # Only a receiver that was already waiting shows how long the way takes.
        delays = [w.end - s.start for _, s, w, _ in self._transfers() if w.start < s.start < w.end]
        comm = statistics.median(delays or [0])
        stages = range(1 + max((stage for stage, _ in totals), default=-1))
        times = [[statistics.median(totals[s, k].values() or [0]) for k in "FBW"] for s in stages]
        return [Costs(forward, backward, weight, comm) for forward, backward, weight in times]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format, which Perfetto opens."""
        tracks = {name: {"pid": 1, "tid": number} for number, name in enumerate(self.laps, 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "oarlock"}}
        ]
        spans = {name: _spans(laps) for name, laps in self.laps.items()}
        for name, laps in self.laps.items():
            events.append({"ph": "M", "name": "thread_name", "args": {"name": name}} | tracks[name])
            events += [_slice(lap, *spans[name][id(lap)]) | tracks[name] for lap in laps]
        for number, (sender, send, _, reader) in enumerate(self._transfers()):
            arrow = {"name": "transfer", "cat": "transfer", "id": number}
            # Perfetto turns an arrow round if it ends in a slice that began earlier, as a wait may.
            leaves = spans[sender][id(send)][0]
            arrives = max(leaves, spans[send.to or ""][id(reader)][0])
            events.append(arrow | {"ph": "s", "ts": leaves / 1e3} | tracks[sender])
            events.append(
                arrow | {"ph": "f", "bp": "e", "ts": arrives / 1e3} | tracks[send.to or ""]
            )
        Path(path).write_text(json.dumps({"traceEvents": events}), "utf-8")


def _spans(laps: Sequence[Lap]) -> dict[int, tuple[int, int]]:
    """By id, in Perfetto's nanoseconds. Each takes at least one, or it would nest in the next."""
    spans, end = {}, 0
    for lap in laps:
        start = max(round(lap.start * 1e9), end)
        end = max(round(lap.end * 1e9), start + 1)
        spans[id(lap)] = start, end
    return spans


def _slice(lap: Lap, start: int, end: int) -> dict[str, Any]:
    details = {"call": lap.call, "micro-batch": lap.microbatch, "stage": lap.stage, "to": lap.to}
    name = f"{lap.what}[{lap.microbatch}]" if lap.stage is not None else f"{lap.kind} {lap.what}"
    return {
        "ph": "X",
        "name": name,
        "cat": lap.kind,
        "ts": start / 1e3,
        "dur": (end - start) / 1e3,
        "args": {key: value for key, value in details.items() if value is not None},
    }
