"""A body is traced once, so what it changes in Python would change once, and not in each step."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.values import NUMBERS
from oarlock.graph.tracing.recorder import identical
from oarlock.handles.ir.spec import StandIn

_DEEPEST = 3  # containers within a variable


@contextmanager
def refusing_changes(body: Any) -> Iterator[None]:
    """To the arrays and numbers in the variables that it closes over. It may add to a list."""
    before = {
        name: value.copy() if type(value) is np.ndarray else value for name, value in _closed(body)
    }
    yield
    for name, value in _closed(body):
        old = before.get(name, value)
        is_traced = any(issubclass(type(x), StandIn) for x in (old, value))
        if old is not value and (is_traced or not identical(old, value)):
            raise TraceError(
                f"a loop's body changes {name}, which it closes over, but is traced only once. "
                "Put that in the loop's state"
            )


def _closed(body: Any) -> list[tuple[str, Any]]:
    cells, found = getattr(body, "__closure__", None) or (), list[tuple[str, Any]]()
    for name, cell in zip(body.__code__.co_freevars if cells else (), cells, strict=True):
        with suppress(ValueError):  # it has no value yet
            found += _values(name, cell.cell_contents, _DEEPEST)
    return found


def _values(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), (StandIn, np.generic, *NUMBERS)) or type(value) is np.ndarray:
        yield name, value
    elif depth and (parts := tree.parts(value)):
        for key, child in zip(*parts, strict=True):
            yield from _values(f"{name}[{key!r}]", child, depth - 1)
