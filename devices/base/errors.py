"""Every error that Oarlock raises, and the checks of numbers that arguments share."""

import math
import operator
from numbers import Real
from typing import Any


class OarlockError(Exception):
    """The base of all Oarlock's errors."""


class BadValueError(OarlockError, ValueError):
    """An argument has the right type and a wrong value."""


class BadTypeError(OarlockError, TypeError):
    """An argument has a wrong type."""


class MixedDtypesError(BadValueError, TypeError):
    """Values that must agree in dtype do not. Callers look for it under either name."""


class TraceError(OarlockError):
    """A function cannot become a graph. `line` is the user's line, where it is known."""

    def __init__(self, problem: str, line: str | None = None) -> None:
        super().__init__(problem)
        self.line = line

    def __str__(self) -> str:
        return f"{self.args[0]}\n  at {self.line}" if self.line else str(self.args[0])


class TraceValueError(TraceError, ValueError, IndexError):
    """A wrong shape, axis or index, found before anything runs."""


class TraceTypeError(TraceError, TypeError):
    """A wrong dtype or argument type, found before anything runs."""


class ScheduleError(OarlockError, ValueError):
    """A schedule is incomplete, or its order is circular."""


class OpError(OarlockError):
    """An op raised on a device. Its exception is the `__cause__`; the program stays usable."""

    def __init__(
        self, problem: str, device: str, microbatch: int | None = None, line: str | None = None
    ) -> None:
        super().__init__(problem, device, microbatch, line)
        self.device = device
        self.microbatch = microbatch
        self.line = line

    def __str__(self) -> str:
        microbatch = "" if self.microbatch is None else f", micro-batch {self.microbatch}"
        line = f"\n  at {self.line}" if self.line else ""
        return f"on {self.device}{microbatch}: {self.args[0]}{line}"


class FloatingPointOpError(OpError, FloatingPointError):
    """What an `np.errstate` asked for."""


class DeviceLostError(OarlockError):
    """A device's process is gone, and with it all that it held."""

    def __init__(self, device: str, reason: str) -> None:
        super().__init__(device, reason)
        self.device = device

    def __str__(self) -> str:
        return f"device {self.device} is lost: {self.args[1]}"


class NoRoomError(OarlockError):
    """Lost devices cannot be replaced."""

    def __init__(self, problem: str, ranks: frozenset[int] = frozenset()) -> None:
        super().__init__(problem)
        self.ranks = ranks


class StuckError(OarlockError, TimeoutError):
    """A call has passed its deadline. `devices` says what each was doing or waiting for."""

    def __init__(self, problem: str, devices: dict[str, str]) -> None:
        super().__init__(problem)
        self.devices = devices

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], self.devices)

    def __str__(self) -> str:
        lines = (f"\n  {device} {doing}" for device, doing in self.devices.items())
        return f"{self.args[0]}:{''.join(lines)}"


class CheckpointError(OarlockError):
    """A checkpoint cannot be saved or loaded. `path` is the file or folder at fault."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path}: {self.args[1]}"


class NotFiniteError(OarlockError, FloatingPointError):
    """Training has stopped, since its steps are skipped one after another."""


class RaceError(OarlockError):
    """The simulator has found two ops that conflict, and that nothing keeps in order."""

    def __str__(self) -> str:
        return f"a race, {self.args[0]}"


class DeadlockError(OarlockError):
    """Simulated devices wait for each other."""

    def __str__(self) -> str:
        return f"a deadlock, {self.args[0]}"


def whole_number(name: str, value: Any, least: int) -> int:
    """Check an argument that counts or numbers something."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TraceError:
        raise
    except TypeError:
        number = None
    if number is None:
        raise BadTypeError(f"{name} must be an integer, not {value!r}")
    if number < least:
        raise BadValueError(f"{name} must be at least {least}, not {number}")
    return number


def real_number(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real):
        raise BadTypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= (number := as_float(value)) < below:
        raise BadValueError(f"{name} must be at least 0 and below {below}, not {value!r}")
    return number


def as_float(value: Real) -> float:
    """An integer that is too large for a float is infinite."""
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf
