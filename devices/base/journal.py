"""Changing parameters in place, with a journal by which a call that fails is undone."""

from collections.abc import Collection
from typing import Any

import numpy as np

from oarlock.devices.base.plan import Variables
from oarlock.devices.base.values import Array, array_module, copied

JOURNAL = "@journal"  # in a main scope: the name, index and old values of each write


def change_name(parameter: str) -> str:
    """Of a call's writes to it, as pairs of an index and the new values."""
    return f"{parameter}@change"


def first_name(parameter: str) -> str:
    """Of the value that it had before its first write, from which sessions start."""
    return f"{parameter}@first"


def take_ownership(
    names: Collection[str], lent: Collection[str], keeps_first: bool, main: Variables
) -> None:
    """Before a call that writes these, so that no other scope sees it."""
    for name in names:
        array = main[name]
        is_own = name in main and name not in lent
        if is_own and keeps_first and type(main) is dict and first_name(name) not in main:
            main[first_name(name)] = _compact_copy(array)
        if not is_own or (isinstance(array, np.ndarray) and not array.flags.writeable):
            main[name] = array.copy()


def _compact_copy(array: Array) -> Array:
    """A cache mostly starts as zeros, which take no memory this way."""
    xp = array_module(array)
    if xp.ascontiguousarray(array).reshape(-1).view(np.uint8).any():
        return array.copy()
    return xp.broadcast_to(xp.zeros((), array.dtype), array.shape)


def journaled(main: Variables, index: Any, name: str) -> Array:
    """The parameter, which may now be written at this index."""
    array = main[name]
    main.setdefault(JOURNAL, []).append((name, copied(index), copied(array[index])))
    return array


def note_change(main: Variables, value: Array, name: str) -> None:
    """`value` is what the parameter is to be once the call has succeeded."""
    indices = [...]
    if value is main[name]:
        indices = [index for written, index, _ in main.get(JOURNAL, ()) if written == name]
    array = array_module(main[name]).asarray(value)
    main[change_name(name)] = [(index, copied(array[index])) for index in indices]


def apply_changes(names: Collection[str], main: Variables, *_: float) -> None:
    for name in names:
        for index, values in main.pop(change_name(name)):
            journaled(main, index, name)[index] = values


def close_journal(main: Variables, commits: bool) -> None:
    entries = main.pop(JOURNAL, ())
    for name, index, old in () if commits else reversed(entries):
        if name in main:  # or it was only lent
            main[name][index] = old
