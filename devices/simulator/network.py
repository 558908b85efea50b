"""The links between simulated devices, and each one's channel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock.devices import wire
from oarlock.devices.channel import Channel
from oarlock.devices.place import DRIVER
from oarlock.devices.simulator.memory import nbytes_of
from oarlock.devices.simulator.races import Origin
from oarlock.devices.wire import Message, decode, encode

if TYPE_CHECKING:
    from oarlock.devices.simulator.simulation import Simulation

# All else is housekeeping, which the garbage collector may cause at any time. So that a seed still
# replays, it takes no time and draws no random number.
_TIMED = {wire.CALL, wire.EVENT, wire.REPLY, wire.FAILED, wire.COMMIT, wire.ABORT}
KEEPALIVE_SECONDS = 5.0  # until a cut link is noticed


class Letter(NamedTuple):
    message: Any  # a Message
    nbytes: int
    sent: float
    origin: Origin | None = None


class Network:
    def __init__(self, world: "Simulation") -> None:
        self.world = world
        self.cut: set[frozenset[int]] = set()
        self._last_arrival: dict[
            tuple[int, int], float
        ] = {}  # messages on one edge keep their order
        self._port_free: dict[
            tuple[int, bool], float
        ] = {}  # by sender, and whether it is the network's

    def send(self, to: int, message: Message, origin: Origin | None) -> None:
        world, sender = self.world, message.sender
        host, nbytes = world.hosts[sender], nbytes_of(message.values)
        arrival = start = host.time
        if message.kind in _TIMED:
            arrival = self._transfer(sender, to, nbytes)
            world.records.count_bytes(message.call, sender, to, nbytes)
            if message.kind == wire.EVENT:
                what = f"{message.tag} to {world.name_of(to)}"
                world.trace.append((start, arrival, world.name_of(sender), "send", what))
        if self.cut and frozenset((sender, to)) in self.cut:
            if message.kind != wire.FORGET:
                lost = sender if to == DRIVER.rank else to
                reason = f"the link from {world.name_of(sender)} to {world.name_of(to)} is cut"
                world.alarm(start + KEEPALIVE_SECONDS, world.kill, lost, reason)
            return
        arrival = max(arrival, self._last_arrival.get((sender, to), 0))
        self._last_arrival[sender, to] = arrival
        world.at(arrival, world.deliver, to, Letter(message, nbytes, start, origin))

    def _transfer(self, sender: int, to: int, nbytes: int) -> float:
        """Moves the sender's clock on, and gives the time of arrival."""
        world, topology = self.world, self.world.topology
        host, link = world.hosts[sender], topology.between(sender, to)
        host.time += world.varied(topology.message_time * host.slowdown)
        is_remote = topology.node_of(sender) != topology.node_of(to)
        if is_remote or world.is_gpu(sender) or world.is_gpu(to):
            port = sender, is_remote
            done = max(host.time, self._port_free.get(port, 0)) + nbytes / link.bandwidth
            self._port_free[port] = done
        else:  # through shared memory, into which the sender itself copies
            done = host.time = host.time + nbytes / link.bandwidth
        return done + world.varied(link.latency)


class SimulatedChannel(Channel):
    """Values are encoded as between processes, so that no two devices share an object."""

    def __init__(self, rank: int, network: Network) -> None:
        self._rank = rank
        self._network, self._world = network, network.world

    def send(self, to: int, kind: int, call: int, tag: Any, values: Sequence[Any] = ()) -> None:
        world = self._world
        with world.lock:
            origin = world.hosts[self._rank].sending(kind, call, tag, values)
            copies = [*values] if world.shapes_only else decode(encode(values))
            self._network.send(to, Message(self._rank, kind, call, tag, copies), origin)

    def wait(self, timeout: float | None, eagerly: bool = False) -> None:
        self._world.run_until_mail()

    def receive(self) -> list[Message]:
        # A device's are handed to it by the simulation.
        return self._world.collect() if self._rank == DRIVER.rank else []
