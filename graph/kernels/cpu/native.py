"""Calling compiled code. Each module has one entry, and all entries have the same parameters."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oarlock.devices.backends.cpu import compiler
from oarlock.devices.base.values import Array
from oarlock.graph.kernels.cpu.function import Function
from oarlock.graph.kernels.kernel import built

_NAME = "kernel"
_TYPES = (*[ctypes.c_char_p] * 2, *[ctypes.c_int64] * 4)


class Entry(Function):
    """It is given some arrays, some sizes, and the rows and columns that are this thread's."""

    def __init__(self, lanes: int, arrays: int, sizes: int) -> None:
        super().__init__(lanes, len(_TYPES))
        self.addresses = self.arrays(self.parameters[0], arrays)
        self.sizes = self.fields(self.parameters[1], sizes)
        self.rows = self.parameters[2], self.parameters[3]
        self.columns = self.parameters[4], self.parameters[5]

    def module(self, *others: str) -> str:
        return "\n\n".join([self.text(_NAME, is_internal=False), *others])


class Native(NamedTuple):
    function: Callable[..., None]

    def __call__(self, arrays: Sequence[Array], sizes: bytes, *rows_and_columns: int) -> None:
        # Asking an array for its address takes a microsecond, so the code reads it by itself.
        self.function(packed(*map(id, arrays)), sizes, *rows_and_columns)


def packed(*sizes: int) -> bytes:
    return struct.pack(f"{len(sizes)}q", *sizes)


def native(source: Callable[[int], str | None]) -> Native | None:
    """From the text for so many lanes of float32. None if there is none, or it cannot be built."""

    def build() -> Native | None:
        text = source(compiler.host().lanes)
        return Native(compiler.compiled(text, _NAME, *_TYPES)) if text else None

    found: Native | None = built(build)
    return found
