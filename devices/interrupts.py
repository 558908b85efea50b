"""Ctrl-C, held back while the driver's bookkeeping is half done.

Within `Held` it strikes only where that is safe: at `check`, in `interruptible`, and at the end.
Only the main thread is ever interrupted, so on the others all three do nothing.
"""

import _signal  # `signal` wraps each call in enum conversions that cost microseconds
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class _Hold(threading.local):
    handler: Any = None  # the program's own, while `_on_interrupt` stands in for it
    is_lifted = False
    is_pending = False


_hold = _Hold()


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    if _hold.is_lifted:
        _hold.is_lifted = False
        _hold.handler(number, frame)
        _hold.is_lifted = True
    else:
        _hold.is_pending = True


class Held:
    __slots__ = ("_handler", "_was_lifted")

    def __enter__(self) -> None:
        self._handler = None
        if _hold.handler is not None:
            self._was_lifted, _hold.is_lifted = _hold.is_lifted, False
            return
        self._was_lifted = False
        if callable(_signal.getsignal(_signal.SIGINT)):
            try:
                self._handler = _hold.handler = _signal.signal(_signal.SIGINT, _on_interrupt)
            except ValueError:  # not the main thread
                return

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if self._handler is not None:
            _hold.handler = None
            _signal.signal(_signal.SIGINT, self._handler)
            if _hold.is_pending:
                _hold.is_pending = False
                if not isinstance(error, KeyboardInterrupt):
                    self._handler(_signal.SIGINT, None)
        elif self._was_lifted:
            check()
            _hold.is_lifted = True


def check() -> None:
    if _hold.is_pending:
        _hold.is_pending = False
        _hold.handler(_signal.SIGINT, None)


def interruptible(function: Callable[..., T], *args: Any) -> T:
    """Call the user's code, which may take long and can be left at any point."""
    if _hold.handler is None:
        return function(*args)
    try:
        check()
        _hold.is_lifted = True
        return function(*args)
    except KeyboardInterrupt:
        _hold.is_pending = True  # a simulated worker takes it for the op's failure
        raise
    finally:
        _hold.is_lifted = False
