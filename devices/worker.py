"""The worker: one device's scopes, and the loop that follows its plans.

It never waits itself. `serve` yields to a shell, the Ray actor or the simulator, which passes what
arrives to `accept`.
"""

import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from oarlock.devices import wire
from oarlock.devices.backend import Backend
from oarlock.devices.channel import Channel
from oarlock.devices.failure import Failure
from oarlock.devices.place import DRIVER, Place
from oarlock.devices.plan import (
    MAIN,
    ORIGIN,
    Apply,
    Instruction,
    Module,
    Plan,
    Purpose,
    Run,
    Send,
    Variables,
    Wait,
    doing,
)
from oarlock.devices.program_scope import Damaged, ProgramScope
from oarlock.devices.stopwatch import Stopwatch
from oarlock.devices.values import copied
from oarlock.devices.watchdog import Activity
from oarlock.devices.wire import VERDICT, Message, Pickled, opened

# What `serve` yields: the work that it is about to do, or None when it has to wait for a message.
Pause = Instruction | None
_VERDICT = Wait("the driver's verdict", MAIN, ())


class Worker:
    def __init__(
        self, place: Place, channel: Channel, backend: Backend, stepwise: bool = False
    ) -> None:
        """If `stepwise`, it yields before every instruction, and not only to look for messages."""
        self._stepwise = stepwise
        self.current: tuple[int, Plan, dict[int, Variables]]  # the call, once one has begun
        self.step: Instruction | None = None  # the one that it is at, within a call
        self._rank = place.rank
        self._channel = channel
        self._backend = backend
        self._stopwatch = Stopwatch(backend)
        # All by the driver's numbers.
        self._programs: defaultdict[int, ProgramScope] = defaultdict(ProgramScope)
        self._installed: dict[int, Pickled] = {}
        self._plans: dict[int, Plan] = {}
        self._modules: dict[int, Module] = {}
        self._commands: deque[Message] = deque()
        self._events: dict[tuple[int, str], list[Any]] = {}  # by call and name
        self._aborted: set[int] = set()
        self._ahead: dict[int, ProgramScope] = {}  # by the call whose verdict each awaits
        self._is_up_to_date = False  # no segment has run since the last look for messages
        self.finished = 0  # calls are numbered in the order in which every device takes them

    def accept(self, messages: Iterable[Message]) -> None:
        self._is_up_to_date = True
        for message in messages:
            _, kind, call, tag, values = message
            if kind <= wire.LAST_COMMAND:
                self._commands.append(message)
            elif call <= self.finished:  # else it is left over from a call that failed
                if call in self._ahead and kind != wire.EVENT:
                    self._ahead.pop(call).decide(kind == wire.COMMIT)
            elif kind == wire.ABORT:
                self._aborted.add(call)
            else:
                self._events[call, tag] = values

    def clear(self) -> None:
        for program in self._programs.values():
            program.clear()

    def is_aborted(self, call: int) -> bool:
        return call in self._aborted

    def activity(self, frame: FrameType) -> Activity:
        """What it is doing, for any thread to ask. `frame` is where the worker's own thread is."""
        step = self.step
        if step is None:
            return (True, "is taking in its work") if self._commands else (False, "is idle")
        if type(step) is not Run:
            return type(step) is not Wait, doing(step)
        stack, module = [*traceback.walk_stack(frame)][::-1], self._modules.get(step.code)
        if module is None or (origin := module.blame(stack)) is None:
            return True, doing(step)
        code = frame.f_code
        now = f"{code.co_name} ({code.co_filename}:{frame.f_lineno})"
        return True, f"{doing(step)}, in {origin.op} at {origin.line}, and there in {now}"

    def serve(self) -> Iterator[Pause]:
        """Carry out the driver's commands in order, until it says stop or pause."""
        commands = self._commands
        while True:
            while not commands:
                yield None
            kind = commands[0].kind
            if kind == wire.CALL:
                yield from self._call(commands.popleft())
            elif kind == wire.STOP:
                self.clear()
                return
            elif kind == wire.PAUSE:
                commands.popleft()
                return
            elif self._ahead and kind == wire.SHOW:
                yield None
            else:
                self._manage(commands.popleft())

    def _call(self, command: Message) -> Iterator[Pause]:
        _, _, call, number, feeds = command
        events, aborted, arrived = self._events, self._aborted, self._backend.arrived
        plan = step = None
        stepwise, watch = self._stepwise, self._stopwatch
        voted = False
        try:
            plan = self._plans.get(number) or self._load(number)
            program = self._programs[plan.program]
            while program.undecided is not None:
                yield None
            scopes = program.open(plan, [*map(arrived, feeds)])
            feeds.clear()  # the scopes free each feed after its last reader
            main, is_quiet = scopes[MAIN], plan.may_overflow
            apply = _quiet(self._backend.apply) if is_quiet else self._backend.apply
            self.current = call, plan, scopes
            for step in watch.timed(call, plan.steps) if watch.logs else plan.steps:
                self.step = step
                if stepwise:
                    yield step
                if type(step) is Run:
                    if not self._is_up_to_date:
                        yield step
                    self._is_up_to_date = False
                    if call in aborted:
                        return
                    segment = self._modules[step.code].segments[step.segment]
                    (_quiet(segment) if is_quiet else segment)(scopes[step.microbatch], main)
                elif type(step) is Send:
                    self._send(call, step, scopes[step.microbatch])
                elif type(step) is Wait:
                    while (call, step.event) not in events:
                        if call in aborted:
                            return
                        yield None
                    scope, values = scopes[step.microbatch], events.pop((call, step.event))
                    for name in reversed(step.names):
                        scope[name] = arrived(values.pop())
                elif type(step) is Apply:
                    apply(step, main)
            step = None
            if plan.replies:
                self._reply(call, None, [scopes[micro][name] for micro, name in plan.fetches])
            # Other programs' calls need not wait for the verdict on a commit that can be undone.
            goes_ahead = plan.purpose is Purpose.CALL and plan.commit
            while plan.commit and not goes_ahead and (call, VERDICT) not in events:
                if call in aborted:
                    return
                self.step = _VERDICT
                yield None
            voted = True
            if goes_ahead:
                program.commit_ahead(call, plan)
            for step in watch.timed(call, plan.commit) if watch.logs else plan.commit:
                self.step = step
                yield step
                apply(step, main, *events.get((call, VERDICT), ()))
        except GeneratorExit:
            raise
        except BaseException as error:  # an op's sys.exit() must not end the device
            if voted and plan:
                self._programs[plan.program].damage = Failure.of(error)
            else:
                self._fail(call, error, step)
        finally:
            self.step = None
            if plan is not None and plan.program in self._programs:
                self._end(call, plan, self._programs[plan.program])
            self._finish(call)

    def _end(self, call: int, plan: Plan, program: ProgramScope) -> None:
        program.sweep(plan)
        if program.undecided == call:
            if call in self._aborted or (call, VERDICT) in self._events:
                program.decide(call not in self._aborted)
            else:
                self._ahead[call] = program

    def _load(self, number: int) -> Plan:
        """Unpickle a plan and its code only now, so that a failure has a call to belong to."""
        plan: Plan = opened(self._installed[number])
        buffer = self._channel.buffer
        for code in {step.code for step in plan.steps if type(step) is Run} - self._modules.keys():
            self._modules[code] = Module(opened(self._installed[code]), self._backend, buffer)
            del self._installed[code]
        self._plans[number] = plan
        return plan

    def _send(self, call: int, step: Send, scope: Variables) -> None:
        values = [*map(scope.__getitem__ if step.keep else scope.pop, step.names)]
        rank = step.to.rank
        if rank == self._rank:
            self._events[call, step.event] = values
        else:
            self._channel.send(rank, wire.EVENT, call, step.event, self._backend.to_host(values))

    def _reply(self, call: int, tag: Any, values: list[Any]) -> None:
        self._channel.send(DRIVER.rank, wire.REPLY, call, tag, self._backend.to_host(values))

    def _fail(self, call: int, error: BaseException, step: object = None) -> None:
        microbatch = getattr(step, "microbatch", MAIN)
        stack = traceback.walk_tb(error.__traceback__)
        origin = self._modules[step.code].blame(stack) if isinstance(step, Run) else None
        origin = origin or getattr(error, ORIGIN, None)
        failure = Failure.of(error, None if microbatch == MAIN else microbatch, origin)
        failure = error.failure if isinstance(error, Damaged) else failure
        self._channel.send(DRIVER.rank, wire.FAILED, call, tuple(failure))

    def _finish(self, call: int) -> None:
        """Drop the messages of this call, and of earlier ones that never reached us."""
        self.finished = call
        if self._aborted:
            self._aborted -= {number for number in self._aborted if number <= call}
        if self._events:
            for key in [key for key in self._events if key[0] <= call]:
                del self._events[key]

    def _manage(self, command: Message) -> None:
        if command.kind == wire.INSTALL:
            number, search_path = command.tag
            # An op may refer to any module that the driver can import.
            sys.path.extend(folder for folder in search_path if folder not in sys.path)
            self._installed[number] = command.values[0]
        elif command.kind == wire.FORGET:
            self._stopwatch.remember(self._modules)
            for table in (self._installed, self._plans, self._modules, self._stopwatch.logs):
                table.pop(command.tag, None)
            if command.tag in self._programs:
                self._programs.pop(command.tag).clear()
                self._backend.release_memory()
        elif command.kind == wire.WRITE:
            self._write(command)
        elif command.kind == wire.BRANCH:
            branch, parent = command.tag
            self._programs[branch].branch_from(self._programs[parent])
        elif command.kind == wire.PROFILE:
            self._stopwatch.start(command.tag)
        else:
            try:
                self._answer(command)
            except Exception as error:
                self._fail(command.call, error)
            self._finish(command.call)

    def _write(self, command: Message) -> None:
        program, name = command.tag
        try:
            value = self._backend.arrived(command.values[0])
            self._programs[program].scope[name] = copied(value) if self._backend.on_host else value
        except Exception as error:
            self._programs[program].damage = Failure.of(error)

    def _answer(self, command: Message) -> None:
        if command.kind == wire.READ:
            program, names = command.tag
            self._programs[program].check()
            self._reply(command.call, None, [self._programs[program].scope[n] for n in names])
            return
        if command.kind == wire.PING:
            self._reply(command.call, None, [])
            return
        if command.kind == wire.LAPS:
            self._reply(command.call, None, [self._stopwatch.stop(command.tag, self._modules)])
            return
        layout, values = [], []
        for main in (self._programs[number].scope for number in sorted(self._programs)):
            layout.append([list(scope.variables) for scope in (main, *main.kids)])
            values += [v for scope in (main, *main.kids) for v in scope.variables.values()]
        self._reply(command.call, layout, [*map(_sendable, self._backend.to_host(values))])


def _quiet(function: Callable[..., None]) -> Callable[..., None]:
    return np.errstate(over="ignore", invalid="ignore")(function)


def _sendable(value: Any) -> Any:
    """An op's instance may hold a lock or a file; its description is better than nothing."""
    if type(value) is np.ndarray and value.dtype in wire.DTYPE_NUMBERS:
        return value
    try:
        return wire.pickled(value)
    except Exception:
        return repr(value)
