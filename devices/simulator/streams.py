"""A simulated GPU's streams, and the check that they never race for its memory.

A kernel computes at once, since later code needs its result's shape. But it counts as running on
its stream, any time after its launch, and the host sees a download only once it has waited for it.
"""

import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.errors import OarlockError
from oarlock.devices.plan import ORIGINS, Origin
from oarlock.devices.simulator.clocks import Knowledge, Moment, Thread

running: ContextVar["Gpu"] = ContextVar("gpu")  # whose host is the code now running


def current_gpu() -> "Gpu":
    gpu = running.get(None)
    if gpu is None:
        raise OarlockError("a simulated GPU's array is used outside its device")
    return gpu


class Access(NamedTuple):
    moment: Moment
    kernel: str
    origin: Origin | str

    def __str__(self) -> str:
        where = self.origin if isinstance(self.origin, str) else self.origin.line
        return f"{self.kernel} ({where}) on {self.moment.thread.name}"


def _origin() -> Origin | str:
    """The op, or else the user's line, that launches a kernel."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        names = frame.f_globals
        if ORIGINS in names:
            origin: Origin | str = names[ORIGINS].get(frame.f_lineno, "the runtime")
            return origin
        module = names.get("__name__", "")
        if module == "oarlock.devices.worker":
            break
        if not module.startswith(("oarlock.", "numpy")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "the runtime"


class Memory:
    """One allocation. As in CuPy's pool, its stream may reuse it once no array refers to it."""

    def __init__(self, stream: "Stream", nbytes: int) -> None:
        self._home, self._nbytes = stream, nbytes
        self.write: Access | None = None
        self.reads: dict[Thread, Access] = {}
        self.last_life = stream.freed.pop(nbytes, [])  # other streams' use of the same bytes

    def __del__(self) -> None:
        uses = (use for use in (self.write, *self.reads.values()) if use is not None)
        if foreign := [use for use in uses if use.moment.thread is not self._home]:
            self._home.freed.setdefault(self._nbytes, []).extend(foreign)


class Gpu:
    def __init__(self, host: Thread, found: Callable[[str], None]) -> None:
        self.host = host
        self._found = found  # takes a race
        self.streams = 0
        self.current = Stream(gpu=self)
        self._downloads: list[tuple[Access, Any, Any]] = []  # with the host's array, and its values

    def launch(self, kernel: str, reads: Iterable[Memory], writes: Iterable[Memory]) -> Access:
        stream = self.current
        stream.learn(self.host.knows)
        access = Access(stream.tick(), kernel, _origin())
        for memory in reads:
            self._check(memory.write, "writes", access, "reads")
            memory.reads[stream] = access
        for memory in writes:
            while memory.last_life:
                self._check(
                    memory.last_life.pop(), "may still use", access, "is given, once freed,"
                )
            self._check(memory.write, "writes", access, "writes")
            for read in memory.reads.values():
                self._check(read, "reads", access, "overwrites")
            memory.write, memory.reads = access, {}
        return access

    def _check(self, earlier: Access | None, did: str, later: Access, does: str) -> None:
        if earlier is not None and not later.moment.thread.is_after(earlier.moment):
            self._found(
                f"{later} {does} a buffer that {earlier} {did}, and waits for no event of it"
            )

    def download(self, memory: Memory, values: Any) -> Any:
        """An array that holds nonsense until the host has waited for the current stream."""
        host = np.full(values.shape, np.nan if values.dtype.kind in "fc" else 1, values.dtype)
        self._downloads.append((self.launch("a download", [memory], []), host, values.copy()))
        return host

    def wait(self, knowledge: Knowledge) -> None:
        """The host waits for a stream or an event."""
        self.host.learn(knowledge)
        pending, self._downloads = self._downloads, []
        for access, host, values in pending:
            if self.host.is_after(access.moment):
                host[...] = values
            else:
                self._downloads.append((access, host, values))

    def check_landed(self, arrays: Iterable[Any], reader: str) -> None:
        ids = set(map(id, arrays))
        for access, host, _ in self._downloads:
            if id(host) in ids:
                self._found(f"{reader} reads an array that {access} writes, and waits for no event")


class Stream(Thread):
    def __init__(
        self, null: bool = False, non_blocking: bool = False, *, gpu: Gpu | None = None
    ) -> None:
        self.gpu = gpu or current_gpu()
        super().__init__(f"stream {self.gpu.streams} of {self.gpu.host.name}")
        self.gpu.streams += 1
        self.freed: dict[int, list[Access]] = {}  # by size
        self._outer: list[Stream] = []

    def use(self) -> "Stream":
        self.gpu.current = self
        return self

    def __enter__(self) -> "Stream":
        self._outer.append(self.gpu.current)
        return self.use()

    def __exit__(self, *_: object) -> None:
        self._outer.pop().use()

    def record(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        self.learn(event.knows)

    def synchronize(self) -> None:
        self.gpu.wait(self.knows)


class Event:
    def __init__(self, block: bool = False, disable_timing: bool = False) -> None:
        self.knows: Knowledge = {}

    def record(self, stream: Stream | None = None) -> None:
        self.knows = dict((stream or current_gpu().current).knows)

    def synchronize(self) -> None:
        current_gpu().wait(self.knows)


def get_current_stream() -> Stream:
    return current_gpu().current
