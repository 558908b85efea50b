"""Which plain arrays of a function must be stand-ins, learned from the traces that fail.

The first trace runs the function as it is. If that wants a stand-in's contents, the next has probes
in the user's code, which see each callee, each indexed container and each new array. A write of a
traced value into a plain array ends that trace too, and in the next the array is a stand-in from
the expression that made it. So no other array changes, and Python can still read them all.
"""

import operator
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from oarlock.graph.tracing.advice import ContentsError
from oarlock.graph.tracing.lifting import plain
from oarlock.graph.tracing.lifting.probes import IS_SUPPORTED, Role
from oarlock.graph.tracing.lifting.swaps import add_probes, release_probes
from oarlock.handles.ir.bind import tracer
from oarlock.handles.ir.line import call_site

_current: ContextVar["Lifter | None"] = ContextVar("lifter", default=None)


@dataclass(frozen=True)
class _Probe:
    role: Role
    offset: int

    def __getitem__(self, value: Any) -> Any:
        lifter = _current.get()
        return value if lifter is None or tracer.get() is None else lifter.seen(self, value)


class Lifter:
    def __init__(self, functions: Sequence[FunctionType]) -> None:
        self.is_on = False
        self._functions = functions  # the user's, and more as the trace reaches them
        self._written: dict[Hashable, ContentsError] = {}  # by the site that makes the array
        # Of the last attempt:
        self._probed = 0  # functions
        self._sites: dict[int, tuple[weakref.ref[Any], Hashable]] = {}  # by the array's id
        self._replaced: list[tuple[weakref.ref[Any], Hashable]] = []

    @property
    def can_start(self) -> bool:
        return IS_SUPPORTED and not self.is_on

    def learns_from(self, error: BaseException) -> bool:
        """Whether another trace may get further."""
        if not isinstance(error, ContentsError) or not IS_SUPPORTED:
            return False
        is_new, self.is_on = not self.is_on or self._probed < len(self._functions), True
        site = None if error.target is None else self._site_of(_owner(error.target))
        if site is not None and site not in self._written:
            self._written[site], error.target = error, None
            return True
        return is_new

    @contextmanager
    def lifting(self) -> Iterator[None]:
        self._probed, self._sites, self._replaced = 0, {}, []
        token = _current.set(self if self.is_on else None)
        try:
            self.probe_new_functions()
            yield
            self._refuse_other_holders()
        finally:
            _current.reset(token)
            for function in self._functions[: self._probed]:
                release_probes(function)

    def probe_new_functions(self) -> None:
        for function in self._functions[self._probed :] if self.is_on else ():
            add_probes(function, _Probe)
            self._probed += 1

    def seen(self, probe: _Probe, value: Any) -> Any:
        """What the user's code gets in the place of `value`."""
        self._refuse_other_holders()
        if probe.role == "container":
            return plain.container(value)
        if probe.role == "callee":
            is_lifted = plain.is_maker(value) and _site(probe) in self._written
            return plain.maker(value) if is_lifted else plain.callee(value)
        if type(value) is not tuple:
            return self._result(value, probe, 0)
        items = [self._result(item, probe, number) for number, item in enumerate(value)]
        return value if all(map(operator.is_, items, value)) else (*items,)

    def _result(self, value: Any, probe: _Probe, number: int) -> Any:
        if type(value) is not np.ndarray or self._site_of(owner := _owner(value)) is not None:
            return value
        if not owner.flags.owndata:  # such as a file's, or a tensor's
            return value
        made = weakref.ref(owner), _site(probe, number)
        if made[1] in self._written:
            self._replaced.append(made)
            return plain.stand_in(value)
        self._sites[id(owner)] = made
        return value

    def _site_of(self, array: Any) -> Hashable:
        held, site = self._sites.get(id(array), (lambda: None, None))
        return site if held() is array else None

    def _refuse_other_holders(self) -> None:
        """An array that a stand-in has replaced must be gone, or someone would miss the writes."""
        while self._replaced:
            held, site = self._replaced[-1]
            if held() is not None:
                raise self._written[site]
            self._replaced.pop()


def lifted(function: Any) -> Any:
    """For a function that we call, as a probe would give it to the user's code."""
    return function if _current.get() is None else plain.callee(function)


def _site(probe: _Probe, number: int = 0) -> Hashable:
    """Of an expression's array, or of one in its tuple."""
    return probe.offset, number, call_site(None)


def _owner(array: Any) -> Any:
    """Of its memory."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array
