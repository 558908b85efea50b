"""Writes in place and views. A write makes a stand-in stand for a new version."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from oarlock.devices.base.errors import TraceError
from oarlock.graph.tracing.advice import refusal_of_a_write
from oarlock.handles.ir.op_handle import SubScope
from oarlock.handles.ir.spec import StandIn
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Full

if TYPE_CHECKING:
    from oarlock.graph.tracing.recorder import Recorder

_NO_BASE: tuple[Any, Any] = (None, None)


@dataclass(slots=True)
class _Memory:
    """What an array shares with its views."""

    is_array: bool  # even with no axes, where NumPy's results are mostly scalars
    scope: SubScope | None  # in which it was made
    writes: int = 0
    # A plain array that is the same memory in the plain call, and its contents as they were taken.
    plain: Any = None
    contents: Any = None

    def part_from_plain(self) -> None:
        """Before a write, which whoever else holds that array would miss."""
        if self.plain is not None and (
            sys.getrefcount(self.plain) > 2 or self.plain.base is not None
        ):
            raise refusal_of_a_write(self.plain)
        self.plain = None


@dataclass(frozen=True, slots=True)
class Rearranged:
    """In place of an index, for a view that has all the elements of its base."""

    apply: Callable[[Any], Any]
    undo: Callable[[Any], Any]


class Versioned(StandIn):
    __slots__ = ("_base", "_handle", "_memory", "_recorder", "_seen", "is_contiguous")

    def __init__(self, recorder: "Recorder", var: VarHandle) -> None:
        self._recorder = recorder
        self._handle = var
        is_array = isinstance(var.producer, Full) or var.source is Source.PARAMETER
        self._memory = _Memory(is_array, recorder.scope)
        self._seen = 0  # how many of the memory's writes `_handle` reflects
        self._base: tuple[Any, Any] | None = None  # if this is base[key]
        self.is_contiguous = False  # for certain, in the plain call, so that a reshape is a view

    @property
    def handle(self) -> VarHandle:
        memory = self._memory
        if memory.plain is not None and memory.plain.tobytes() != memory.contents.tobytes():
            raise refusal_of_a_write(memory.plain)
        if self._seen != self._memory.writes:
            if self._base is None:
                raise TraceError(
                    "this array may share memory with one that has since been written in place. "
                    "Index the array again after the write, or take a .copy() to keep the two apart"
                )
            base, key = self._base
            view = key.apply(base) if type(key) is Rearranged else operator.getitem(base, key)
            view = view if view.ndim == self.spec.ndim else view.reshape(self.spec.shape)
            self._handle, self._seen = view.handle, self._memory.writes
        return self._handle

    def as_view_of(self, base: "Versioned", key: Any = None) -> Self:
        """Note that NumPy may give a view here. With the `key` that made it, writes go through.

        A slice of a vector may have been given any shape.
        """
        if not base._is_scalar:
            self._memory, self._seen = base._memory, base._memory.writes
            self._base = None if key is None else (base, key)
        return self

    def as_alias_of(self, plain: Any) -> Self:
        """Note that this stands for a plain array. Neither would see a write to the other."""
        assert self._handle.producer is not None
        self._memory.plain, self._memory.contents = plain, self._handle.producer.inputs[0].value
        return self

    @property
    def _is_scalar(self) -> bool:
        spec = self.spec
        return not spec.ndim and (spec.weak or not (self._base or self._memory.is_array))

    def is_view_of(self, base: "Versioned", key: Any) -> bool:
        own_base, own = self._base or _NO_BASE
        if own_base is not base or type(own) is Rearranged or len(own) != len(key):
            return False
        pairs = ((a, b) for a, b in zip(own, key, strict=True) if a is not b)
        return all(not any(hasattr(x, "ndim") for x in (a, b)) and a == b for a, b in pairs)

    def overwrite(self, new: Any) -> None:
        self._recorder.check_writable(self._memory.scope)
        old, self._handle = self.handle, new.handle
        self._memory.part_from_plain()
        self._recorder.graph.name_version(self._handle, old.name, old.version + 1)
        base, key = self._base or _NO_BASE
        if base is None:
            self._memory.writes += 1
        elif type(key) is Rearranged:
            base.overwrite(key.undo(new))
        else:
            base[key] = new.ravel() if base.ndim == 1 and [*map(type, key)] == [slice] else new
        self._seen = self._memory.writes
