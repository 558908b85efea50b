"""The driver's end of the channels: it starts calls, collects replies and gives the verdict."""

import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, NamedTuple

from oarlock.devices import channel as wire
from oarlock.devices import interrupts
from oarlock.devices.channel import Channel, Message
from oarlock.devices.errors import DeviceLostError, OarlockError
from oarlock.devices.failure import Failure
from oarlock.devices.interrupts import Held
from oarlock.devices.place import DRIVER, Place

MAX_IN_FLIGHT = 256  # calls; each holds its inputs in shared memory
_INTERRUPT_SECONDS = 0.1  # how long a wait may go without looking at Ctrl-C
_TIDY_SECONDS = 1.0

Replies = dict[int, Message]  # by rank
# Turns the replies into the result, and into the numbers to commit with or None to commit nothing.
Conclude = Callable[[Replies], tuple[Any, Sequence[Any] | None]]


class Job(NamedTuple):
    """What the calls of one plan have in common."""

    kind: int
    tags: Mapping[int, Any]  # by rank, in the order in which the devices are told
    repliers: int  # how many of them answer
    voters: Collection[int] = ()  # those that then wait for a verdict
    program: int | None = None


class Call:
    done = False
    result: Any = None
    error: BaseException | None = None
    future: Future[Any] | None = None

    def __init__(self, number: int, job: Job, conclude: Conclude) -> None:
        self.number = number
        self.job = job
        self.conclude = conclude
        self.replies: Replies = {}


class Dispatcher:
    """Whichever thread needs a reply reads the channel, so a plain call wakes no second thread.

    Callers hold Ctrl-C (`Held`) from `start` to `result`, and around `wait` and `future`.
    A `simulated` channel runs the devices within its `wait`. It gets no background thread, which
    would make runs unrepeatable.
    """

    def __init__(self, places: Sequence[Place], channel: Channel, simulated: bool = False) -> None:
        self.places = places
        self.closed = False
        self._channel = channel
        self._simulated = simulated
        self.new_number = itertools.count(1).__next__  # for calls, programs, code and plans
        self._calls: dict[int, Call] = {}
        self._lost: dict[int, str] = {}
        self._dropped: deque[tuple[int, Iterable[int]]] = deque()
        self._ended: deque[Call] = deque()  # whose futures are still to be set, outside the lock
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._abandoned: Callable[[], None] | None = None
        self._reading = False
        self._followers = 0
        self._has_futures = threading.Event()
        self._thread = threading.Thread(target=self._attend, name="oarlock", daemon=True)
        if not simulated:
            self._thread.start()

    def check(self, ranks: Iterable[int] = ()) -> None:
        """Raise unless these devices can take work."""
        if self.closed:
            raise OarlockError("the cluster is closed")
        if self._lost:
            for rank in ranks:
                if rank in self._lost:
                    raise DeviceLostError(self.places[rank].name, self._lost[rank])

    def tell(self, rank: int, kind: int, tag: Any, values: Sequence[Any] = ()) -> None:
        """Send a command that has no reply."""
        with Held(), self._lock:
            self.check([rank])
            self._channel.send(rank, kind, 0, tag, values)

    def install(self, rank: int, number: int, item: Any) -> None:
        search_path = [os.path.abspath(folder) for folder in sys.path]
        self.tell(rank, wire.INSTALL, (number, search_path), [wire.pickled(item)])

    def forget(self, number: int, ranks: Iterable[int]) -> None:
        """Have devices drop something soon. Takes no lock, so a finalizer may call it."""
        self._dropped.append((number, ranks))

    def abandon(self, close: Callable[[], None]) -> None:
        """Have the background thread call `close`, which a finalizer cannot safely do itself."""
        self._abandoned = close

    def _tidy(self) -> None:
        while self._dropped:
            number, ranks = self._dropped.popleft()
            for rank in ranks:
                self._channel.send(rank, wire.FORGET, 0, number)

    def start(self, job: Job, values: Mapping[int, Sequence[Any]], conclude: Conclude) -> Call:
        """Send each device its values, as one call."""
        while len(self._calls) >= MAX_IN_FLIGHT:
            with self._lock:
                oldest = next(iter(self._calls.values()), None)
            if oldest is not None:
                self.wait(oldest)
        with self._lock:
            if self.closed or self._lost or self._dropped:
                self.check(job.tags)
                self._tidy()
            number = self.new_number()
            call = self._calls[number] = Call(number, job, conclude)
            try:
                for rank, tag in job.tags.items():
                    self._channel.send(rank, job.kind, number, tag, values[rank])
            except BaseException as error:
                self._end(call, error)
                raise
            if not job.tags:
                self._conclude(call)
        return call

    def result(self, call: Call) -> Any:
        """Wait for a call, or give it up on Ctrl-C."""
        try:
            self.wait(call)
        except BaseException:
            self.cancel([call])
            raise
        if call.error is not None:
            interrupts.check()  # which may be what a simulated op failed of
            raise call.error
        return call.result

    def ask(
        self,
        kind: int,
        tags: Mapping[int, Any],
        read: Callable[[Replies], Any],
        program: int | None = None,
    ) -> Any:
        """A call that changes nothing, from start to result."""
        job, values = Job(kind, tags, len(tags), (), program), dict.fromkeys(tags, ())
        with Held():
            return self.result(self.start(job, values, lambda replies: (read(replies), None)))

    def future(self, call: Call) -> Future[Any]:
        future: Future[Any] = Future()
        future.add_done_callback(lambda _: self.cancel([call]) if not call.done else None)
        with self._lock:
            call.future = future
            if call.done:
                self._ended.append(call)
        if self._simulated:
            self.wait(call)
        self._has_futures.set()
        self._set_futures()
        return future

    def cancel(self, calls: Iterable[Call]) -> None:
        with Held(), self._lock:
            for call in calls:
                self._end(call, CancelledError())
        self._set_futures()

    def cancel_program(self, program: int) -> None:
        with self._lock:
            calls = [call for call in self._calls.values() if call.job.program == program]
        self.cancel(calls)

    def lose(self, rank: int, reason: str) -> None:
        """Note, from any thread, that a device is gone."""
        with self._lock:
            if not self.closed:
                self._lost.setdefault(rank, reason)
                # Behind the device's last words, which may name the real cause.
                self._channel.send(DRIVER.rank, wire.LOST, 0, rank)

    def wait(self, call: Call) -> None:
        while not call.done:
            with self._lock:
                is_leader = not self._reading and not call.done
                if is_leader:
                    self._reading = True
                elif not call.done:
                    self._followers += 1
                    self._changed.wait(_INTERRUPT_SECONDS)
                    self._followers -= 1
            if is_leader:
                # Not for a future: its thread would keep taking the GIL from the caller's.
                self._read(eagerly=call.future is None)
            if self._ended:
                self._set_futures()
            if not call.done:
                interrupts.check()

    def _read(self, eagerly: bool) -> None:
        try:
            self._channel.wait(_INTERRUPT_SECONDS, eagerly)
        finally:
            with self._lock:
                self._reading = False
                if self._followers:
                    self._changed.notify_all()
                for message in () if self.closed else self._channel.receive():
                    sender, kind, number, tag, _ = message
                    call = self._calls.get(number)  # unless it has ended early
                    if kind == wire.LOST:
                        self._end_those_of(tag)
                    elif call is not None and kind == wire.FAILED:
                        self._end(call, Failure(*tag).error(self.places[sender].name))
                    elif call is not None:
                        call.replies[sender] = message
                        if len(call.replies) == call.job.repliers:
                            self._conclude(call)

    def _end_those_of(self, lost: int) -> None:
        for call in [call for call in self._calls.values() if lost in call.job.tags]:
            self._end(call, DeviceLostError(self.places[lost].name, self._lost[lost]))

    def _conclude(self, call: Call) -> None:
        voters = call.job.voters
        try:
            if voters:
                self.check(voters)
            call.result, numbers = call.conclude(call.replies)
        except BaseException as error:
            self._end(call, error)
            return
        for rank in voters:
            verdict = wire.ABORT if numbers is None else wire.COMMIT
            self._channel.send(rank, verdict, call.number, wire.VERDICT, numbers or ())
        self._end(call, None)

    def _end(self, call: Call, error: BaseException | None) -> None:
        if self._calls.pop(call.number, None) is None:
            return
        if error is not None:
            call.error = error
            for rank in call.job.tags:
                self._channel.send(rank, wire.ABORT, call.number, None)
        call.replies.clear()  # their values hold shared memory
        del call.conclude  # which holds the program
        call.done = True
        if call.future is not None:
            self._ended.append(call)

    def _set_futures(self) -> None:
        """Callbacks are the user's code and may start calls, so no lock is held here."""
        with suppress(IndexError):
            while True:
                call = self._ended.popleft()
                future, call.future = call.future, None
                assert future is not None
                if isinstance(call.error, CancelledError):
                    future.cancel()
                if future.set_running_or_notify_cancel():
                    if call.error is None:
                        future.set_result(call.result)
                    else:
                        future.set_exception(call.error)

    def _attend(self) -> None:
        """Read for the futures, on which nobody may be waiting, and tidy up now and then."""
        while not self.closed:
            self._has_futures.wait(_TIDY_SECONDS)
            self._has_futures.clear()
            if self._abandoned is not None and not self._calls:
                self._abandoned()
            with self._lock:
                if self.closed:
                    return
                self._tidy()
                self._channel.trim()
                awaited = [call for call in self._calls.values() if call.future is not None]
            for call in awaited:
                self.wait(call)

    def close(self) -> None:
        """Cancel what is pending, and tell the devices to stop."""
        with Held(), self._lock:
            if self.closed:
                return
            for call in list(self._calls.values()):
                self._end(call, CancelledError())
            for place in self.places:
                self._channel.send(place.rank, wire.STOP, 0, None)
            self.closed = True
            self._channel.close()
        self._has_futures.set()
        self._set_futures()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_TIDY_SECONDS)
