"""What an op keeps on its device between calls, and what it needs of the driver's modules."""

import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from oarlock.devices.base.plan import Variables
from oarlock.devices.transport.wire import Pickled, opened

# While the main scope has this dict, a call works on copies of the instances, which are kept in it.
SCRATCH = "@scratch"

_PROCESS = uuid.uuid4()


@dataclass(frozen=True)
class Recipe:
    """How to build an op's instance, and its name in the main scope."""

    name: str
    build: Callable[[], Any]
    is_ordered: bool  # its calls must all come to one device, in order

    def instance(self, main: Variables) -> Any:
        home = main.get(SCRATCH, main)
        if self.name not in home:
            home[self.name] = deepcopy(main[self.name]) if self.name in main else self._new(main)
        return home[self.name]

    def _new(self, main: Variables) -> Any:
        instance = self.build()
        if watcher := main.get(watcher_name(self.name)):
            watcher.built(instance)
        return instance


def watcher_name(instance: str) -> str:
    """Of what a Trainer keeps beside an instance, to save and load its state."""
    return f"{instance}@watcher"


def from_copies(kind: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """So that no two instances share what they were built from."""
    args, kwargs = deepcopy((args, kwargs))
    return kind(*args, **kwargs)


class Closure:
    """A function as an instance, whose attributes are the values that it closes over."""

    def __init__(self, function: Pickled) -> None:
        self._call = _Bound(opened(function))
        vars(self).update(self._call.values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._call.assign(vars(self))
        try:
            return self._call.function(*args, **kwargs)
        finally:
            vars(self).update(self._call.values())


class _Bound:
    """It has no state of its own, so all copies share it and it pickles as nothing."""

    def __init__(self, function: Any) -> None:
        self.function, code = function, getattr(function, "__code__", None)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True) if code else ()
        self._cells = dict(cells)
        # A function that came by value has globals of its own, and only those that it names.
        module = sys.modules.get(getattr(function, "__module__", ""))
        is_own = code and function.__globals__ is not getattr(module, "__dict__", None)
        self._globals = function.__globals__ if is_own else {}

    def values(self) -> dict[str, Any]:
        named = {name: x for name, x in self._globals.items() if not name.startswith("__")}
        named |= {name: cell.cell_contents for name, cell in self._cells.items()}
        return {name: x for name, x in named.items() if not isinstance(x, ModuleType)}

    def assign(self, values: Mapping[str, Any]) -> None:
        self._globals.update({name: values[name] for name in values.keys() & self._globals})
        for name in values.keys() & self._cells:
            self._cells[name].cell_contents = values[name]

    def __deepcopy__(self, _memo: object) -> "_Bound":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bound, (None,)


@dataclass(frozen=True)
class Footprint:
    """What an op's code reaches outside itself."""

    writes: bool = False
    advances: bool = False  # a generator or an iterator
    # A device imports modules and their classes afresh, and so lacks what was set in them since.
    settings: Sequence[tuple[Any, str, Any]] = ()
    process: uuid.UUID = field(default_factory=lambda: _PROCESS)

    def install(self) -> None:
        for owner, name, value in self.settings if self.process != _PROCESS else ():
            setattr(owner, name, value)
