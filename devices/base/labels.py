"""The labels of pandas' tables. pandas lines values up by them, and an array has none."""

import itertools
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from oarlock.devices.base.errors import BadValueError

Axes = Sequence[Any]  # one table's labels: of its rows, and of its columns unless it is a Series

_noted: ContextVar[list[Axes] | None] = ContextVar("noted", default=None)


def labels_of(values: Iterable[Any]) -> list[Axes]:
    """Of the tables among them."""
    if (pandas := sys.modules.get("pandas")) is None or not hasattr(pandas, "Series"):
        return []
    kinds = pandas.DataFrame, pandas.Series
    return [value.axes for value in values if isinstance(value, kinds)]


def names_in(tables: Iterable[Axes]) -> Hashable:
    """The labels that name fields, and so are not expected to change from batch to batch."""
    return tuple([tuple(axes[-1]) for axes in tables if axes[1:] or axes[0].dtype.kind == "O"])


def note_labels(value: Any) -> None:
    if (noted := _noted.get()) is not None:
        noted += labels_of([value])


class ProgramLabels:
    """Those of a program's parameters, and of the constants that its function last read."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._parameters, self._constants = labels_of(parameters), list[Axes]()

    @contextmanager
    def checked_with(self, arguments: Sequence[Axes]) -> Iterator[None]:
        """Around what may trace the function."""
        noted: list[Axes] = []
        token = _noted.set(noted)
        try:
            yield
        finally:
            _noted.reset(token)
        self._constants = noted or self._constants
        given = [*arguments, *self._parameters]
        check_labels(given)
        _check_pairs(itertools.product(given, self._constants))
        # The function may well take some columns out of a constant.
        pairs = itertools.combinations(self._constants, 2)
        _check_pairs((a, b) for a, b in pairs if len(a[-1]) == len(b[-1]))


def check_labels(tables: Sequence[Axes]) -> None:
    _check_pairs(itertools.combinations(tables, 2))


def _check_pairs(pairs: Iterable[tuple[Axes, Axes]]) -> None:
    for a, b in pairs:
        for x, y in _disagreements(a, b):
            first, second = (f"{list(z[:6])}{' and so on' * (len(z) > 6)}" for z in (x, y))
            raise BadValueError(
                f"the labels of two tables disagree: {first} against {second}. pandas would line "
                "them up by label, and arrays go by position. Give both the same labels in the "
                "same order, or pass .to_numpy() if positions are meant"
            )


def _disagreements(a: Axes, b: Axes) -> Iterator[tuple[Any, Any]]:
    if (
        len(a) == len(b) == 1
        and len(a[0]) == len(b[0])
        and a[0].dtype.kind == b[0].dtype.kind == "O"
    ):
        a, b = [a[0][:0], *a], [b[0][:0], *b]  # each is a record, whose labels are as columns
    if len(a) == len(b) == 2:
        may_meet = len(a[1]) == len(b[1]) or not set(a[1]).isdisjoint(b[1])
        if may_meet and not a[1].equals(b[1]):
            yield a[1], b[1]
        if len(a[0]) == len(b[0]) and _is_clash(a[0], b[0]):
            yield a[0], b[0]
    # A Series may be meant for either axis, and in a product one's columns meet the other's rows.
    alike = [(x, y) for x, y in itertools.product(a, b) if len(x) == len(y) > 0]
    if not any(x.equals(y) for x, y in alike):
        yield from (pair for pair in alike if _is_clash(*pair))


def _is_clash(x: Any, y: Any) -> bool:
    """Axes with no label in common are taken to be as long as each other by chance."""
    return not x.equals(y) and not set(x).isdisjoint(y)
