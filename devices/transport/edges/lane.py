"""Frames on one TCP connection, each behind its length."""

import socket
from typing import Any

from oarlock.devices.transport.wire import FrameError, unpacked

FRAME_BYTES = 1 << 18  # the most in one
EMPTY_FRAME = bytes(4)
# A length travels as a multiple of this. If a damaged one were believed, its reader would wait for
# bytes that never come.
_PRIME = 8191


def sealed(length: int) -> int:
    return length * _PRIME


def unsealed(number: int) -> int:
    if number % _PRIME or number < 0:
        raise ValueError("a length fails its check")
    return number // _PRIME


def framed(frame: bytes) -> bytes:
    return sealed(len(frame)).to_bytes(4) + frame


def damaged(cause: Exception) -> FrameError:
    return FrameError(f"a frame is damaged: {str(cause) or type(cause).__name__:.200}")


class Lane:
    """Its socket never blocks."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.fd = connection.fileno()
        self._buffer = memoryview(bytearray(1 << 17))
        self._rest = b""

    def read(self) -> list[Any]:
        """The whole frames that have come, with None for an empty one. Raises OSError if broken."""
        try:
            count = self.socket.recv_into(self._buffer)
        except BlockingIOError:
            return []
        if not count:
            raise ConnectionError("the other end closed it")
        data, frames = self._buffer[:count], []
        if self._rest:
            data = memoryview(self._rest + data)
        try:
            while len(data) >= 4 and len(data) >= (end := 4 + unsealed(int.from_bytes(data[:4]))):
                frames.append(unpacked(data[4:end]) if end > 4 else None)
                data = data[end:]
        except (ValueError, TypeError, OverflowError) as error:
            raise damaged(error) from error
        self._rest = bytes(data)
        return frames
