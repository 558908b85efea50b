"""The thread beside a worker, which still answers while an op runs or hangs."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import Self

from oarlock.devices.transport import wire
from oarlock.devices.transport.process_channel import ProcessChannel
from oarlock.devices.worker.worker import Worker

_TICK_SECONDS = 5.0
_GRACE_SECONDS = 1.0  # for a worker that was told to stop just before the driver hung up
_DOUBT_SECONDS = 2.0  # after SIGTERM, for a driver that has had one too to ring
_SPARED_SECONDS = 10.0  # after each such ring
_MOST_CHARACTERS = 900  # so that an answer is one atomic write


class Sentry:
    """It says what the worker is doing when the driver rings, and calls `tick` now and then.

    It ends a process that is cut off from the driver, which Ray would leave running for minutes.
    After SIGTERM the device lives only while the driver rings, as `fit` does until it has saved.
    """

    def __init__(self, channel: ProcessChannel, worker: Worker, tick: Callable[[], None]) -> None:
        self._channel, self._worker, self._tick = channel, worker, tick
        self._workers_thread = threading.get_ident()
        self._relieved = threading.Event()
        self._rung, self._is_terminated = 0.0, False
        self._thread = threading.Thread(target=self._watch, name="oarlock-sentry", daemon=True)

    def __enter__(self) -> Self:
        self._stop, self._stopper = os.pipe()
        self._thread.start()
        # Ray's handler would raise in whichever line runs. A private Ray has the signal blocked.
        self._before = signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._before)
        self._relieved.set()
        os.write(self._stopper, b"\0")
        self._thread.join()
        os.close(self._stop)
        os.close(self._stopper)

    def _on_sigterm(self, number: int, _frame: object) -> None:
        start = monotonic()
        while self._rung < start:
            if monotonic() > start + _DOUBT_SECONDS:
                os._exit(128 + number)
            sleep(0.01)
        self._is_terminated = True

    def _watch(self) -> None:
        try:
            while not self._relieved.is_set():
                if self._channel.await_ring(_TICK_SECONDS, self._stop):
                    self._rung = monotonic()
                    self._answer()
                elif self._is_terminated and monotonic() > self._rung + _SPARED_SECONDS:
                    os._exit(128 + signal.SIGTERM)
                self._tick()
        except OSError:
            if not self._relieved.wait(_GRACE_SECONDS):
                os._exit(1)

    def _answer(self) -> None:
        is_busy, doing, *whose = self._worker.activity(sys._current_frames()[self._workers_thread])
        self._channel.send_aside(wire.STATUS, (is_busy, doing[:_MOST_CHARACTERS], *whose))
