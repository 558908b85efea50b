"""Timing each statement of generated code, for the user's line that it came from."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from oarlock.devices.base.plan import ORIGINS, Origin


class LineTimer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._clock, self._since = clock, 0.0
        self._origin: Origin | None = None  # of the statement that is running

    def timed(self, segment: Callable[..., None]) -> Callable[..., None]:
        def run(*scopes: Any) -> None:
            outer = sys.gettrace()  # a debugger's
            sys.settrace(self._enter)
            try:
                segment(*scopes)
            finally:
                sys.settrace(outer)
                self._turn_to(None)

        return run

    def _enter(self, frame: FrameType, *_: Any) -> Any:
        return self._step if ORIGINS in frame.f_globals else None

    def _step(self, frame: FrameType, event: str, _: Any) -> Any:
        origins: Mapping[int, Origin] = frame.f_globals[ORIGINS]
        # A body returns into the middle of its loop's statement, which the body's lines stand for.
        self._turn_to(origins.get(frame.f_lineno) if event == "line" else None)
        return self._step

    def _turn_to(self, origin: Origin | None) -> None:
        now = self._clock()
        if self._origin is not None:
            self.seconds[self._origin.line] += now - self._since
        self._origin, self._since = origin, now
