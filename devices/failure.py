"""An exception's way from a device to the caller."""

import pickle
import traceback
from typing import NamedTuple

from oarlock.devices.channel import pickled
from oarlock.devices.errors import OpError


class Failure(NamedTuple):
    """Built-in types only, so that it arrives even if the exception itself cannot."""

    summary: str
    trace: str
    cause: bytes
    microbatch: int | None
    line: str | None

    @classmethod
    def of(
        cls, error: BaseException, microbatch: int | None = None, line: str | None = None
    ) -> "Failure":
        try:
            cause = pickled(error).data
        except Exception:
            cause = b""
        summary = traceback.format_exception_only(error)[0].strip()
        return cls(summary, "".join(traceback.format_exception(error)), cause, microbatch, line)

    def error(self, device: str) -> OpError:
        try:
            cause: BaseException = pickle.loads(self.cause)
        except Exception:
            cause = RuntimeError(self.summary)
        cause.add_note(f"On {device}:\n{self.trace.rstrip()}")
        error = OpError(self.summary, device, self.microbatch, self.line)
        error.__cause__ = cause
        return error
