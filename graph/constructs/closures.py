"""A body is traced once, so what it changes in Python would change once, and not in each step."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.values import NUMBERS, is_generator
from oarlock.graph.tracing.watching.libraries import is_library
from oarlock.graph.tracing.watching.unrepeatable import is_iterator, state_of
from oarlock.handles.ir.spec import StandIn

_DEEPEST = 5  # functions, objects and containers, from the body on


@contextmanager
def refusing_changes(body: Any) -> Iterator[None]:
    """To the values that it closes over. It may add to a list, or fill a cache of constants."""
    before = {name: (x, _contents(x)) for name, x in _values("", body, _DEEPEST)}
    yield
    after = dict(_values("", body, _DEEPEST))
    for name, (old, contents) in before.items():
        if is_iterator(old) and name.isidentifier():
            raise TraceError(
                f"a loop's body closes over the iterator {name}, but is traced only once. Pass "
                "its items as an array"
            )
        new = after.get(name)
        if _contents(new) != contents and (old is not None or _is_traced(new)):
            advice = "Use ol.random" if is_generator(old) else "Put that in the loop's state"
            raise TraceError(
                f"a loop's body changes {name}, which it closes over, but is traced only once. "
                f"{advice}"
            )


def _is_traced(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def _contents(value: Any) -> Hashable:
    if value is None or _is_traced(value) or is_iterator(value):
        return id(value)
    if is_generator(value):
        return state_of(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hash(array.tobytes())


def _values(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    is_plain = issubclass(type(value), (np.generic, *NUMBERS)) or type(value) is np.ndarray
    if is_plain or value is None or _is_traced(value) or is_generator(value) or is_iterator(value):
        yield name, value
    elif depth:
        for inner, part in _parts(name, value):
            yield from _values(inner.lstrip("."), part, depth - 1)


def _parts(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if parts := tree.parts(value):
        return [(f"{name}[{key!r}]", child) for key, child in zip(*parts, strict=True)]
    attributes: dict[str, Any] = {}
    if kind is FunctionType:
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                attributes[variable] = cell.cell_contents
    elif kind is MethodType:
        attributes = {"self": value.__self__, "__func__": value.__func__}
    elif kind is partial:
        attributes = {"func": value.func, "args": value.args, **value.keywords}
    elif kind is SimpleNamespace or not is_library(kind.__module__):
        attributes = getattr(value, "__dict__", {})
    return [(f"{name}.{key}", part) for key, part in attributes.items()]
