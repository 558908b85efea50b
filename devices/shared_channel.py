"""The channel between processes of one node: shared memory for values, a pipe for the signal.

Each process has one pipe as its inbox. It wakes a reader as fast as a semaphore does, and a small
write to it is atomic, so senders need no lock that a dead one could leave held.
"""

import fcntl
import io
import marshal
import os
import select
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.channel import Channel
from oarlock.devices.place import Place
from oarlock.devices.pool import Pool, PoolReader, open_peer_file
from oarlock.devices.spin import Spinner
from oarlock.devices.values import Array
from oarlock.devices.wire import Message, decode, encode, withdraw

_FRAME_BYTES = select.PIPE_BUF - 2  # the most that is written atomically, less the length
TRIM_SECONDS = 2.0
_new = tuple.__new__  # a NamedTuple's own is written in Python
# How opening a dead or dying process's file fails.
_PEER_GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


class Address(NamedTuple):
    """Where a process's inbox can be opened."""

    place: Place
    pid: int
    fd: int
    inode: int


class _Edge:
    """The way to one peer, and the peer's memory on the way back."""

    def __init__(self, here: Place, address: Address) -> None:
        self.backlog: deque[bytes] = deque()  # frames that wait for room in the pipe
        self.pool = Pool(f"{here} -> {address.place}")
        self.reader = PoolReader(address.pid)
        target = f"pipe:[{address.inode}]"
        self.fd = open_peer_file(address.pid, address.fd, target, os.O_WRONLY | os.O_NONBLOCK)

    def flush(self) -> None:
        try:
            while self.backlog:
                os.write(self.fd, self.backlog[0])
                self.backlog.popleft()
        except BlockingIOError:
            pass
        except BrokenPipeError:  # the peer is dead, which the driver hears from Ray
            self.backlog.clear()


class SharedChannel(Channel):
    def __init__(self, place: Place, spins: bool = False) -> None:
        """`spins` is for a process that has a core to itself."""
        self._spinner = Spinner() if spins else None
        self._inbox, self._own_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # A read that could take the whole pipe never ends in the middle of a frame.
        self._frames = memoryview(bytearray(fcntl.fcntl(self._inbox, fcntl.F_GETPIPE_SZ)))
        self._read_into = io.FileIO(self._inbox, closefd=False).readinto
        self.address = Address(place, os.getpid(), self._inbox, os.fstat(self._inbox).st_ino)
        self._rank = place.rank
        self._edges: dict[int, _Edge] = {}
        self._blocked: set[_Edge] = set()
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._trimmed = monotonic()

    def connect(self, addresses: Mapping[int, Address]) -> None:
        """Open the way to each peer, or raise OSError."""
        for rank, address in addresses.items():
            self._edges[rank] = _Edge(self.address.place, address)

    def send(self, to: int, kind: int, call: int, tag: Any, values: Sequence[Any] = ()) -> None:
        edge = self._edges.get(to)
        if edge is None:  # it never started
            return
        items = encode(values, edge.pool)
        frame = marshal.dumps((self._rank, kind, call, tag, items))
        if len(frame) > _FRAME_BYTES:
            frame = self._spilt(edge, frame, items)
        frame = len(frame).to_bytes(2) + frame
        try:
            if not edge.backlog:
                os.write(edge.fd, frame)
                return
        except (BlockingIOError, BrokenPipeError):
            pass
        self._queue(edge, frame)

    def _queue(self, edge: _Edge, frame: bytes) -> None:
        edge.backlog.append(frame)
        edge.flush()
        if edge.backlog and edge not in self._blocked:
            self._blocked.add(edge)
            # An empty frame wakes a thread that waits, which must now wait for room too.
            with suppress(BlockingIOError):
                os.write(self._own_end, b"\0\0")

    def _spilt(self, edge: _Edge, frame: bytes, items: list[Any]) -> bytes:
        """A frame with no kind, whose one value is a frame that is too long for the pipe."""
        try:
            outer = encode([np.frombuffer(frame, np.uint8)], edge.pool)
        except BaseException:
            withdraw(items, edge.pool)
            raise
        return marshal.dumps((self._rank, None, 0, None, outer))

    def buffer(self, to: int, shape: tuple[int, ...], dtype: Any, nbytes: int) -> Array:
        return self._edges[to].pool.empty(shape, dtype, nbytes)

    def wait(self, timeout: float | None, eagerly: bool = False) -> None:
        poll = self._poll
        if self._blocked:
            poll = select.poll()
            poll.register(self._inbox, select.POLLIN)
            for edge in list(self._blocked):
                poll.register(edge.fd, select.POLLOUT)
        if not (eagerly and self._spinner and self._spinner.sees(poll)):
            poll.poll(None if timeout is None else timeout * 1000)

    def receive(self) -> list[Message]:
        if self._blocked:
            for edge in self._blocked:
                edge.flush()
            self._blocked = {edge for edge in self._blocked if edge.backlog}
        frames, messages = self._frames, []
        end, filled = 0, self._read_into(frames) or 0
        while end < filled:
            start = end + 2
            end = start + (frames[end] << 8 | frames[end + 1])
            if end == start:
                continue
            sender, kind, call, tag, items = marshal.loads(frames[start:end])
            reader = self._edges[sender].reader
            try:
                if kind is None:
                    _, kind, call, tag, items = marshal.loads(decode(items, reader)[0])
                messages.append(_new(Message, (sender, kind, call, tag, decode(items, reader))))
            except _PEER_GONE:  # and its memory with it
                continue
        return messages

    def trim(self) -> None:
        if monotonic() - self._trimmed >= TRIM_SECONDS:
            self._trimmed = monotonic()
            for edge in self._edges.values():
                edge.pool.trim()

    def close(self) -> None:
        for edge in self._edges.values():
            os.close(edge.fd)
            edge.pool.close()
            edge.reader.close()
        self._edges, self._blocked = {}, set()
        os.close(self._inbox)
        os.close(self._own_end)
