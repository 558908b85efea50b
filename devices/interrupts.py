"""Ctrl-C, held back while the driver's bookkeeping is half done."""

import _signal  # `signal` wraps each call in enum conversions that cost microseconds
from types import FrameType
from typing import Any


class HeldInterrupt:
    """Within this block Ctrl-C only sets `pending`; it strikes when the block ends."""

    __slots__ = ("_handler", "pending")

    def __init__(self, hold: bool = True) -> None:
        self.pending = False
        self._handler: Any = _signal.getsignal(_signal.SIGINT) if hold else None

    def __enter__(self) -> "HeldInterrupt":
        try:
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._note)
        except ValueError:  # not the main thread, so never interrupted
            self._handler = None
        return self

    def _note(self, _number: int, _frame: FrameType | None) -> None:
        self.pending = True

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self.pending:
                self._handler(_signal.SIGINT, None)
