"""The CuPy back end: kernels on one stream, copies on others, and events between them."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.backends.backend import Backend
from oarlock.devices.backends.gpu import ipc
from oarlock.devices.backends.gpu.intake import Intake
from oarlock.devices.base.errors import OarlockError
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Variables
from oarlock.devices.base.values import Array, map_arrays
from oarlock.devices.transport import wire
from oarlock.devices.transport.channel import Channel
from oarlock.devices.transport.wire import Message, Shipment

# A smaller upload is not worth another stream, and a larger copy not worth holding twice.
_LEAST_OVERLAPPED, _MOST_STAGED = 1 << 16, 1 << 28


def _imported_cupy() -> Any:
    try:
        import cupy
        import cupyx

        cupy.cuda.runtime.getDeviceCount()  # which raises if the driver is missing or too old
    except (ImportError, RuntimeError) as error:
        raise OarlockError(
            f"a GPU device needs a working CuPy ({error}): install Oarlock with its extra "
            "cuda12 or cuda13, whichever matches the driver"
        ) from None
    cupyx.seterr(linalg="raise")  # or a singular matrix would give nonsense
    return cupy


class _Due(NamedTuple):
    """In place of a message's values, while they are being copied in."""

    values: Callable[[], list[Any]]


class CudaBackend(Backend):
    """Kernels and copies are only queued, so the host runs ahead until a host needs a value."""

    on_host = False

    def __init__(self, place: Place, channel: Channel, cupy: Any = None) -> None:
        """The simulator passes what it has in place of CuPy."""
        self.xp = cupy = cupy or _imported_cupy()
        self._place, self._channel = place, channel
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.__enter__()  # for good: after any `with`, CuPy would forget a mere `use`
        self._uploads = Intake(cupy, self._stream)
        self._downloaded = cupy.cuda.Event(block=True, disable_timing=True)
        self._senders: dict[int, ipc.Sender] = {}  # by the peer's rank
        self._receivers: dict[int, ipc.Receiver] = {}
        self._retired: list[ipc.Sender] = []
        self.clock = self._time_when_done

    def _time_when_done(self) -> float:
        self._stream.synchronize()
        return time.monotonic()

    def capacity(self) -> int:
        return int(self.xp.cuda.Device().mem_info[1])

    def peak_memory(self) -> int:
        """The pool keeps what it has once needed."""
        return int(self.xp.get_default_memory_pool().total_bytes())

    def reset_peak_memory(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    def to_peer(self, peer: Place, values: list[Any]) -> list[Any]:
        if not (peer.is_gpu and self._channel.shares_memory_with(peer.rank)):
            return self.to_host(values)
        if peer.rank not in self._senders:
            self._senders[peer.rank] = ipc.Sender(self.xp, self._stream)
            if trial := self._senders[peer.rank].trial():
                self._channel.send(peer.rank, wire.SLOT_TRIAL, 0, self._place.name, [trial])
        shipment = self._senders[peer.rank].ship(values)
        return [shipment] if shipment else self.to_host(values)

    def receive(self, messages: Iterable[Message]) -> list[Message]:
        while self._retired:  # by now their peers have closed their slots
            self._retired.pop().close()
        kept = []
        for message in messages:
            sender, kind, _, tag, values = message
            if kind == wire.SLOT_DRAINED:
                self._senders[sender].take_back(*tag)
            elif kind == wire.SLOT_TRIAL:
                self._receiver(sender).answer_trial(values[0], f"{tag} -> {self._place}")
            elif values and type(values[0]) is Shipment:
                kept.append(
                    message._replace(values=[_Due(self._receiver(sender).receive(*values))])
                )
            else:
                kept.append(message)
        return kept

    def _receiver(self, rank: int) -> ipc.Receiver:
        def give_back(*tag: Any) -> None:
            self._channel.send(rank, wire.SLOT_DRAINED, 0, tag)

        if rank not in self._receivers:
            self._receivers[rank] = ipc.Receiver(self.xp, self._stream, give_back)
        return self._receivers[rank]

    def forget_peers(self) -> None:
        while self._receivers:
            self._receivers.popitem()[1].close()
        self._retired += self._senders.values()
        self._senders.clear()

    def arrived(self, values: list[Any]) -> list[Any]:
        if values and type(values[0]) is _Due:
            values = values[0].values()
        return [*map(self.to_device, super().arrived(values))]

    def to_device(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = np.asarray(value)
        return map_arrays(self._upload, value)

    def _upload(self, array: Array) -> Array:
        is_number = array.dtype.kind in "biufc" or array.dtype.name == "bfloat16"
        if not (isinstance(array, np.ndarray) and is_number):
            return array
        # CuPy first copies it into pinned memory, so the channel may write its own again at once.
        upload = partial(self.xp.array, array)
        if _LEAST_OVERLAPPED <= array.nbytes <= _MOST_STAGED:
            return self._uploads.take(self._uploads.land(upload), self.xp.copy)
        return upload()

    def segment(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(micro: Variables, main: Variables) -> Any:
            try:
                return function(micro, main)
            finally:
                if self.xp.cuda.get_current_stream() != self._stream:  # an op has left its own
                    self.xp.cuda.Device().synchronize()
                    self._stream.use()

        return run

    def to_host(self, values: list[Any]) -> list[Any]:
        downloads: list[Array] = []  # held, so that none is freed while it is being written

        def download(array: Array) -> Array:
            if isinstance(array, np.ndarray):
                return array
            downloads.append(self._download(array))
            return downloads[-1]

        try:
            return [map_arrays(download, value) for value in values]
        finally:
            self._downloaded.record(self._stream)
            self._downloaded.synchronize()

    def _download(self, array: Array) -> Array:
        host = None
        if 0 < array.nbytes <= _MOST_STAGED:
            pinned = self.xp.cuda.alloc_pinned_memory(array.nbytes)
            host = np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape)
        return array.get(stream=self._stream, out=host, blocking=False)
