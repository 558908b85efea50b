"""Calling the `grad` or the pullback that an op was given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.values import Array, array_module, as_array, is_array
from oarlock.handles.external.arguments import Arguments, leaves_like


@dataclass(frozen=True)
class Pullback(tree.Leaf):
    """No copy of the results reaches into this."""

    call: Callable[[Any], Any]


@dataclass(frozen=True)
class UserGradient:
    """Calls a user's `grad(g, *args)`, and picks the gradients that are wanted."""

    name: str
    function: Callable[..., Any] | None  # None: the last value is a pullback
    arguments: Arguments
    chosen: list[int]

    def __call__(self, g: Any, *values: Any) -> Array | list[Array]:
        args, kwargs = self.arguments.filled(values[: len(self.arguments.holes)])
        if self.function is None:
            grads, values = values[-1].call(g), values[:-1]
        else:
            grads = self.function(g, *args, **kwargs)
        if len(values) == len(args) == 1 and args[0] is values[0] and is_array(grads):
            return _like(values[0], grads)
        grads = grads if isinstance(grads, tuple | list) else (grads,)
        # The same arguments with each value's number in its place show whose gradient is whose.
        numbered, _ = self.arguments.filled([_Number(i) for i in range(len(values))])
        found: dict[_Number, Array | None] = {}
        for arg, grad in zip(numbered, grads, strict=False):
            leaves = tree.flatten(arg)[0]
            given = [None] * len(leaves) if grad is None else leaves_like(arg, grad)
            if len(given) != len(leaves):
                raise BadValueError(
                    f"{self.name}'s grad gives {len(given)} values for an argument of "
                    f"{len(leaves)}. A list is not taken for an array"
                )
            found |= {n: v for n, v in zip(leaves, given, strict=True) if type(n) is _Number}
        if missing := [i for i in self.chosen if i not in found]:
            raise BadValueError(
                f"{self.name}'s grad must return a gradient, or None, for each positional "
                f"argument; array {missing[0]} has none"
            )
        return [_like(values[i], found[_Number(i)]) for i in self.chosen]


class _Number(int):
    """Tells a value's number from an integer argument."""


def _like(value: Array, grad: Array | None) -> Array:
    xp = array_module(value)
    return xp.zeros_like(value) if grad is None else xp.asarray(as_array(grad), value.dtype)
