"""Calls of a function that runs forward: one at a time, as futures, or as a stream."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from oarlock.calls.prepared import Prepared
from oarlock.calls.runner import Runner
from oarlock.calls.source import END, LATER, Source
from oarlock.calls.traces import OUTPUT, Compiled
from oarlock.devices.base import tree
from oarlock.devices.base.errors import TraceError, whole_number
from oarlock.devices.base.interrupts import Held, interruptible
from oarlock.devices.driver.call import Call, Replies
from oarlock.graph.partition.results import Join
from oarlock.graph.planning.plans import Plans, ResultRef
from oarlock.handles.ir.line import user_line
from oarlock.program.results import fetched, joined, owned

# How long a source may take before the results are looked after. On a simulator that would change
# what a seed replays, and so takes a source that really blocks.
_PATIENCE_SECONDS, _SIMULATED_PATIENCE_SECONDS = 0.002, 0.1
_HOLD_SECONDS = 0.0005  # for which a stream's call may wait for others to go with it
_MOST_LIGHT_CALLS = 128
_READY = (list, tuple, range, np.ndarray)


class Outputs(NamedTuple):
    trace: Compiled  # the first micro-batch's, for the result's structure
    values: list[tuple[Join, list[ResultRef]]]  # for each output, its value from each micro-batch


class Calls(Runner[Outputs]):
    def __call__(self, *batch: Any) -> Any:
        return self._call(batch, None, read_outputs)

    def submit(self, *batch: Any) -> Future[Any]:
        """Start a call. Its inputs may be overwritten as soon as this returns."""
        with Held():
            return self._attendant.future(self._start(batch, None, read_outputs))

    def map(self, batches: Iterable[Any], *, in_flight: int | None = None) -> Iterator[Any]:
        """The results in order, with up to `in_flight` calls running. A tuple is unpacked.

        By default that is two for each device, and grows to 128 while the calls are light. An
        iterator is advanced on a thread, so that results come while it blocks; unless it is 1.
        """
        least = 2 * len(self._dispatcher.places)
        least = whole_number("in_flight", least if in_flight is None else in_flight, 1)
        most = max(least, _MOST_LIGHT_CALLS) if in_flight is None else least
        may_block = least > 1 and not isinstance(batches, _READY)
        return self._stream(iter(batches), may_block, least, most)

    def _stream(
        self, batches: Iterator[Any], may_block: bool, least: int, most: int
    ) -> Iterator[Any]:
        """If dropped, it lets its calls finish, so that what they carry depends on no race."""
        calls: deque[Call] = deque()
        patience = _SIMULATED_PATIENCE_SECONDS if self._dispatcher.simulation else _PATIENCE_SECONDS
        dispatcher, failure, window, given = self._dispatcher, None, least, 0
        with closing(Source(batches, may_block)) as source:
            while True:
                try:
                    if not self._top_up(calls, source, window, patience):
                        break
                except Exception as error:  # the results before a bad item are still good
                    failure = error
                    break
                finally:
                    dispatcher.flush()
                if len(calls) < window:  # the source is late
                    with Held():
                        dispatcher.take_turn(calls[0], longest=patience)
                while calls and (len(calls) >= window or calls[0].done):
                    yield self._result(calls.popleft())
                    given += 1
                window = min(least + given // 4, most) if self._is_light else least
        while calls:
            yield self._result(calls.popleft())
        if failure is not None:
            raise failure

    @property
    def _is_light(self) -> bool:
        return self._last is not None and self._last.is_light

    def _top_up(self, calls: deque[Call], source: Source, window: int, patience: float) -> bool:
        """Start calls until the window is full or the source late. Says whether it has more.

        Calls that start in quick succession reach a device as one write, and so wake it once.
        """
        dispatcher = self._dispatcher

        def take() -> Any:
            room = window - len(calls) if self._is_light else 1
            return source.take(room, patience if calls else None)

        if len(calls) >= window:
            return True
        batch = take()
        began = flushed = monotonic()
        with Held():
            while batch is not END and batch is not LATER:
                args = tuple(batch) if isinstance(batch, tuple) else (batch,)
                is_last = len(calls) + 1 == window
                calls.append(self._start(args, None, read_outputs, not is_last))
                if monotonic() - flushed > _HOLD_SECONDS or not source.has_next:
                    dispatcher.flush()
                    flushed = monotonic()
                    # Only light calls have so long a window that a steady source delays results.
                    is_slow = flushed - began > patience and not dispatcher.simulation
                    is_last |= is_slow and self._is_light
                if is_last:
                    break
                batch = interruptible(take)
        return batch is not END

    def _result(self, call: Call) -> Any:
        if call.done and call.error is None:
            return call.result
        with Held():
            return self._dispatcher.result(call)

    def _complete(self, plans: Plans, compiled: list[Compiled], mode: Hashable) -> Outputs:
        first, *others = compiled
        if any((t.structure, t.leaves) != (first.structure, first.leaves) for t in others):
            raise TraceError(
                "the function returns trees of different structure for different micro-batches",
                str(user_line()),
            )
        outputs = []
        for number, join in enumerate(first.joins):
            if any(trace.joins[number] != join for trace in others):
                join = Join("stack")
            needed = [*plans.lowered_of][: 1 if join.how == "once" else None]
            outputs.append((join, [plans.fetch_output(m, number) for m in needed]))
        return Outputs(first, outputs)


def read_outputs(prepared: Prepared[Outputs], replies: Replies) -> tuple[Any, tuple[()]]:
    trace, values = prepared.refs
    outputs = []
    for join, refs in values:
        if join.how == "once":
            outputs.append(owned(fetched(replies, refs[0])))
        else:
            outputs.append(joined(join, [fetched(replies, ref) for ref in refs]))
    if outputs and trace.structure is None:
        return outputs[0], ()
    remaining = iter(outputs)
    leaves = [next(remaining) if leaf is OUTPUT else leaf for leaf in trace.leaves]
    return tree.unflatten(trace.structure, leaves), ()
