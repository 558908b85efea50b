"""Finding the user's line behind an op or an error."""

import linecache
import sys
from types import FrameType
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": {source}" if source else "")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in ("oarlock", "numpy", "scipy", "contextlib")


def user_line() -> Line:
    """The innermost line on the stack that is the user's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def call_site(outermost: FrameType | None) -> tuple[int, ...]:
    """The numbers of the user's lines on the stack, out to that frame."""
    numbers, frame = [], sys._getframe(1)
    while frame is not outermost and frame.f_back is not None:
        if is_users(frame):
            numbers.append(frame.f_lineno)
        frame = frame.f_back
    return tuple(numbers)
