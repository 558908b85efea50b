"""A function op that changes what it closes over, as an instance whose state that is."""

import dis
import functools
import io
import itertools
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.transport.wire import Pickled, opened, pickled

_LIBRARIES = {*sys.stdlib_module_names, "oarlock"}
_LOCKS = type(threading.Lock()), type(threading.RLock())
_CLOSED = type, dict, list, set, tuple
_ADDING = {"add", "append", "appendleft", "extend", "insert", "put", "update", "write"}


class Closure:
    """Its state is each value that differs from the one in the function as it was sent."""

    def __init__(self, sent: Pickled) -> None:
        self.sent, self._function = sent, opened(sent)
        slots = [*_slots(self._function, "", set())]
        self._as_sent = {x.path: digest(x.value) for x in slots if not _is_open(x.value)}
        self._open = {x.path: type(x.value) for x in slots if _is_open(x.value)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {
            x.path: x.value
            for x in _slots(self._function, "", set(), self._open)
            if self._open.get(x.path) is not type(x.value)
            and ((now := digest(x.value)) is None or now != self._as_sent.get(x.path))
        }

    def memories(self) -> list[str]:
        """The names in its state, but for logs, which its code only ever adds to."""
        if not (names := [path.rpartition(".")[2] for path in self.state_dict()]):
            return []
        holders = [self._function, *(x.value for x in _slots(self._function, "", set()))]
        kinds = (kind for own in filter(_is_open, holders) for kind in type(own).__mro__)
        methods = (x for kind in kinds for x in vars(kind).values())
        codes = (x.__code__ for x in (*holders, *methods) if isinstance(x, FunctionType))
        uses = {use for code in codes for use in _uses(code)}
        return [name for name in names if (name, False) in uses or (name, True) not in uses]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        holders = {x.path: x.value for x in _slots(self._function, "", set(), self._open)}
        holders[""] = self._function
        for path, value in state.items():
            within, _, name = path.rpartition(".")
            if within not in holders:
                raise BadValueError(f"the op's saved state has {path}, which its function lacks")
            _assign(holders[within], name, value)

    def followed_by(self, sent: Pickled) -> "Closure":
        """For a later trace. A value that the driver has changed since replaces the device's."""
        new, state = Closure(sent), self.state_dict()
        new.load_state_dict(
            {p: x for p, x in state.items() if new._as_sent.get(p) == self._as_sent.get(p)}
        )
        return new

    def __deepcopy__(self, _memo: object) -> "Closure":
        copy: Closure = opened(pickled(self))  # `deepcopy` would share the function's cells
        return copy


class _Slot(NamedTuple):
    path: str
    value: Any


def _slots(
    holder: Any, root: str, seen: set[int], within: Mapping[str, type] | None = None
) -> Iterator[_Slot]:
    """All that it leads to through functions and objects, or only through those of `within`."""
    seen.add(id(holder))
    for name, value in _parts(holder).items():
        path = f"{root}.{name}" if root else name
        yield _Slot(path, value)
        goes_in = _is_open(value) if within is None else within.get(path) is type(value)
        if goes_in and id(value) not in seen:
            yield from _slots(value, path, seen, within)


def _uses(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each name that it loads, and whether that is to add to the value or to assign an item."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, (step, then) in enumerate(itertools.pairwise(steps)):
        if isinstance(step.argval, CodeType):
            yield from _uses(step.argval)
        elif step.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR"):
            adds = then.opname in ("LOAD_ATTR", "LOAD_METHOD") and then.argval in _ADDING
            assigns = any(x.opname == "STORE_SUBSCR" for x in steps[at + 2 : at + 3])
            yield step.argval, adds or assigns


def _is_open(value: Any) -> bool:
    """Whether its parts are followed. A library's object is one value."""
    if isinstance(value, FunctionType | MethodType | functools.partial):
        return True
    module = sys.modules.get(type(value).__module__)
    path = getattr(module, "__file__", None) or ""
    is_library = "-packages" in path or type(value).__module__.partition(".")[0] in _LIBRARIES
    return hasattr(value, "__dict__") and not is_library and not isinstance(value, _CLOSED)


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _parts(holder: Any) -> dict[str, Any]:
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__, "__func__": holder.__func__}
    if isinstance(holder, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if not isinstance(holder, FunctionType):
        return dict(getattr(holder, "__dict__", {}))
    # A function that came by value has globals of its own, and only those that it names.
    if holder.__globals__ is getattr(sys.modules.get(holder.__module__), "__dict__", None):
        return {}
    parts = {name: x for name, x in holder.__globals__.items() if not name.startswith("__")}
    for name, cell in _cells(holder).items():
        with suppress(ValueError):  # it is empty
            parts[name] = cell.cell_contents
    parts |= {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
    return parts | vars(holder)


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, functools.partial):
        parts = _parts(holder) | {name: value}
        holder.__setstate__((*parts.values(), vars(holder)))  # type: ignore[attr-defined]
    elif not isinstance(holder, FunctionType) or name.startswith("__") or name in vars(holder):
        object.__setattr__(holder, name, value)
    elif name in (cells := _cells(holder)):
        cells[name].cell_contents = value
    else:
        holder.__globals__[name] = value


def digest(value: Any) -> int | None:
    """None if it cannot tell whether the value has changed."""
    if isinstance(value, _LOCKS) or (isinstance(value, io.IOBase) and not value.readable()):
        return 0
    try:
        return zlib.crc32(pickled(value).data)
    except Exception:  # each object has its own
        return None
