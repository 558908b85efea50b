"""The worker: one device's scopes, and the loop that follows its plans.

It never waits itself. `serve` yields to a shell, the Ray actor or the simulator, which passes what
arrives to `accept`.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from oarlock.devices import channel as wire
from oarlock.devices.backend import Backend
from oarlock.devices.channel import Channel, Message, opened
from oarlock.devices.errors import OarlockError
from oarlock.devices.failure import Failure
from oarlock.devices.interrupts import interruptible
from oarlock.devices.place import DRIVER, Place
from oarlock.devices.plan import MAIN, Apply, Code, Module, Plan, Run, Send, Variables, Wait
from oarlock.devices.scope import Scope
from oarlock.devices.values import copied

# What `serve` yields: the work that it is about to do, or None when it has to wait for a message.
Pause = Run | Apply | None

_VERDICT = "verdict"  # the event that a commit records


class _AbortedError(Exception):
    """The driver has given up the running call."""


class Worker:
    def __init__(self, place: Place, channel: Channel, backend: Backend) -> None:
        self._place = place
        self._channel = channel
        self._backend = backend
        self._scopes: defaultdict[int, Scope] = defaultdict(Scope)  # by program
        self._damage: dict[int, Failure] = {}  # programs whose scope can no longer be trusted
        self._installed: dict[int, Any] = {}  # plans and modules, pickled until first used
        self._commands: deque[Message] = deque()
        self._events: defaultdict[int, dict[str, list[Any]]] = defaultdict(dict)  # by call
        self._aborted: set[int] = set()
        self._finished = 0  # calls are numbered in the order in which every device takes them

    def accept(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.kind < wire.COMMIT:
                self._commands.append(message)
            elif message.call <= self._finished:
                continue  # left over from a call that failed
            elif message.kind == wire.ABORT:
                self._aborted.add(message.call)
            else:
                event = _VERDICT if message.kind == wire.COMMIT else message.tag
                self._events[message.call][event] = message.values

    def serve(self) -> Iterator[Pause]:
        """Carry out the driver's commands in order, until it says stop."""
        while True:
            while not self._commands:
                yield None
            kind = self._commands[0].kind
            if kind == wire.STOP:
                self._scopes.clear()
                return
            if kind == wire.CALL:
                yield from self._call(self._commands.popleft())
            else:
                self._manage(self._commands.popleft())

    def _call(self, command: Message) -> Iterator[Pause]:
        call, plan, step = command.call, None, None
        voted = False
        try:
            plan = self._load(command.tag)
            scopes = self._open_scopes(plan, command.values)
            command.values.clear()  # the scopes free each feed after its last reader
            main = scopes[MAIN]
            for step in plan.steps:
                if type(step) is Run:
                    yield step
                    if call in self._aborted:
                        raise _AbortedError
                    segment = self._load(step.code).names[step.segment]
                    interruptible(segment, scopes[step.microbatch], main)
                elif type(step) is Send:
                    self._send(call, step, scopes[step.microbatch])
                elif type(step) is Wait:
                    yield from self._wait(call, step, scopes[step.microbatch])
                elif type(step) is Apply:
                    step.task(main)
            step = None
            if plan.replies:
                self._reply(call, None, [scopes[micro][name] for micro, name in plan.fetches])
            if plan.commit:
                numbers = yield from self._event(call, _VERDICT)
                voted = True
                for step in plan.commit:
                    yield step
                    step.task(main, *numbers)
        except _AbortedError:
            pass
        except GeneratorExit:
            raise
        except BaseException as error:  # an op's sys.exit() must not end the device
            if voted and plan:
                self._damage[plan.program] = Failure.of(error)
            else:
                self._fail(call, error, step)
        finally:
            self._finish(call, plan)

    def _load(self, number: int) -> Any:
        item = self._installed[number]
        if type(item) is wire.Pickled:
            item = opened(item)
            if isinstance(item, Code):
                buffer = self._channel.buffer if self._backend.on_host else lambda *_: None
                item = Module(item, self._backend, buffer)
            self._installed[number] = item
        return item

    def _scope(self, program: int) -> Scope:
        if program in self._damage:
            raise OarlockError(
                "this program's state is incomplete, so build it anew. An earlier upload or update "
                f"failed:\n{self._damage[program].trace}"
            )
        return self._scopes[program]

    def _open_scopes(self, plan: Plan, feeds: list[Any]) -> list[Variables]:
        """The variables of each micro scope, with the feeds in them, and then the main scope's."""
        main = self._scope(plan.program)
        if len(main.kids) != plan.microbatches:
            main.kids.clear()
            for _ in range(plan.microbatches):
                main.new_scope()
        scopes = [kid.variables for kid in main.kids]
        scopes.append(main.variables)
        for slots, feed in zip(plan.feeds, feeds, strict=True):
            value = self._backend.to_device(opened(feed))
            for microbatch, name in slots:
                scopes[microbatch][name] = value
        return scopes

    def _send(self, call: int, step: Send, scope: Variables) -> None:
        take = scope.__getitem__ if step.keep else scope.pop
        values = [take(name) for name in step.names]
        if step.to == self._place:
            self._events[call][step.event] = values
        else:
            values = self._backend.to_host(values)
            self._channel.send(step.to.rank, wire.EVENT, call, step.event, values)

    def _wait(self, call: int, step: Wait, scope: Variables) -> Iterator[None]:
        values = yield from self._event(call, step.event)
        for name, value in zip(step.names, values, strict=True):
            scope[name] = self._backend.to_device(opened(value))

    def _event(self, call: int, event: str) -> Generator[None, None, list[Any]]:
        events = self._events[call]
        while event not in events:
            if call in self._aborted:
                raise _AbortedError
            yield None
        return events.pop(event)

    def _reply(self, call: int, tag: Any, values: list[Any]) -> None:
        self._channel.send(DRIVER.rank, wire.REPLY, call, tag, self._backend.to_host(values))

    def _fail(self, call: int, error: BaseException, step: object = None) -> None:
        microbatch = getattr(step, "microbatch", MAIN)
        module = self._installed.get(step.code) if isinstance(step, Run) else None
        line = module.blame(error) if isinstance(module, Module) else None
        failure = Failure.of(error, None if microbatch == MAIN else microbatch, line)
        self._channel.send(DRIVER.rank, wire.FAILED, call, tuple(failure))

    def _finish(self, call: int, plan: Plan | None) -> None:
        """Drop what the call left behind, whether or not it succeeded."""
        self._finished = call
        self._aborted.discard(call)
        self._events.pop(call, None)
        if self._aborted or self._events:  # of calls whose command could not be sent to us
            self._aborted = {later for later in self._aborted if later > call}
            for earlier in [number for number in self._events if number < call]:
                del self._events[earlier]
        if plan is not None and plan.program in self._scopes:
            main = self._scopes[plan.program]
            for kid in main.kids:
                kid.variables.clear()
            for name in plan.temporaries:
                main.variables.pop(name, None)

    def _manage(self, command: Message) -> None:
        if command.kind == wire.INSTALL:
            number, search_path = command.tag
            # An op may refer to any module that the driver can import.
            sys.path.extend(folder for folder in search_path if folder not in sys.path)
            self._installed[number] = command.values[0]
        elif command.kind == wire.FORGET:
            for table in (self._installed, self._scopes, self._damage):
                table.pop(command.tag, None)
        elif command.kind == wire.WRITE:
            self._write(command)
        else:
            try:
                self._answer(command)
            except Exception as error:
                self._fail(command.call, error)
            self._finish(command.call, None)

    def _write(self, command: Message) -> None:
        program, name = command.tag
        own = copied if self._backend.on_host else self._backend.to_device
        try:
            self._scopes[program][name] = own(opened(command.values[0]))
        except Exception as error:
            self._damage[program] = Failure.of(error)

    def _answer(self, command: Message) -> None:
        if command.kind == wire.READ:
            program, names = command.tag
            self._reply(command.call, None, [self._scope(program)[name] for name in names])
            return
        layout, values = [], []
        for _, main in sorted(self._scopes.items()):
            layout.append([list(scope.variables) for scope in (main, *main.kids)])
            values += [v for scope in (main, *main.kids) for v in scope.variables.values()]
        self._reply(command.call, layout, [*map(_sendable, self._backend.to_host(values))])


def _sendable(value: Any) -> Any:
    """An op's instance may hold a lock or a file; its description is better than nothing."""
    if wire.is_numeric(value):
        return value
    try:
        return wire.pickled(value)
    except Exception:
        return repr(value)
