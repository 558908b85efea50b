"""An exception's way from a device to the caller."""

import pickle
import traceback
from typing import Any, NamedTuple

from oarlock.devices.base.errors import FloatingPointOpError, OpError
from oarlock.devices.base.plan import Origin
from oarlock.devices.transport.wire import pickled


class Failure(NamedTuple):
    """Built-in types only, so that it arrives even if the exception itself cannot."""

    summary: str
    trace: str
    cause: bytes
    microbatch: int | None
    line: str | None

    @classmethod
    def of(
        cls, error: BaseException, microbatch: int | None = None, origin: Origin | None = None
    ) -> "Failure":
        summary = traceback.format_exception_only(error)[0].strip()
        summary = f"{origin.op} raised {summary}" if origin else summary
        trace = "".join(traceback.format_exception(error))
        cause = _surely_pickled(error) or _surely_pickled(_Copy(error))
        return cls(summary, trace, cause, microbatch, (origin and origin.line) or None)

    def error(self, device: str) -> OpError:
        try:
            cause: BaseException = pickle.loads(self.cause)
        except Exception:
            cause = RuntimeError(self.summary)
        cause.add_note(f"On {device}:\n{self.trace.rstrip()}")
        kind = FloatingPointOpError if isinstance(cause, FloatingPointError) else OpError
        error = kind(self.summary, device, self.microbatch, self.line)
        error.__cause__ = cause
        return error


def _surely_pickled(value: object) -> bytes:
    """Empty unless it can be unpickled too."""
    try:
        data = pickled(value).data
        pickle.loads(data)
    except Exception:
        return b""
    return data


class _Copy:
    """Pickles as an exception of the same type, even one whose __init__ takes other arguments."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        def portable(value: object) -> object:
            return value if _surely_pickled(value) else repr(value)

        error = self._error
        attributes = {name: portable(value) for name, value in vars(error).items()}
        return _rebuilt, (type(error), tuple(map(portable, error.args)), attributes)


def _rebuilt(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
