"""A loss that is a mean over something other than rows."""

import itertools
from dataclasses import dataclass
from typing import Any

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError


@dataclass(frozen=True)
class Mean:
    """`total / count`, with each summed over the micro-batches before the division."""

    total: Any
    count: Any

    __array_ufunc__ = None  # so that an array leaves these operators to us

    def __add__(self, term: Any) -> "Mean":
        """With a term that does not depend on the batch, such as a weight penalty."""
        if isinstance(term, Mean):
            raise BadTypeError("two ol.Means cannot be added; give them one count")
        return Mean(self.total + term * self.count, self.count)

    def __sub__(self, term: Any) -> "Mean":
        return self.__add__(term * -1)

    def __mul__(self, factor: Any) -> "Mean":
        return Mean(self.total * factor, self.count)

    def __truediv__(self, divisor: Any) -> "Mean":
        return Mean(self.total / divisor, self.count)

    __radd__ = __add__
    __rmul__ = __mul__

    def __float__(self) -> float:
        return float(self.total) / float(self.count)


def loss_outputs(structure: tree.Structure) -> tuple[list[int], dict[str, list[int]]]:
    """In the trace of a loss: the numbers of the outputs that are its parts, and each metric's."""
    numbers: tuple[list[int], dict[str, list[int]]] = tree.unflatten(structure, itertools.count())
    return numbers
