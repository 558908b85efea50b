"""All devices in one process, on virtual time. The seed decides every delay, and so every order."""

import heapq
import itertools
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from oarlock.devices.base import interrupts
from oarlock.devices.base.collector import collector_paused
from oarlock.devices.base.errors import DeadlockError, NoRoomError, OarlockError, RaceError
from oarlock.devices.base.interrupts import Held
from oarlock.devices.base.place import DRIVER, Place
from oarlock.devices.base.plan import Plan, Purpose
from oarlock.devices.base.sketch import Sketch
from oarlock.devices.base.topology import Topology
from oarlock.devices.driver.attendant import Attendant
from oarlock.devices.driver.call import Call
from oarlock.devices.driver.dispatcher import Dispatcher
from oarlock.devices.driver.watchdog import STUCK, STUCK_SECONDS
from oarlock.devices.simulator import deadlock
from oarlock.devices.simulator.device import SimulatedDevice
from oarlock.devices.simulator.faults import Fault, Faults, When
from oarlock.devices.simulator.network import Host, Letter, Network, SimulatedChannel
from oarlock.devices.simulator.races import unawaited
from oarlock.devices.simulator.report import Records, Report
from oarlock.devices.transport import wire
from oarlock.devices.transport.wire import Message

_MOST_LOOPS = 8  # within each other's turns. Each takes a dozen frames of Python's stack.
_TRACE_LENGTH = 100_000
_Entry = tuple[float, int, Callable[..., None], tuple[Any, ...]]


class _Driver(Host):
    """The simulator learns from its messages when a call begins, and whether it commits."""

    _latest = 0  # call

    def sending(self, kind: int, call: int, tag: Any, values: Any) -> None:
        world = self._world
        if kind == wire.CALL and call > self._latest:
            self._latest = call
            world.begin_call(call, tag)
            self.time += self.varied(world.topology.call_time)
        elif kind == wire.FORGET:
            world.forget(tag)
        elif kind == wire.COMMIT:
            world.faults.committed(call)


class Simulation:
    def __init__(
        self, places: Sequence[Place], seed: int, topology: Topology, shapes_only: bool = False
    ) -> None:
        self.places, self.seed = places, seed
        self.topology, self.shapes_only = topology, shapes_only
        self.now = self.latest = 0.0  # the time of what is happening, and of all that has
        self.trace: deque[tuple[Any, ...]] = deque(maxlen=_TRACE_LENGTH)  # the fields of Events
        self.sketches: dict[int, Mapping[str, Sketch]] = {}  # by the number of their code
        self._plans: dict[int, Mapping[Place, Plan]] = {}
        self._checked: set[int] = set()  # plans
        self._agenda: list[_Entry] = []
        self._alarms: list[_Entry] = []  # faults, which time passes to only while someone waits
        self._order = itertools.count()
        self._mail: list[Message] = []  # the driver's
        self._race: RaceError | None = None  # found when no call was there to fail
        self._running: dict[int, Mapping[Place, Plan]] = {}  # by call
        self._timed: set[Call] = set()  # those whose deadline has its alarm
        self._loops = 0  # that let the others run, further up the stack
        self._forgotten: dict[int, int] = {}  # code, and the last call that may use it
        self.gone = frozenset[int]()  # the ranks that can have no successor
        self.faults = Faults(self.sketches)
        self.records = Records()
        self.network = Network(self)
        chips = topology.chips(len(places))
        self.devices = [
            SimulatedDevice(p, chip, self) for p, chip in zip(places, chips, strict=True)
        ]
        self.driver = _Driver(DRIVER.rank, self)
        self.hosts: list[Host] = [*self.devices, self.driver]  # by rank
        self.dispatcher = Dispatcher(places, SimulatedChannel(DRIVER.rank, self.network), self)
        self.lock = self.dispatcher.lock  # with two, a fault would take them in the other order
        self.attendant = Attendant(self.dispatcher, threaded=False)

    def retune(self, topology: Topology) -> None:
        """Go on at other speeds, on the same kinds of device."""
        self.topology = topology
        for device, chip in zip(self.devices, topology.chips(len(self.devices)), strict=True):
            device.chip = chip

    def whereabouts(self, rank: int) -> tuple[str, int]:
        node = f":{self.topology.node_of(rank)}" if self.topology.per_node else ""
        return f"simulated{node}", os.getpid()

    def note_step(self, seconds: float) -> None:
        """There is no Ray to have metrics."""

    def name_of(self, rank: int) -> str:
        return (DRIVER if rank == DRIVER.rank else self.places[rank]).name

    def is_gpu(self, rank: int) -> bool:
        return rank != DRIVER.rank and self.devices[rank].chip.gpu

    def clock(self) -> float:
        return self.driver.time

    def show_code(self, number: int, sketches: Mapping[str, Sketch]) -> None:
        self.sketches[number] = sketches

    def rewind(self, program: int, steps: int) -> None:
        self.faults.steps[program] = steps

    def show_plans(self, number: int, plans: Mapping[Place, Plan]) -> None:
        self._plans[number] = plans

    def forget(self, number: int) -> None:
        """Calls that have begun may still need the code's sketches."""
        self._plans.pop(number, None)
        self._checked.discard(number)
        self.faults.steps.pop(number, None)
        if number in self.sketches:
            self._forgotten[number] = max(self._running, default=0)

    @collector_paused()
    def begin_call(self, call: int, number: int) -> None:
        plans = self._plans[number]
        if not self.shapes_only and number not in self._checked:
            if race := next(unawaited(plans, self.sketches), None):
                raise RaceError(f"with seed {self.seed}: {race}")
            self._checked.add(number)
        self.faults.begin(call, plans)
        is_sequel = next(iter(plans.values())).purpose is Purpose.SEQUEL
        self.records.begin(call, self.driver.time, is_sequel)
        self._running[call] = plans
        for place in plans:
            self.devices[place.rank].calls.append(call)
        self._forget_ended_calls()

    def _time_calls(self) -> None:
        deadlines = self.dispatcher.watchdog.deadlines
        calls = self.dispatcher.calls_of(deadlines)
        for call in calls:
            if call not in self._timed:
                deadline = deadlines[call.command.program]
                due = max(call.began + deadline, self.driver.time)
                self.alarm(due, self._give_up, call, deadline)
        self._timed = {*calls}

    def _give_up(self, call: Call, deadline: float) -> None:
        if not call.done:
            answers = {r: self.devices[r].activity(self.now, call.number) for r in call.ranks}
            self._fail(call.number, self.dispatcher.watchdog.give_up(call, deadline, answers))

    def _forget_ended_calls(self) -> None:
        # A device may lag behind with calls that have ended.
        lagging = (
            device.calls[0] for device in self.devices if device.calls and device.died is None
        )
        oldest = min([*self.dispatcher.pending, *lagging], default=0)
        self._running = {number: p for number, p in self._running.items() if number >= oldest}
        self.records.forget_before(oldest)
        self.faults.forget_before(oldest)
        for number in [number for number, last in self._forgotten.items() if last < oldest]:
            del self._forgotten[number], self.sketches[number]

    def at(self, time: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._agenda, (time, next(self._order), action, args))

    def alarm(self, time: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._alarms, (time, next(self._order), action, args))

    def _advance(self) -> None:
        interrupts.check()
        agenda, alarms = self._agenda, self._alarms
        is_alarm = alarms and (not agenda or alarms[0] < agenda[0])
        time, _, action, args = heapq.heappop(alarms if is_alarm else agenda)
        self.now, self.latest = time, max(self.latest, time)
        action(*args)

    def _running_freely(self) -> AbstractContextManager[None]:
        """Only users' ops could leave much garbage behind."""
        return collector_paused() if self.shapes_only else nullcontext()

    def run_until_mail(self) -> None:
        with self.lock, self._running_freely():
            if self._race is not None:
                race, self._race = self._race, None
                self._fail(min(self.dispatcher.pending, default=None), race)
            if self.dispatcher.watchdog.deadlines:
                self._time_calls()
            while not self._mail:
                if self._agenda or self._alarms:
                    self._advance()
                elif self.dispatcher.pending and not self.dispatcher.engaged:
                    return  # another thread is replacing a device
                else:
                    call = min(self.dispatcher.pending, default=None)
                    self._fail(
                        call, DeadlockError(f"with seed {self.seed}:\n  {self._who_waits(call)}")
                    )
            self.driver.time = max(self.driver.time, self.now)

    def goes_on(self, looping: SimulatedDevice, time: float, call: int) -> bool:
        """Let the others run until then, beside a device that is within a loop of this call."""
        with Held():
            looping.is_scheduled = True  # it cannot be resumed from within itself
            queues = (self._agenda, self._alarms) if self._loops < _MOST_LOOPS else ()
            self._loops += 1
            try:
                while not self._has_failed(call):
                    if any(queue[0][0] <= time for queue in queues if queue):
                        self._advance()
                    elif not self._has_run_out(call, time):
                        return True
                return False
            finally:
                looping.is_scheduled = False
                self._loops -= 1

    def _has_run_out(self, number: int, time: float) -> bool:
        """Give a call up if its deadline is over by then. The driver has had no turn to time it."""
        deadlines = self.dispatcher.watchdog.deadlines
        for call in self.dispatcher.calls_of(deadlines):
            deadline = deadlines[call.command.program]
            if call.number == number and time > call.began + deadline:
                self._give_up(call, deadline)
                return True
        return False

    def _has_failed(self, call: int) -> bool:
        """The driver, which waits further up the stack, may not have read its mail yet."""
        ranks = [place.rank for place in self._running.get(call, ())]
        is_told = any(letter.kind == wire.FAILED and letter.call == call for letter in self._mail)
        is_lost = any(self.devices[rank].died is not None for rank in ranks)
        return is_told or is_lost or call not in self.dispatcher.pending

    def settle(self) -> None:
        """Let the devices finish what they have been told, such as the last update.

        The driver's clock stays, so that looking does not change what a seed replays.
        """
        with Held(), self.lock, self._running_freely():
            while self._agenda:
                self._advance()
            self.now = self.driver.time

    def _fail(self, call: int | None, error: OarlockError) -> None:
        if call is None:
            raise error
        self._mail.append(Message(DRIVER.rank, wire.FAILED, call, None, [error]))

    def _who_waits(self, call: int | None) -> str:
        waits = {each.place: wait for each in self.devices if (wait := each.wait_in(call))}
        return deadlock.describe(waits, self._running.get(call or 0, {}))

    def found_race(self, race: str, call: int | None) -> None:
        """It fails `call`, unless that has failed already; with None, the next one."""
        error = RaceError(f"with seed {self.seed}: {race}")
        if call is None:
            self._race = self._race or error
        else:
            self._fail(call, error)

    def inject(
        self, place: Place, when: When, what: str, action: Callable[[], None], in_training: bool
    ) -> None:
        def strike() -> None:
            self.trace.append((self.now, self.now, place.name, "fault", what))
            action()

        with self.lock:
            if when.is_in_a_step:
                self.faults.waiting.append(Fault(place, when, strike, in_training))
            elif when.after is not None:
                self.alarm(self.driver.time + when.after, strike)
        if not when.is_in_a_step and when.after is None:
            strike()

    def kill(self, rank: int, reason: str) -> None:
        if self.devices[rank].died is None:
            self.devices[rank].end(self.now)
            self.dispatcher.lose(rank, reason)

    def notice_cut(self, ends: frozenset[int], lost: int, reason: str) -> None:
        if ends in self.network.cut:  # unless one end has been replaced since
            self.kill(lost, reason)

    def revive(self, without: frozenset[int] = frozenset()) -> None:
        """New devices in place of those that are lost or still stuck, with whole links."""
        dispatcher = self.dispatcher
        with Held(), self.lock:
            for rank in sorted(dispatcher.watchdog.stuck(dispatcher.pending)):
                activity = self.devices[rank].activity(self.driver.time + STUCK_SECONDS)
                if dispatcher.watchdog.suspects.pop(rank) == activity.call and activity.is_busy:
                    self.kill(rank, STUCK)
            if not dispatcher.lost.keys() - without:
                return
            while dispatcher.engaged or self._agenda:
                self.settle()
                dispatcher.tidy()
                if dispatcher.engaged and not self._agenda:
                    self.run_until_mail()
            ranks = [rank for rank in dispatcher.lost if rank not in without]
            if homeless := self.gone.intersection(ranks):
                names = ", ".join(map(self.name_of, sorted(homeless)))
                raise NoRoomError(f"there is no node with room for {names}", homeless)
            self._mail.clear()
            living = (device.busy_until for device in self.devices if device.died is None)
            self.now = self.driver.time = max([self.driver.time, *living])
            for rank in ranks:
                old = self.devices[rank]
                new = self.devices[rank] = SimulatedDevice(old.place, old.chip, self)
                self.hosts[rank], new.time = new, self.driver.time
                self.network.renew(rank)
            for device in self.devices:
                device.forget_peers()
            dispatcher.mended(ranks)

    def report(self) -> Report:
        self.settle()
        record = self.records.last
        if record is None:
            raise OarlockError("there is nothing to report before the first call")
        previous = record.previous.end if record.previous else 0
        time = record.end - (previous if record.start < previous < record.end else record.start)
        devices = {device.place.name: (device.place.rank, device.ledger) for device in self.devices}
        return Report(
            time,
            {
                name: max(1 - record.busy[r] / time, 0) if time else 1
                for name, (r, _) in devices.items()
            },
            {name: record.peaks.get(r, ledger.total) for name, (r, ledger) in devices.items()},
            {(self.name_of(a), self.name_of(b)): n for (a, b), n in sorted(record.sent.items())},
            {name: ledger.capacity for name, (_, ledger) in devices.items()},
        )

    def collect(self) -> list[Message]:
        with self.lock:
            mail, self._mail = self._mail, []
            return mail

    def deliver(self, to: int, letter: Letter) -> None:
        sender, _, call, _, _ = letter.message
        died = self.hosts[sender].died
        if died is not None and died < letter.sent:
            return
        if to == DRIVER.rank:
            self._mail.append(letter.message)
            record = self.records.of(call)
            record.end = max(record.end, self.now)
        elif (device := self.devices[to]).died is None:
            device.deliver(letter)
            self._wake(device)

    def _wake(self, device: SimulatedDevice) -> None:
        if not device.is_scheduled:
            device.is_scheduled = True
            self.at(max(device.time, self.now), self._resume, device)

    def _resume(self, device: SimulatedDevice) -> None:
        device.is_scheduled = False
        device.time = max(device.time, self.now)
        if device.resume():
            self._wake(device)

    def close(self) -> None:
        self.dispatcher.close()
        self.attendant.finish()
        with self.lock:
            self._agenda.clear()
            self._alarms.clear()
            for device in self.devices:
                device.end(self.now)
