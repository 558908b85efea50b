"""A cache that forgets what was used longest ago."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

V = TypeVar("V")


class Recent(OrderedDict[Hashable, V]):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def obtain(self, key: Hashable, make: Callable[[], V]) -> V:
        value = self.get(key)
        if value is not None:
            self.move_to_end(key)
            return value
        value = make()
        self.add(key, value)
        return value

    def add(self, key: Hashable, value: V) -> V | None:
        """Gives the value that had to make room, if one did."""
        self[key] = value
        return self.popitem(last=False)[1] if len(self) > self._size else None

    def discard(self, is_unwanted: Callable[[V], bool]) -> None:
        for key in [key for key, value in self.items() if is_unwanted(value)]:
            del self[key]
