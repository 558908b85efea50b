"""The worker's first shell: the process of one Ray actor."""

import os
from collections.abc import Mapping

from threadpoolctl import threadpool_limits

from oarlock.devices.backend import ProcessBackend
from oarlock.devices.cuda import CudaBackend
from oarlock.devices.place import Place
from oarlock.devices.shared_channel import TRIM_SECONDS, Address, SharedChannel
from oarlock.devices.worker import Worker


class DeviceActor:
    """Ray calls `open`, `connect` and `serve` once each; all else comes through the channel."""

    def open(self, place: Place, threads: int, spins: bool) -> tuple[Address, int]:
        """Gives where it can be reached, and the memory of its machine or card."""
        threadpool_limits(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for libraries that an op loads later
        backend = CudaBackend() if place.is_gpu else ProcessBackend()
        self._channel = SharedChannel(place, spins)
        self._worker = Worker(place, self._channel, backend)
        return self._channel.address, backend.capacity()

    def connect(self, addresses: Mapping[int, Address]) -> None:
        self._channel.connect(addresses)

    def serve(self) -> None:
        channel, worker = self._channel, self._worker
        for pause in worker.serve():
            if pause is None:
                channel.trim()
                channel.wait(TRIM_SECONDS, eagerly=True)
            worker.accept(channel.receive())

    def __repr__(self) -> str:
        """Ray puts this before each line that an op prints."""
        return self._channel.address.place.name if hasattr(self, "_channel") else "device"
