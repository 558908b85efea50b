"""Ctrl-C, and the other signals whose handlers raise, held back while bookkeeping is half done.

Within `Held` they strike only where that is safe: at `check`, in `interruptible`, and at the end.
Only the main thread is ever interrupted, so on the others all three do nothing.
"""

import _signal  # `signal` wraps each call in enum conversions that cost microseconds
import threading
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = [getattr(_signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, n)]


class _Hold:
    """The main thread's. A thread-local would cost more than all else here."""

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident
        self.handlers: dict[int, Any] = {}  # the program's own, while ours stands in for them
        self.pending: list[int] = []
        self.is_lifted = False
        self.struck: BaseException | None = None  # raised in `interruptible`, and perhaps caught


_hold = _Hold()


def _on_signal(number: int, frame: FrameType | None) -> None:
    if not _hold.is_lifted:
        _hold.pending.append(number)
        return
    _hold.is_lifted = False
    try:
        _hold.handlers[number](number, frame)
    except BaseException as error:
        _hold.struck = error
        raise
    _hold.is_lifted = True


class Held:
    __slots__ = ("_was_lifted",)  # None for the outermost

    def __enter__(self) -> None:
        if get_ident() != _hold.thread:
            return
        handlers = _hold.handlers
        if handlers:
            self._was_lifted: bool | None = _hold.is_lifted
            _hold.is_lifted = False
            return
        self._was_lifted = None
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    handlers[number] = handler
                    _signal.signal(number, _on_signal)
        except BaseException:  # from a handler that was not held yet
            _restore(handlers)
            raise

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if get_ident() != _hold.thread:
            return
        if self._was_lifted is not None:
            _hold.is_lifted = self._was_lifted
            return
        _restore(_hold.handlers)
        if _hold.pending or _hold.struck:
            _hold.struck = None if _hold.struck is error else _hold.struck
            check()


def _restore(handlers: dict[int, Any]) -> None:
    try:
        for number in handlers:
            _signal.signal(number, handlers[number])
        handlers.clear()
    except BaseException:  # from a handler that was just put back
        _restore(handlers)
        raise


def check() -> None:
    if get_ident() != _hold.thread:
        return
    if _hold.struck is not None:
        struck, _hold.struck = _hold.struck, None
        raise struck
    while _hold.pending:
        number = _hold.pending.pop(0)
        handler = _hold.handlers.get(number) or _signal.getsignal(number)
        handler(number, None)


def interruptible(function: Callable[..., T], *args: Any) -> T:
    """Call code that may take long, and can be left at any point."""
    if not _hold.handlers or get_ident() != _hold.thread:
        return function(*args)
    try:
        _hold.is_lifted = True
        while _hold.pending:
            _on_signal(_hold.pending.pop(0), None)
        return function(*args)
    finally:
        _hold.is_lifted = False
