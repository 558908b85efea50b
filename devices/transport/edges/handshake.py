"""Opening TCP connections whose two ends prove to each other that they know a secret.

The listener sends a challenge. The caller answers with a hello of fixed length, which is signed and
holds a challenge of its own. No byte is interpreted before that signature has been checked.
"""

import hmac
import os
import secrets
import selectors
import socket
import struct
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from oarlock.devices.base.errors import BadTypeError, BadValueError, whole_number

Ports = tuple[int, int]  # the lowest and the highest

_DIAL_SECONDS = 10.0
_MOST_UNPROVEN = 512  # connections; beyond that the oldest is dropped
_TOKEN = 32  # bytes of a challenge, and of a signature
_HELLO = struct.Struct(f"!iB{_TOKEN}s")  # the caller's rank, the lane, and a challenge


class Endpoint(NamedTuple):
    rank: int
    host: str
    port: int


def checked_ports(ports: Any = None) -> Ports | None:
    """The range that was given, or else the one in the environment."""
    source = "ports"
    if ports is None and (text := os.environ.get("OARLOCK_PORTS")):
        source = f"OARLOCK_PORTS={text}, which should look like 20000-20099,"
        parts = map(str.strip, text.split("-"))
        ports = [int(part) if part.isdecimal() and len(part) < 20 else part for part in parts]
    if ports is None:
        return None
    if isinstance(ports, range) and ports.step == 1:
        ports = ports.start, ports.stop - 1
    if not isinstance(ports, tuple | list) or len(ports) != 2:
        raise BadTypeError(f"{source} must give the lowest port and the highest, not {ports!r}")
    low, high = (whole_number(f"each of {source}", port, 1) for port in ports)
    if not low <= high < 1 << 16:
        raise BadValueError(f"{source} must go upwards and end below 65536, not {low} to {high}")
    return low, high


def _signature(secret: bytes, role: bytes, listener: int, challenge: bytes, hello: bytes) -> bytes:
    return hmac.digest(secret, role + struct.pack("!i", listener) + challenge + hello, "sha256")


def dial(to: Endpoint, secret: bytes, rank: int, lane: int) -> socket.socket:
    """Raises OSError unless the other end is the one that is meant."""
    connection = socket.create_connection((to.host, to.port), _DIAL_SECONDS)
    try:
        with connection.makefile("rb") as stream:
            challenge = stream.read(_TOKEN)
            hello = _HELLO.pack(rank, lane, secrets.token_bytes(_TOKEN))
            connection.sendall(hello + _signature(secret, b"dial", to.rank, challenge, hello))
            proof = stream.read(_TOKEN)
        if not hmac.compare_digest(proof, _signature(secret, b"take", to.rank, challenge, hello)):
            raise ConnectionError("what listens there does not know this job's secret")
    except BaseException:
        connection.close()
        raise
    return connection


class Listener:
    """Takes calls on a thread of its own, where a silent stranger holds up nobody."""

    def __init__(self, rank: int, host: str, ports: Ports | None, secret: bytes) -> None:
        self._socket = _listening(host, ports)
        self.endpoint = Endpoint(rank, host, self._socket.getsockname()[1])
        self._secret = secret
        self._proven: dict[tuple[int, int], socket.socket] = {}
        self._unproven: dict[socket.socket, tuple[bytes, bytearray]] = {}
        self._selector = selectors.DefaultSelector()
        self._stop, self._stopped = socket.socketpair()
        for watched in (self._socket, self._stopped):
            self._selector.register(watched, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="oarlock-listener", daemon=True)
        self._thread.start()

    def take(self, rank: int, lane: int) -> socket.socket:
        """Once the caller's `dial` has returned."""
        return self._proven.pop((rank, lane))

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._stopped:
                    return
                if key.fileobj is self._socket:
                    with suppress(OSError):
                        self._challenge(self._socket.accept()[0])
                elif key.data in self._unproven:
                    self._hear(key.data)

    def _challenge(self, connection: socket.socket) -> None:
        if len(self._unproven) >= _MOST_UNPROVEN:
            self._forget(next(iter(self._unproven))).close()
        challenge = secrets.token_bytes(_TOKEN)
        connection.setblocking(False)
        self._unproven[connection] = challenge, bytearray()
        self._selector.register(connection, selectors.EVENT_READ, connection)
        connection.send(challenge)

    def _hear(self, connection: socket.socket) -> None:
        challenge, heard = self._unproven[connection]
        more = b""
        with suppress(OSError):
            more = connection.recv(_HELLO.size + _TOKEN - len(heard))
        heard += more
        if more and len(heard) < _HELLO.size + _TOKEN:
            return
        self._forget(connection)
        hello, signature = bytes(heard[: _HELLO.size]), bytes(heard[_HELLO.size :])
        signed = self.endpoint.rank, challenge, hello
        if not hmac.compare_digest(signature, _signature(self._secret, b"dial", *signed)):
            connection.close()
            return
        rank, lane, _ = _HELLO.unpack(hello)
        self._proven[rank, lane] = connection
        with suppress(OSError):
            connection.send(_signature(self._secret, b"take", *signed))

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._unproven[connection]
        self._selector.unregister(connection)
        return connection

    def close(self) -> None:
        self._stop.send(b"\0")
        self._thread.join()
        self._selector.close()
        own = self._socket, self._stop, self._stopped
        for connection in (*own, *self._unproven, *self._proven.values()):
            connection.close()


def _listening(host: str, ports: Ports | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    low, high = ports or (0, 0)
    for port in range(low, high + 1):
        try:
            server = socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            failure = error
        else:
            server.setblocking(False)
            return server
    raise failure
