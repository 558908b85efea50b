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
        value = self[key] = make()
        if len(self) > self._size:
            self.popitem(last=False)
        return value
