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
from numpy import ndarray

from oarlock.devices.channel import Channel
from oarlock.devices.errors import OarlockError
from oarlock.devices.place import Place
from oarlock.devices.pool import Pool, PoolReader
from oarlock.devices.spin import Spinner
from oarlock.devices.values import Array
from oarlock.devices.wire import (
    DTYPE_NUMBERS,
    DTYPES,
    PLAIN,
    SHARED,
    SMALL_BYTES,
    Message,
    decode,
    encode,
)

_FRAME_BYTES = select.PIPE_BUF - 2  # the most that is written atomically, less the length
_POOL_NAME = "oarlock-pool"
TRIM_SECONDS = 2.0
# How opening a dead or dying process's file fails.
_PEER_GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


class SharedMemoryError(OarlockError, MemoryError):
    """A value does not fit into an edge's shared memory."""


class Address(NamedTuple):
    """Where a process's inbox can be opened."""

    place: Place
    pid: int
    fd: int
    inode: int


def _open_peer_file(pid: int, fd: int, target: str, flags: int) -> int:
    path = f"/proc/{pid}/fd/{fd}"
    # In another PID namespace, or once the peer is dead, the path may name someone else's file.
    if not os.readlink(path).startswith(target):
        raise FileNotFoundError(f"{path} is not {target}")
    return os.open(path, flags)


class _Edge:
    """The way to one peer."""

    def __init__(self, address: Address) -> None:
        self.backlog: deque[bytes] = deque()  # frames that wait for room in the pipe
        self.address = address
        self.pool: Pool | None = None
        target = f"pipe:[{address.inode}]"
        self.fd = _open_peer_file(address.pid, address.fd, target, os.O_WRONLY | os.O_NONBLOCK)

    def open_pool(self) -> Pool:
        self.pool = Pool(_POOL_NAME)
        return self.pool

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
        self._readers: dict[int, PoolReader] = {}
        self._blocked: set[_Edge] = set()
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._trimmed = monotonic()
        self._holds_memory = False

    def connect(self, addresses: Mapping[int, Address]) -> None:
        """Open the way to each peer, or raise OSError."""
        for rank, address in addresses.items():
            self._edges[rank] = _Edge(address)

    def send(self, to: int, kind: int, call: int, tag: Any, values: Sequence[Any] = ()) -> None:
        items: list[Any] = []
        edge = self._edges.get(to)
        if edge is None:  # it never started
            return
        try:
            for value in values:
                if type(value) is ndarray and value.nbytes > SMALL_BYTES:
                    items.append(self._share(edge, value))
                else:
                    items.append(value if type(value) in PLAIN else encode(value))
            frame = marshal.dumps((self._rank, kind, call, tag, items))
            if len(frame) > _FRAME_BYTES:
                spilt = self._share(edge, np.frombuffer(frame, np.uint8))
                frame = marshal.dumps((self._rank, None, 0, None, [spilt]))
        except BaseException:
            for item in items:
                if type(item) is tuple and item[0] == SHARED and edge.pool:
                    edge.pool.withdraw(item[4])
            raise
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

    def _share(self, edge: _Edge, array: Array) -> Any:
        dtype = DTYPE_NUMBERS.get(array.dtype)
        if dtype is None:
            return encode(array)
        self._holds_memory = True
        try:
            pool = edge.pool or edge.open_pool()
            return SHARED, dtype, array.shape, pool.fd, pool.publish(array)
        except OSError as error:
            raise self._no_room(edge, array.nbytes, error) from error

    def buffer(self, to: int, shape: tuple[int, ...], dtype: Any, nbytes: int) -> Array:
        edge = self._edges[to]
        self._holds_memory = True
        try:
            return (edge.pool or edge.open_pool()).empty(shape, dtype, nbytes)
        except OSError as error:
            raise self._no_room(edge, nbytes, error) from error

    def _no_room(self, edge: _Edge, nbytes: int, error: OSError) -> SharedMemoryError:
        way = f"{self.address.place} -> {edge.address.place}"
        return SharedMemoryError(f"no shared memory for {nbytes} bytes on {way}: {error}")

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
            try:
                if end > start:
                    messages.append(self._parse(frames[start:end]))
            except _PEER_GONE:  # and its memory with it
                continue
        return messages

    def _parse(self, frame: Any) -> Message:
        sender, kind, _, _, items = fields = marshal.loads(frame)
        for i, item in enumerate(items):
            if type(item) is not tuple:
                continue
            if item[0] == SHARED:
                _, dtype, shape, fd, start = item
                reader = self._readers.get(sender) or self._open_reader(sender, fd)
                items[i] = reader.array(start, shape, DTYPES[dtype])
            else:
                items[i] = decode(item)
        # Without a kind, the real frame was too long for the pipe and is this one's value.
        return self._parse(items[0]) if kind is None else tuple.__new__(Message, fields)

    def _open_reader(self, sender: int, fd: int) -> PoolReader:
        own_fd = _open_peer_file(
            self._edges[sender].address.pid, fd, f"/memfd:{_POOL_NAME}", os.O_RDWR
        )
        self._readers[sender] = PoolReader(own_fd)
        return self._readers[sender]

    def trim(self) -> bool:
        if self._holds_memory and monotonic() - self._trimmed >= TRIM_SECONDS:
            self._trimmed = monotonic()
            held = [edge.pool.trim() for edge in self._edges.values() if edge.pool]
            self._holds_memory = any(held)
        return self._holds_memory

    def close(self) -> None:
        for edge in self._edges.values():
            os.close(edge.fd)
            if edge.pool:
                edge.pool.close()
        for reader in self._readers.values():
            reader.close()
        self._edges, self._readers, self._blocked = {}, {}, set()
        os.close(self._inbox)
        os.close(self._own_end)
