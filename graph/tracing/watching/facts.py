"""Facts about Python's state that a trace rests on, and a quick check that all still hold."""

import operator
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from dataclasses import dataclass
from keyword import iskeyword
from types import MappingProxyType
from typing import Any

import numpy as np

from oarlock.devices.base.values import NUMBERS, as_array, on_host
from oarlock.handles.ir.line import Line

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
SCALARS = (*NUMBERS, str, bytes, type(None), np.generic, range)
_SHORT = 8  # items, which are quicker to test one by one than in a loop


@dataclass(eq=False)
class Fact:
    """That something of `owner` is `value`."""

    owner: Any
    key: Any
    name: str  # as the user's code has it
    line: Line
    is_read: bool = False
    value: Any = None

    def now(self) -> Any:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def holds(self) -> bool:
        return _same(self.now(), self.value)

    def source(self, owner: str, key: str, value: str, fact: str) -> str:
        """Python that is true only if it holds. The arguments are the names of those things."""
        return f"{fact}.holds()"

    @property
    def cost(self) -> int:
        """Of a check, in bytes that could be compared meanwhile."""
        return 0


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is np.ndarray:  # which a file of arrays reads anew each time
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, SCALARS) and repr(a) == repr(b)  # which tells 0.0 from -0.0


class Attribute(Fact):
    def now(self) -> Any:
        try:
            return getattr(self.owner, str(self.key))
        except Exception:  # such as an empty cell's
            return ABSENT

    def restore(self) -> None:
        with suppress(AttributeError):
            if self.value is ABSENT:
                delattr(self.owner, str(self.key))
            else:
                setattr(self.owner, str(self.key), self.value)

    def source(self, owner: str, key: str, value: str, fact: str) -> str:
        is_plain = (
            self.value is not ABSENT
            and str(self.key).isidentifier()
            and not iskeyword(str(self.key))
        )
        return f"{owner}.{self.key} is {value}" if is_plain else f"{fact}.holds()"


class Item(Fact):
    def now(self) -> Any:
        if isinstance(self.owner, Mapping):
            return self.owner.get(self.key, ABSENT)
        return self.owner[self.key] if -len(self.owner) <= self.key < len(self.owner) else ABSENT

    def restore(self) -> None:
        if self.value is ABSENT:
            del self.owner[self.key]
        else:
            self.owner[self.key] = self.value

    def source(self, owner: str, key: str, value: str, fact: str) -> str:
        if self.value is ABSENT and type(self.owner) is dict:
            return f"{key} not in {owner}"
        is_plain = self.value is not ABSENT and type(self.owner) in (dict, list, MappingProxyType)
        return f"{owner}[{key}] is {value}" if is_plain else f"{fact}.holds()"


class Contents(Fact):
    """Of a container: its items, or its keys and then its values."""

    def now(self) -> Any:
        return (
            (*self.owner, *self.owner.values())
            if isinstance(self.owner, Mapping)
            else (*self.owner,)
        )

    def holds(self) -> bool:
        now = self.now()
        return (len(now) == len(self.value) and all(map(operator.is_, now, self.value))) or _same(
            now, self.value
        )

    def restore(self) -> None:
        owner, half = self.owner, len(self.value) // 2
        if isinstance(owner, MutableMapping):
            owner.clear()
            owner.update(dict(zip(self.value[:half], self.value[half:], strict=True)))
        elif isinstance(owner, MutableSequence | set):
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(self.value)

    def source(self, owner: str, key: str, value: str, fact: str) -> str:
        count = len(self.value)
        if type(self.owner) is list and count <= _SHORT:
            each = (f"{owner}[{i}] is {value}[{i}]" for i in range(count))
            return " and ".join([f"len({owner}) == {count}", *each])
        if type(self.owner) is list:
            return f"len({owner}) == {count} and all(map(is_, {owner}, {value}))"
        if type(self.owner) is dict:
            items = f"(*{owner}, *{owner}.values())"
            return f"2 * len({owner}) == {count} and all(map(is_, {items}, {value}))"
        return f"{fact}.holds()"

    @property
    def cost(self) -> int:
        return 100 * len(self.value)


class Elements(Fact):
    """Of an array, or of another library's tensor."""

    def now(self) -> Any:
        return bytearray(self._bytes())

    def _bytes(self) -> Any:
        array = self.owner if type(self.owner) is np.ndarray else on_host(as_array(self.owner))
        return array.tobytes() if array.dtype.hasobject else array.ravel().view(np.uint8).data

    def holds(self) -> bool:
        return bool(self.value == self._bytes())

    def restore(self) -> None:
        if type(self.owner) is np.ndarray and not self.owner.dtype.hasobject:
            self.owner[...] = np.frombuffer(self.value, self.owner.dtype).reshape(self.owner.shape)

    @property
    def cost(self) -> int:
        return len(self.value)


class Answer(Fact):
    """Of a library's object to the method that `key` names."""

    def now(self) -> Any:
        try:
            return getattr(self.owner, self.key)()
        except LookupError:
            return ABSENT

    def restore(self) -> None:
        """There is no way to."""


class Errstate(Fact):
    """How the caller treats floating-point errors."""

    def now(self) -> Any:
        return tuple(np.geterr().values())

    def source(self, owner: str, key: str, value: str, fact: str) -> str:
        return f"(*geterr().values(),) == {value}"


def checker(facts: Sequence[Fact]) -> Callable[[], bool]:
    """One expression takes a fifth of the time that a loop over the facts does."""
    names: dict[str, Any] = {"geterr": np.geterr, "is_": operator.is_}
    tests = ["True"]
    for number, fact in enumerate(facts):
        own = {
            f"o{number}": fact.owner,
            f"k{number}": fact.key,
            f"v{number}": fact.value,
            f"f{number}": fact,
        }
        names |= own
        tests.append(fact.source(*own))
    quick = eval(f"lambda: {' and '.join(tests)}", names)

    def hold() -> bool:
        try:
            if quick():
                return True
        except (AttributeError, LookupError, ValueError):
            pass
        return all(fact.holds() for fact in facts)  # an equal number may be another object

    return hold
