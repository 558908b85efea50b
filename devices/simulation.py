"""The worker's second shell: all devices in one process, taking turns in a seeded order."""

import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oarlock.devices.attendant import Attendant
from oarlock.devices.backend import Backend
from oarlock.devices.channel import Channel
from oarlock.devices.dispatcher import Dispatcher
from oarlock.devices.errors import OarlockError
from oarlock.devices.interrupts import interruptible
from oarlock.devices.place import DRIVER, Place
from oarlock.devices.wire import Message, decode, encode
from oarlock.devices.worker import Pause, Worker


class SimulatedChannel(Channel):
    """Values are encoded as between processes, so that no two devices share an object."""

    def __init__(self, rank: int, simulation: "Simulation") -> None:
        self._rank = rank
        self._simulation = simulation

    def send(self, to: int, kind: int, call: int, tag: Any, values: Sequence[Any] = ()) -> None:
        copies = decode(encode(values))
        self._simulation.post(to, Message(self._rank, kind, call, tag, copies))

    def wait(self, timeout: float | None, eagerly: bool = False) -> None:
        self._simulation.run_until_mail(self._rank)

    def receive(self) -> list[Message]:
        return self._simulation.collect(self._rank)


class SimulatedBackend(Backend):
    def segment(self, function: Callable[..., None]) -> Callable[..., None]:
        """Ops run on the caller's thread here, where Ctrl-C must be able to end a long one."""
        return partial(interruptible, function)


class Simulation:
    """The seed picks each next move: a message arrives, or a device runs to its next pause."""

    def __init__(self, places: Sequence[Place], seed: int) -> None:
        self._random = random.Random(seed)
        self._seed = seed
        self._lock = threading.RLock()
        self._workers = {
            place.rank: Worker(place, SimulatedChannel(place.rank, self), SimulatedBackend())
            for place in places
        }
        self._loops = {rank: worker.serve() for rank, worker in self._workers.items()}
        self._on_the_way: dict[tuple[int, int], deque[Message]] = {}
        self._arrived: defaultdict[int, list[Message]] = defaultdict(list)
        self._moves: list[int | tuple[int, int]] = []  # ranks that can run, edges that can deliver
        self._busy: set[int] = set()
        self.dispatcher = Dispatcher(places, SimulatedChannel(DRIVER.rank, self))
        self.attendant = Attendant(self.dispatcher, threaded=False)

    def post(self, to: int, message: Message) -> None:
        with self._lock:
            edge = (message.sender, to)
            if edge not in self._on_the_way:
                self._on_the_way[edge] = deque()
                self._moves.append(edge)
            self._on_the_way[edge].append(message)

    def collect(self, rank: int) -> list[Message]:
        with self._lock:
            return self._arrived.pop(rank, [])

    def run_until_mail(self, rank: int) -> None:
        with self._lock:
            while rank not in self._arrived:
                if not self._moves:
                    raise OarlockError(f"every simulated device waits, with seed {self._seed}")
                self._move()

    def _move(self) -> None:
        moves = self._moves
        chosen = self._random.randrange(len(moves))
        moves[chosen], moves[-1] = moves[-1], moves[chosen]
        move = moves.pop()
        if isinstance(move, int):
            self._run(move)
        else:
            self._deliver(move)

    def _deliver(self, edge: tuple[int, int]) -> None:
        to, queue = edge[1], self._on_the_way[edge]
        self._arrived[to].append(queue.popleft())
        if queue:
            self._moves.append(edge)
        else:
            del self._on_the_way[edge]
        if to != DRIVER.rank and to not in self._busy:
            self._busy.add(to)
            self._moves.append(to)

    def _run(self, rank: int) -> None:
        messages = self.collect(rank)
        pause: Pause = None
        if rank in self._workers:
            self._workers[rank].accept(messages)
            pause = next(self._loops[rank], None)
        if pause is None:
            self._busy.remove(rank)
        else:
            self._moves.append(rank)

    def close(self) -> None:
        self.dispatcher.close()
        self.attendant.finish()
        with self._lock:
            self._workers.clear()
            self._loops.clear()

    def kill(self, rank: int) -> None:
        with self._lock:
            self._workers.pop(rank, None)
            self._loops.pop(rank, None)
        self.dispatcher.lose(rank, "the simulator killed it")
