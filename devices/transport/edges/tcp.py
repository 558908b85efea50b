"""An edge between processes that share no memory: three TCP connections.

- The control lane carries small messages, and is read by whoever waits, so no thread lies between.
- The bulk lane carries large ones, with a thread at each end, so that they move during a segment.
  An empty frame on the control lane keeps each one's place in the order.
- The lifeline is all but silent. So the kernel's keepalive works on it, and finds a cut link even
  while the other lanes are full, without mistaking a busy peer for a dead one.
"""

import queue
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from oarlock.devices.base import limits
from oarlock.devices.base.errors import OarlockError
from oarlock.devices.base.place import DRIVER, Place
from oarlock.devices.base.values import Array
from oarlock.devices.transport.edges.arena import Arena
from oarlock.devices.transport.edges.lane import (
    EMPTY_FRAME,
    FRAME_BYTES,
    Lane,
    damaged,
    framed,
    sealed,
    unsealed,
)
from oarlock.devices.transport.wire import LOST, Message, decode, encode, packer, unpacked

LANES = 3
_SILENT_SECONDS = 6  # after which a link counts as cut
_new = tuple.__new__


class _Outbox:
    """Collects the large arrays of the message that is being encoded."""

    small_bytes = 1 << 16

    def __init__(self, edge: str) -> None:
        self.arena = Arena(edge)
        self.arrays: list[Array] = []
        self._unsent: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def empty(self, shape: tuple[int, ...], dtype: Any, nbytes: int) -> Array:
        """An array to compute into, which `publish` will not copy."""
        if nbytes <= self.small_bytes:
            return np.empty(shape, dtype)
        array = self.arena.empty(shape, dtype, nbytes)
        self._unsent[id(array)] = array
        return array

    def publish(self, array: Array) -> int:
        if self._unsent.pop(id(array), None) is not array:
            limits.MESSAGE_BYTES.check(array.nbytes)
            array, source = self.arena.empty(array.shape, array.dtype, array.nbytes), array
            array[...] = source
        self.arrays.append(array)
        return len(self.arrays) - 1

    def withdraw(self, where: int) -> None:
        self.arrays.clear()


class _Delivery(list[Array]):
    """The bytes of a large message's arrays."""

    def array(self, where: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        self[where].flags.writeable = False
        return self[where].view(dtype).reshape(shape)


class TcpEdge:
    def __init__(
        self, here: Place, there: Place, lanes: Sequence[socket.socket], wake: Callable[[], None]
    ) -> None:
        """`wake` is called from another thread when `receive` has more to give."""
        control, self._bulk, lifeline = self._sockets = lanes
        _tune(control, self._bulk, lifeline)
        self.control, self.lifeline = Lane(control), Lane(lifeline)
        self.fd = self.control.fd
        self.pool, self._arena = _Outbox(f"{here} -> {there}"), Arena(f"{there} -> {here}")
        self.bytes_sent = 0
        self.failure: Exception | None = None
        self._here, self._peer, self._wake = here, there.rank, wake
        self._backlog = bytearray()
        self._pack = packer()
        self.frames: deque[Any] = deque()  # that wait for a large message, or behind one
        self._outgoing: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._arrived: deque[Message] = deque()
        self._threads: dict[str, threading.Thread] = {}  # started when first needed

    def send(
        self, kind: int, call: int, tag: Any, values: Sequence[Any], hold: bool = False
    ) -> bool:
        """Says whether some of it waits for `flush`."""
        frame = self._pack((kind, call, tag, encode(values, self.pool)))
        self.bytes_sent += len(frame)
        if self.pool.arrays or len(frame) > FRAME_BYTES:
            self._send_large(frame)
            self._backlog += EMPTY_FRAME
        else:
            self._backlog += framed(frame)
        return hold or self.flush()

    def _send_large(self, frame: bytes) -> None:
        arrays, self.pool.arrays = self.pool.arrays, []
        sizes = [array.nbytes for array in arrays]
        self.bytes_sent += sum(sizes)
        limits.MESSAGE_BYTES.check(limits.FRAME_BYTES.check(len(frame)) + sum(sizes))
        head = self._pack((frame, [*map(sealed, sizes)]))
        if len(head) > FRAME_BYTES:
            self._pack = packer()
        self._start(self._write_large)
        self._outgoing.put([sealed(len(head)).to_bytes(8) + head, *arrays])

    def flush(self) -> bool:
        try:
            del self._backlog[: self.control.socket.send(self._backlog)]
        except BlockingIOError:
            pass
        except OSError:  # which reading will report
            self._backlog.clear()
        return bool(self._backlog)

    def read(self, lane: Lane) -> list[Message]:
        """What has come on a lane that is ready, as far as it is whole."""
        try:
            frames = lane.read()
            if lane is self.lifeline:
                return [self._message((kind, 0, tag, ())) for kind, tag in frames]
        except Exception as error:
            self._break(error)
            return []
        self.frames += frames
        return self.in_order()

    def in_order(self) -> list[Message]:
        frames, messages = self.frames, []
        while frames:
            if frames[0] is not None:
                try:
                    messages.append(self._message(frames[0]))
                except Exception as error:
                    self._break(error)
                    frames.clear()
                    break
            elif self._arrived:
                messages.append(self._arrived.popleft())
            else:
                self._start(self._read_large)
                break
            frames.popleft()
        return messages

    def _message(self, frame: Any, delivery: _Delivery | None = None) -> Message:
        kind, call, tag, items = frame
        if type(kind) is not int or type(call) is not int:
            raise ValueError("it has no kind or no number")
        return _new(Message, (self._peer, kind, call, tag, decode(items, delivery)))

    def _break(self, error: Exception) -> None:
        """Nothing after a damaged frame can be trusted."""
        if not isinstance(error, OSError | MemoryError | limits.LimitError):
            error = damaged(error)
        if self.failure is None:
            if self._peer == DRIVER.rank and isinstance(error, OarlockError):
                # Or the driver would only see the connection close.
                self.send_aside(LOST, (self._here.rank, f"it cannot read the driver: {error}"))
            self.failure = error

    def _start(self, task: Callable[[], bool]) -> None:
        def repeat() -> None:
            # A task is one message, so that none stays in a variable while the next is awaited.
            try:
                while task():
                    pass
            except Exception as error:  # or the message would be awaited for ever
                self._break(error)
                self._wake()

        if task.__name__ not in self._threads:
            thread = threading.Thread(target=repeat, name="oarlock-edge", daemon=True)
            thread.start()
            self._threads[task.__name__] = thread

    def _write_large(self) -> bool:
        parts = self._outgoing.get()
        for part in parts or ():
            self._bulk.sendall(part)
        return parts is not None

    def _read_large(self) -> bool:
        size = limits.MESSAGE_BYTES.check(unsealed(int.from_bytes(self._fill(bytearray(8)))))
        # Like an arena's, this memory is taken only as the bytes come.
        frame, lengths = unpacked(self._fill(np.empty(size, np.uint8)))
        sizes = [*map(unsealed, lengths)]
        limits.MESSAGE_BYTES.check(sum(sizes))
        delivery = _Delivery(self._fill(self._arena.empty((n,), np.uint8, n)) for n in sizes)
        self._arrived.append(self._message(unpacked(frame), delivery))
        self._wake()
        return True

    def _fill(self, buffer: Any) -> Any:
        """In one call, as a rule: each return needs the interpreter's lock."""
        rest = memoryview(buffer)
        while rest:
            if not (count := self._bulk.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other end closed it")
            rest = rest[count:]
        return buffer

    def ring(self) -> None:
        with suppress(OSError):
            self.lifeline.socket.send(EMPTY_FRAME)

    def send_aside(self, kind: int, tag: Any) -> None:
        frame = packer()((kind, tag))
        with suppress(OSError):
            self.lifeline.socket.send(framed(frame))

    def trim(self) -> None:
        self.pool.arena.trim()
        self._arena.trim()

    def hang_up(self) -> None:
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._outgoing.put(None)

    def close(self) -> None:
        self.hang_up()
        for thread in self._threads.values():
            thread.join()
        for connection in self._sockets:
            connection.close()


def _tune(control: socket.socket, bulk: socket.socket, lifeline: socket.socket) -> None:
    bulk.setblocking(True)
    for connection in (control, bulk, lifeline):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # On the first two, this only keeps a firewall from forgetting them.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        _set(connection, TCP_KEEPIDLE=60)
    control.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, FRAME_BYTES)
    _set(bulk, TCP_NOTSENT_LOWAT=1 << 18)  # so that bytes leave while they are still in the cache
    with suppress(AttributeError, OSError):
        # BBR paces by an estimate of the bandwidth, which bursts with pauses keep too low.
        if bulk.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            bulk.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
    _set(
        lifeline,
        TCP_KEEPIDLE=1,
        TCP_KEEPALIVE=1,  # macOS's name for it
        TCP_KEEPINTVL=1,
        TCP_KEEPCNT=_SILENT_SECONDS - 1,
        TCP_USER_TIMEOUT=1000 * _SILENT_SECONDS,
    )


def _set(connection: socket.socket, **options: int) -> None:
    for name, value in options.items():
        with suppress(AttributeError, OSError):  # not every system has each
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
