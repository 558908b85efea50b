"""The channel between processes of one node: shared memory for values, a pipe for the signal.

Each process has one pipe as its inbox. It wakes a reader as fast as a semaphore does, and a small
write to it is atomic, so senders need no lock that a dead one could leave held.
"""

import fcntl
import math
import os
import pickle
import select
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.channel import SHARED, Channel, Message, decode, encode, is_numeric
from oarlock.devices.errors import OarlockError
from oarlock.devices.place import Place
from oarlock.devices.pool import Pool, PoolReader
from oarlock.devices.values import Array

_INLINE_BYTES = 1024  # smaller arrays travel in the pipe
_FRAME_BYTES = select.PIPE_BUF - 2  # the most that is written atomically, less the length
_POOL_NAME = "oarlock-pool"
TRIM_SECONDS = 2.0
# How opening a dead or dying process's file fails. KeyError: it never started.
_PEER_GONE = (FileNotFoundError, ProcessLookupError, PermissionError, KeyError)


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
        self.pool: Pool | None = None
        target = f"pipe:[{address.inode}]"
        self.fd = _open_peer_file(address.pid, address.fd, target, os.O_WRONLY | os.O_NONBLOCK)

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
    def __init__(self, place: Place) -> None:
        self._inbox, self._own_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # A read that could take the whole pipe never ends in the middle of a frame.
        self._capacity = fcntl.fcntl(self._inbox, fcntl.F_GETPIPE_SZ)
        self.address = Address(place, os.getpid(), self._inbox, os.fstat(self._inbox).st_ino)
        self._rank = place.rank
        self._peers: dict[int, Address] = {}
        self._edges: dict[int, _Edge] = {}
        self._readers: dict[int, PoolReader] = {}
        self._blocked: set[_Edge] = set()
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._trimmed = time.monotonic()
        self._holds_memory = False

    def connect(self, addresses: Mapping[int, Address]) -> None:
        """Learn where the peers are. Each edge opens on first use."""
        self._peers = dict(addresses)

    def check(self, to: int) -> None:
        """Raise OSError unless a peer can be reached."""
        if to not in self._edges:
            self._edges[to] = _Edge(self._peers[to])

    def send(self, to: int, kind: int, call: int, tag: Any, values: Sequence[Any] = ()) -> None:
        try:
            self.check(to)
        except _PEER_GONE:
            return
        edge = self._edges[to]
        items = []
        try:
            for value in values:
                large = is_numeric(value) and value.nbytes > _INLINE_BYTES
                items.append(self._share(to, value) if large else encode(value))
            frame = pickle.dumps((self._rank, kind, call, tag, items))
            if len(frame) > _FRAME_BYTES:
                frame = pickle.dumps((self._rank, self._share(to, np.frombuffer(frame, np.uint8))))
        except BaseException:
            for item in items:
                if type(item) is tuple and item[0] == SHARED:
                    self._pool(to).withdraw(item[4])
            raise
        edge.backlog.append(len(frame).to_bytes(2) + frame)
        edge.flush()
        if edge.backlog and edge not in self._blocked:
            self._blocked.add(edge)
            # An empty frame wakes a thread that waits, which must now wait for room too.
            with suppress(BlockingIOError):
                os.write(self._own_end, b"\0\0")

    def _pool(self, to: int) -> Pool:
        edge = self._edges[to]
        if edge.pool is None:
            edge.pool = Pool(_POOL_NAME)
        self._holds_memory = True
        return edge.pool

    def _share(self, to: int, array: Array) -> tuple[Any, ...]:
        try:
            pool = self._pool(to)
            return SHARED, array.dtype.str, array.shape, pool.fd, pool.publish(array)
        except OSError as error:
            raise self._no_room(to, array.nbytes, error) from error

    def buffer(self, to: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes <= _INLINE_BYTES or to not in self._edges:
            return np.empty(shape, dtype)
        try:
            return self._pool(to).empty(shape, dtype, nbytes)
        except OSError as error:
            raise self._no_room(to, nbytes, error) from error

    def _no_room(self, to: int, nbytes: int, error: OSError) -> SharedMemoryError:
        edge = f"{self.address.place} -> {self._peers[to].place}"
        return SharedMemoryError(f"no shared memory for {nbytes} bytes on {edge}: {error}")

    def wait(self, timeout: float | None) -> bool:
        poll = self._poll
        if self._blocked:
            poll = select.poll()
            poll.register(self._inbox, select.POLLIN)
            for edge in list(self._blocked):
                poll.register(edge.fd, select.POLLOUT)
        return bool(poll.poll(None if timeout is None else timeout * 1000))

    def receive(self) -> list[Message]:
        if self._blocked:
            for edge in self._blocked:
                edge.flush()
            self._blocked = {edge for edge in self._blocked if edge.backlog}
        try:
            data = os.read(self._inbox, self._capacity)
        except BlockingIOError:
            return []
        messages = []
        end = 0
        while end < len(data):
            start = end + 2
            end = start + int.from_bytes(data[end:start])
            try:
                if end > start:
                    messages.append(self._parse(data[start:end]))
            except _PEER_GONE:  # and its memory with it
                continue
        return messages

    def _parse(self, frame: bytes) -> Message:
        fields = pickle.loads(frame)
        if len(fields) == 2:
            fields = pickle.loads(self._decode(*fields))
        sender, kind, call, tag, items = fields
        return Message(sender, kind, call, tag, [self._decode(sender, item) for item in items])

    def _decode(self, sender: int, item: Any) -> Any:
        if type(item) is not tuple or item[0] != SHARED:
            return decode(item)
        _, dtype, shape, fd, start = item
        if sender not in self._readers:
            pid = self._peers[sender].pid
            own_fd = _open_peer_file(pid, fd, f"/memfd:{_POOL_NAME}", os.O_RDWR)
            self._readers[sender] = PoolReader(own_fd)
        return self._readers[sender].array(start, shape, dtype)

    def trim(self) -> bool:
        if self._holds_memory and time.monotonic() - self._trimmed >= TRIM_SECONDS:
            self._trimmed = time.monotonic()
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
