"""Futures for calls, and the thread that reads and tidies for a dispatcher while no caller does."""

import logging
import threading
import time
from collections.abc import Callable, Container, Generator
from concurrent.futures import CancelledError, Future
from typing import Any

from oarlock.devices.base import interrupts
from oarlock.devices.base.interrupts import Held
from oarlock.devices.driver.call import Call
from oarlock.devices.driver.dispatcher import Dispatcher

_TIDY_SECONDS = 1.0
_CALLBACK_SECONDS = 0.001  # between looks at a callback that another thread is running


class Attendant:
    """A future's callbacks are the user's code and may start calls, so they run under no lock.

    A simulation gets no thread, which would make its runs unrepeatable.
    """

    def __init__(self, dispatcher: Dispatcher, threaded: bool) -> None:
        self._dispatcher = dispatcher
        self._pending: dict[_CallFuture, Call] = {}
        self._unfinished: dict[_CallFuture, int] = {}  # until its callbacks have run; by program
        self._wake = threading.Event()
        self._close: Callable[[], None] | None = None
        self._thread = threading.Thread(target=self._attend, name="oarlock", daemon=True)
        self._threaded = threaded
        if threaded:
            self._thread.start()

    def future(self, call: Call, program: int) -> Future[Any]:
        future = _CallFuture(self, self._dispatcher, call)
        self._unfinished[future] = program
        self._pending[future] = call
        if self._threaded:
            self._wake.set()
        else:
            self._dispatcher.wait(call)
            self.settle()
        return future

    @property
    def done(self) -> bool:
        """Whether there is a future to set, or none to wait for."""
        calls = list(self._pending.values())
        return not calls or any(call.done for call in calls)

    def settle(self) -> None:
        """Set the futures of the calls that have ended. Any thread may, and more than one."""
        for future, call in self._pending.copy().items():
            if not call.done:
                continue
            if isinstance(call.error, CancelledError):
                Future.cancel(future)
            if not self._pending.pop(future, None):
                continue
            future.setter = threading.get_ident()
            try:
                if not future.set_running_or_notify_cancel():
                    continue
                if call.error is None:
                    future.set_result(call.result)
                else:
                    future.set_exception(call.error)
            finally:
                del self._unfinished[future]

    def drain(self, error: BaseException | None, programs: Container[int] | None = None) -> None:
        """Wait for these programs' calls, or for all, and for those that their callbacks submit.

        It does not wait if the caller is leaving because of an `error`.
        """
        dispatcher, me = self._dispatcher, threading.get_ident()
        is_normal = error is None or (isinstance(error, SystemExit) and not error.code)
        if not is_normal or dispatcher.closed:
            return
        with Held():
            dispatcher.flush()
            for call in dispatcher.calls_of(programs):
                dispatcher.wait(call)
        while not dispatcher.closed and (
            futures := [
                future
                for future, program in self._unfinished.copy().items()
                if future.setter != me and (programs is None or program in programs)
            ]
        ):
            for future in futures:
                future.wait(None)
            time.sleep(_CALLBACK_SECONDS)

    def close_when_idle(self, close: Callable[[], None]) -> None:
        """Have the thread call `close`, which a finalizer cannot safely do itself."""
        self._close = close

    def _attend(self) -> None:
        dispatcher = self._dispatcher
        tidied = time.monotonic()
        while self._pending or not dispatcher.closed:
            if self._pending:
                dispatcher.take_turn(self, eagerly=False)  # or it would keep taking the GIL
                try:
                    self.settle()
                except BaseException:  # a callback's sys.exit() must not strand the other futures
                    logging.getLogger("oarlock").exception("a future's callback raised")
            else:
                self._wake.wait(_TIDY_SECONDS)
                self._wake.clear()
            if time.monotonic() - tidied >= _TIDY_SECONDS:
                if dispatcher.tidy() and self._close is not None:
                    self._close()
                tidied = time.monotonic()

    def finish(self) -> None:
        """Once the dispatcher has closed: set what it cancelled, and let the thread end."""
        self.settle()
        self._wake.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_TIDY_SECONDS)


class _CallFuture(Future[Any]):
    """Whoever waits on it reads the channel too, so a callback may wait on another future."""

    setter: int | None = None  # the thread that runs its callbacks

    def __init__(self, attendant: Attendant, dispatcher: Dispatcher, call: Call) -> None:
        super().__init__()
        self._attendant = attendant
        self._dispatcher = dispatcher
        self._call = call

    def cancel(self) -> bool:
        # The dispatcher decides, so that a call cannot both commit and count as cancelled.
        self._dispatcher.cancel([self._call])
        self._attendant.settle()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # which whoever awaits has loaded

        return asyncio.wrap_future(self).__await__()

    def result(self, timeout: float | None = None) -> Any:
        return super().result(self.wait(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self.wait(timeout))

    def wait(self, timeout: float | None) -> float | None:
        """Gives what is left of the timeout."""
        if self.done():
            return timeout
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with Held():
            while not self._call.done and (left := deadline - time.monotonic()) > 0:
                self._dispatcher.take_turn(self._call, longest=left)
                interrupts.check()
        self._attendant.settle()
        return None if self._call.done else 0
