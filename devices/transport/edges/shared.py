"""An edge within one machine: shared memory for values, and a pipe for the signal.

Each process has one pipe as its inbox. It wakes a reader as fast as a semaphore does, and a small
write to it is atomic, so senders need no lock that a dead one could leave held.
"""

import fcntl
import io
import os
import select
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base.place import Place
from oarlock.devices.transport.edges.pool import Pool, PoolReader, open_peer_file
from oarlock.devices.transport.wire import (
    FrameError,
    Message,
    decode,
    encode,
    packer,
    unpacked,
    withdraw,
)

_FRAME_BYTES = select.PIPE_BUF - 2  # the most that is written atomically, less the length
_new = tuple.__new__  # a NamedTuple's own is written in Python
# How opening a dead or dying process's file fails.
_PEER_GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


class Pipe(NamedTuple):
    """Where another process of the machine can open a pipe."""

    pid: int
    fd: int
    inode: int

    def open(self) -> int:
        flags = os.O_WRONLY | os.O_NONBLOCK
        return open_peer_file(self.pid, self.fd, f"pipe:[{self.inode}]", flags)

    def is_within_reach(self) -> bool:
        """No host name or node tells that: it takes Linux, one user and one PID namespace."""
        try:
            os.close(self.open())
        except OSError:
            return False
        return True


class Inbox:
    def __init__(self) -> None:
        self.fd, self._own_end = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._own_end, False)
        self.pipe = Pipe(os.getpid(), self.fd, os.fstat(self.fd).st_ino)
        # A read that could take the whole pipe never ends in the middle of a frame.
        ask = getattr(fcntl, "F_GETPIPE_SZ", None)
        self._frames = memoryview(bytearray(fcntl.fcntl(self.fd, ask) if ask else 1 << 16))
        self._read_into = io.FileIO(self.fd, closefd=False).readinto

    def wake(self) -> None:
        """With an empty frame."""
        _wake(self._own_end)

    def read(self, readers: Mapping[int, PoolReader]) -> list[Message]:
        frames, messages = self._frames, []
        end, filled = 0, self._read_into(frames) or 0
        while end < filled:
            start = end + 2
            end = start + (frames[end] << 8 | frames[end + 1])
            if end == start:
                continue
            try:
                if end > filled:
                    raise ValueError("it is cut short")
                sender, kind, call, tag, items = unpacked(frames[start:end])
                if kind is None:
                    _, kind, call, tag, items = unpacked(decode(items, readers[sender])[0])
                values = decode(items, readers[sender]) if items else []
                messages.append(_new(Message, (sender, kind, call, tag, values)))
            except _PEER_GONE:  # and its memory with it
                continue
            except OSError:  # of the memory, and not of the frame
                raise
            except Exception as error:
                raise FrameError(f"a frame in the inbox is damaged: {error}") from error
        return messages

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._own_end)


def _wake(fd: int) -> None:
    with suppress(BlockingIOError, BrokenPipeError):
        os.write(fd, b"\0\0")


class SharedEdge:
    """The way to one peer, and the peer's memory on the way back."""

    def __init__(self, here: Place, there: Place, inbox: Pipe, bell: Pipe) -> None:
        self._rank, self._bell = here.rank, bell
        self._backlog: deque[bytes] = deque()  # writes that wait, each of whole frames
        self._framed = 0
        self._pack = packer()
        self.pool = Pool(f"{here} -> {there}")
        self.reader = PoolReader(inbox.pid, f"{there} -> {here}")
        self.fd = inbox.open()

    @property
    def bytes_sent(self) -> int:
        return self._framed + self.pool.bytes_sent

    def send(
        self, kind: int, call: int, tag: Any, values: Sequence[Any], hold: bool = False
    ) -> bool:
        """Says whether some of it waits for `flush`."""
        items = encode(values, self.pool) if values else []
        frame = self._pack((self._rank, kind, call, tag, items))
        if (size := len(frame)) > _FRAME_BYTES:
            size = len(frame := self._spilt(frame, items))
        self._framed += size
        frame = size.to_bytes(2) + frame
        backlog = self._backlog
        if not backlog:
            try:
                if not hold:
                    os.write(self.fd, frame)
                    return False
            except (BlockingIOError, BrokenPipeError):
                pass
        elif len(backlog[-1]) + size <= _FRAME_BYTES:
            frame = backlog.pop() + frame
        backlog.append(frame)
        return hold or self.flush()

    def _spilt(self, frame: bytes, items: list[Any]) -> bytes:
        """A frame with no kind, whose one value is a frame that is too long for the pipe."""
        self._pack = packer()
        try:
            outer = encode([np.frombuffer(frame, np.uint8)], self.pool)
        except BaseException:
            withdraw(items, self.pool)
            raise
        return self._pack((self._rank, None, 0, None, outer))

    def flush(self) -> bool:
        try:
            while self._backlog:
                os.write(self.fd, self._backlog[0])
                self._backlog.popleft()
        except BlockingIOError:
            pass
        except BrokenPipeError:  # the peer is dead, which the driver hears from Ray
            self._backlog.clear()
        return bool(self._backlog)

    def is_orphaned(self) -> bool:
        """Whether the peer's pipe has no reader left."""
        poll = select.poll()
        poll.register(self.fd, select.POLLERR)
        return bool(poll.poll(0))

    def ring(self) -> None:
        with suppress(OSError):
            bell = self._bell.open()
            _wake(bell)
            os.close(bell)

    def send_aside(self, kind: int, tag: Any) -> None:
        frame = packer()((self._rank, kind, 0, tag, []))
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self.fd, len(frame).to_bytes(2) + frame)

    def trim(self) -> None:
        self.pool.trim()
        self.reader.arena.trim()

    def close(self) -> None:
        os.close(self.fd)
        self.pool.close()
        self.reader.close()
