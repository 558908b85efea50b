"""A loop's state: a tree of arrays and numbers, which each step must give back in that form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadValueError, MixedDtypesError
from oarlock.devices.base.values import NUMBERS
from oarlock.handles.control.agreeing import (
    common_dtype,
    converted,
    dense_spec,
    in_words,
    may_share_shape,
)
from oarlock.handles.ir.sizes import describe
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ops.creation import adopted


class Form:
    """A tree's structure, and which of its leaves are None. The others make a flat list."""

    def __init__(self, name: str, model: Any) -> None:
        self._name, (leaves, self._structure) = name, tree.flatten(model)
        self._gaps = [leaf is None for leaf in leaves]
        self._model = self.tree(["array"] * len(leaves))
        paths = zip(tree.paths(self._structure), self._gaps, strict=True)
        self.names = [f"{path} in {name}" if path else name for path, gap in paths if not gap]

    def leaves(self, value: Any) -> list[Any]:
        leaves, structure = tree.flatten(tree.in_order_of(self._model, value))
        if structure != self._structure or [leaf is None for leaf in leaves] != self._gaps:
            raise BadValueError(
                f"the structure of {self._name} must stay {self._model}, but the body makes it "
                f"{Form(self._name, value)._model}"
            )
        return [
            leaf if type(leaf) in _PLAIN else adopted(leaf) for leaf in leaves if leaf is not None
        ]

    def specs(self, leaves: Sequence[Any]) -> list[Spec]:
        return list(map(dense_spec, self.names, leaves))

    def tree(self, leaves: Sequence[Any]) -> Any:
        remaining = iter(leaves)
        return tree.unflatten(self._structure, (None if x else next(remaining) for x in self._gaps))


_PLAIN = (np.ndarray, *NUMBERS)


def kept_type(name: str, old: Spec, new: Spec) -> Spec:
    """The type of a value of the state, which a step has turned from `old` into `new`."""
    problem = f"{name} is {in_words(old)}, but the body makes it {in_words(new)}"
    if not may_share_shape(old, new):
        advice = f": start from np.zeros({describe(new.shape)}, np.{new.dtype})" * (not old.ndim)
        raise BadValueError(f"{problem}. Its shape must stay the same{advice}")
    if (common := common_dtype(old, new)) is None:
        raise MixedDtypesError(f"{problem}. Give it that dtype from the start, or convert it back")
    return common.with_shape(old.shape)


def next_value(name: str, old: Any, new: Any) -> Any:
    """In a plain call. As in a trace, no write into it can reach another array."""
    if new is old or (type(new) is type(old) and type(new) in NUMBERS):
        return new
    if type(new) is not type(old) or (new.shape, new.dtype) != (old.shape, old.dtype):
        new = converted(new, kept_type(name, dense_spec(name, old), dense_spec(name, new)))
    return own_copy(new)


def own_copy(value: Any) -> Any:
    return value if isinstance(value, (*NUMBERS, np.generic)) else value.copy()
