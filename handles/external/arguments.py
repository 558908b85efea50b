"""The arguments of a call to code that is not ours: a user's op, or a function with no rule."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError
from oarlock.devices.base.values import copied, is_generator, read_only


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, with a hole for each one that is a value in the graph."""

    structure: tree.Structure
    leaves: list[Any]
    holes: list[int]

    @classmethod
    def split(
        cls, args: Iterable[Any], kwargs: dict[str, Any], is_value: Callable[[Any], bool]
    ) -> tuple["Arguments", list[Any]]:
        leaves, structure = tree.flatten((tuple(args), kwargs))
        holes = [i for i, leaf in enumerate(leaves) if is_value(leaf)]
        values = [leaves[i] for i in holes]
        for i in holes:
            leaves[i] = None
        return cls(structure, leaves, holes), values

    @functools.cached_property
    def _is_flat(self) -> bool:
        """Whether the arguments are just the values, as most ops' are."""
        return self.structure == tree.flatten((tuple(self.holes), {}))[1]

    def filled(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._is_flat:
            return tuple(values), {}
        leaves = list(self.leaves)
        for i, value in zip(self.holes, values, strict=True):
            leaves[i] = value
        args, kwargs = tree.unflatten(self.structure, leaves)
        return args, kwargs

    def call(
        self, function: Callable[..., Any], values: Sequence[Any], copies: bool = False
    ) -> Any:
        """The function cannot change the values."""
        protect = copied if copies else lambda value: value
        args, kwargs = self.filled([read_only(protect(value)) for value in values])
        return function(*args, **kwargs)


def refuse_what_advances(value: Any) -> None:
    if is_generator(value) or isinstance(value, Iterator):
        raise BadTypeError(
            f"a {type(value).__name__} cannot be an argument: the devices would advance a copy, "
            "and give the same values in every call. Pass what it gives, or a new seed each time"
        )


def leaves_like(model: Any, value: Any) -> list[Any]:
    return tree.flatten(tree.in_order_of(model, value))[0]
