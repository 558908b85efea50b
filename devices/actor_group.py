"""Ray as the control plane: it places the actors, tells of their death, and ends them."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from oarlock.devices import ray_start
from oarlock.devices.actor import DeviceActor
from oarlock.devices.attendant import Attendant
from oarlock.devices.dispatcher import Dispatcher
from oarlock.devices.errors import BadValueError, OarlockError
from oarlock.devices.place import DRIVER, Place
from oarlock.devices.shared_channel import SharedChannel
from oarlock.devices.simulator.topology import Chip, Topology

_A_TRACE = 0.001  # of a resource: Ray refuses a request for none
_STOP_SECONDS = 0.3  # for idle devices to close what their ops hold, before they are killed
_EXIT_SECONDS = 10.0

_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


def _disown_all() -> None:
    for dispatcher in _dispatchers:
        dispatcher.disown()


os.register_at_fork(after_in_child=_disown_all)


class ActorGroup:
    """One actor a device, on the driver's node, each in its loop until `close`."""

    def __init__(
        self,
        places: Sequence[Place],
        address: str | None,
        gpu_share: float,
        threads: int | None,
        timeout: float,
    ) -> None:
        if sys.platform != "linux":
            raise OarlockError("a Cluster needs Linux's shared memory; Simulator runs anywhere")
        ray_start.ensure_ray(address)
        self.node: str = ray.get_runtime_context().get_node_id()
        self.pids: list[int] = []
        self._owner = os.getpid()
        self._session = self._current_session()
        self._actors: list[Any] = []
        self._loops: list[Future[Any]] = []
        self._group: Any = None
        self._cores = len(os.sched_getaffinity(0))
        self._channel = SharedChannel(DRIVER, spins=self._cores > len(places))
        self.dispatcher = Dispatcher(places, self._channel)
        self.attendant = Attendant(self.dispatcher, threaded=True)
        _dispatchers.add(self.dispatcher)
        atexit.register(self.close)  # after Ray's own, and so run before it
        try:
            self._reserve([_resources(place, gpu_share) for place in places], timeout)
            self._start(places, threads)
        except BaseException:
            self.close()
            raise

    @staticmethod
    def _current_session() -> tuple[str, str] | None:
        if not ray.is_initialized():
            return None
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def _reserve(self, bundles: list[dict[str, float]], timeout: float) -> None:
        node = next(node for node in ray.nodes() if node["NodeID"] == self.node)
        asked = {name: sum(bundle[name] for bundle in bundles) for name in ("CPU", "GPU")}
        # Ray would leave a request that can never fit pending for ever.
        for name, amount in asked.items():
            if amount > (has := node["Resources"].get(name, 0)) + 1e-9:
                raise BadValueError(
                    f"these devices need {amount:g} {name}s on the driver's node, which has {has:g}"
                )
        here = {f"node:{node['NodeManagerAddress']}": _A_TRACE}
        self._bundles = bundles
        self._group = placement_group([bundle | here for bundle in bundles], strategy="PACK")
        deadline = time.monotonic() + timeout
        while not self._group.wait(min(0.5, timeout)):  # in slices, since Ctrl-C cannot end one
            if time.monotonic() >= deadline:
                free = {name: ray.available_resources().get(name, 0) for name in asked}
                raise OarlockError(f"waited {timeout:g} s for {asked}; Ray has {free} free")

    def _start(self, places: Sequence[Place], threads: int | None) -> None:
        remote: Any = ray.remote(DeviceActor)
        for rank, bundle in enumerate(self._bundles):
            options = remote.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle["GPU"],
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            self._actors.append(options.remote())
        share = self._cores // max(1, sum(not p.is_gpu for p in places))
        spins = self._cores >= len(places)
        opening = [
            actor.open.remote(place, 1 if place.is_gpu else threads or max(1, share), spins)
            for actor, place in zip(self._actors, places, strict=True)
        ]
        opened, capacities = zip(*_get(opening), strict=True)
        addresses = {DRIVER.rank: self._channel.address, **dict(enumerate(opened))}
        cpus, card = sum(not place.is_gpu for place in places), Topology.preset("8xA100").chip_of(0)
        chips = [
            replace(card, memory=size * bundle["GPU"]) if place.is_gpu else Chip(memory=size / cpus)
            for place, size, bundle in zip(places, capacities, self._bundles, strict=True)
        ]
        self.dispatcher.topology = Topology(chips)
        self.pids = [addresses[place.rank].pid for place in places]
        try:
            self._channel.connect(addresses)
            _get([actor.connect.remote(addresses) for actor in self._actors])
        except OSError as error:
            self.pids = []  # they are another namespace's
            raise OarlockError(
                "the driver cannot share memory with its devices. It must run as Ray's user and "
                f"in Ray's container: {error}"
            ) from error
        for rank, actor in enumerate(self._actors):
            # A loop ends only if its actor dies, so Ray's answer is the death notice.
            loop = actor.serve.remote().future()
            loop.add_done_callback(partial(_report_end, self.dispatcher, rank))
            self._loops.append(loop)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child
            return
        atexit.unregister(self.close)
        self.dispatcher.close()
        self.attendant.finish()
        if self._current_session() != self._session:  # the actors ended with their Ray
            return
        try:
            wait(self._loops, _STOP_SECONDS)
        finally:
            for actor in self._actors:
                ray.kill(actor)
            if self._group is not None:
                remove_placement_group(self._group)
            self._actors, self._loops, self._group = [], [], None
        deadline = time.monotonic() + _EXIT_SECONDS
        pids, self.pids = self.pids, []
        for pid in pids:
            while os.path.exists(f"/proc/{pid}") and time.monotonic() < deadline:
                time.sleep(0.005)


def _resources(place: Place, gpu_share: float) -> dict[str, float]:
    if place.is_gpu:
        return {"CPU": _A_TRACE, "GPU": gpu_share}
    # Nobody else uses a private Ray, so there devices may outnumber cores.
    return {"CPU": _A_TRACE if ray_start.is_private() else 1, "GPU": 0}


def _get(references: list[Any]) -> Any:
    try:
        return ray.get(references)
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise OarlockError(f"a device did not start: {error}") from error


def _report_end(dispatcher: Dispatcher, rank: int, loop: Future[Any]) -> None:
    dispatcher.lose(rank, str(loop.exception() or "its loop ended").strip())
