"""Handing a value from one scope to another: to the next micro-batch, or to the whole batch.

These ops only take a value out of their scope and put one into it. The plan moves it from scope to
scope, or device to device, as it moves any other.
"""

from collections.abc import Hashable, Sequence
from dataclasses import field
from enum import Enum, auto
from typing import Any

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError
from oarlock.devices.base.values import Array, copied
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import BuiltIn, Emitter, OpHandle, Primitive
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ops.creation import adopted


class To(Enum):
    """Which scopes get a value."""

    NEXT = auto()  # micro-batch
    PREVIOUS = auto()
    WHOLE = auto()  # the whole batch's scope, as a list with an item from each micro-batch
    ALL = auto()  # micro-batches
    EACH = auto()  # micro-batch gets its own item of a list

    def __repr__(self) -> str:
        return self.name


class Put(BuiltIn):
    """Hands its one input to the `Take` of that name in other scopes."""

    name: str
    to: To = field(default=To.NEXT, kw_only=True)
    costly = False

    @property
    def slot(self) -> str:
        return f"{self.name}@out"

    def infer(self, *specs: Spec | None) -> list[Spec]:
        return []

    def code(self, emit: Emitter, *args: str) -> str:
        return f"micro[{emit.literal(self.slot)}] = {args[0]}"


class Take(Primitive):
    """Gives what another scope has put as `name`, or else its input."""

    name: str
    spec: Spec | None = field(default=None, repr=False)

    @property
    def slot(self) -> str:
        return f"{self.name}@in"

    @property
    def cse_key(self) -> Hashable:
        return None

    def infer(self, *specs: Spec | None) -> Spec | None:
        return self.spec

    def resized(self, *results: Spec | None) -> dict[str, Any]:
        return {"spec": results[0]}

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("micro.pop", emit.literal(self.slot), *args)


class CarryOpHandle(Take):
    """Gives what the previous micro-batch, or call, handed on as `name`; else its one input."""

    gives_init: bool = field(default=False, repr=False)  # nothing was on its way while tracing

    def run(self, *values: Any) -> Any:
        return copied(values[0])  # or a write to it would change `init`

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        bind(Put(_gradient_name(self.name), to=To.PREVIOUS), gs[0])
        return [gs[0] if wanted[0] and self.gives_init else None]


class CopyCrossScopeOpHandle(Put):
    """Hands its one input to the next micro-batch, and with `to_main_scope` to the next call."""

    to_main_scope: bool = False

    def run(self, *values: Any) -> None:
        """A plain call has no next micro-batch."""

    def gradient(self, zeros: Array) -> Array:
        """Of its input. It comes from the next micro-batch, and for the last one it is `zeros`."""
        return bind(Take(_gradient_name(self.name), zeros.spec), zeros)


def _gradient_name(carried: str) -> str:
    return f"{carried}@grad"


def passes_state(op: OpHandle) -> bool:
    """Whether it links each micro-batch to the next, by a carried value or an instance."""
    return op.state is not None or isinstance(op, CarryOpHandle | CopyCrossScopeOpHandle)


def _named_leaves(name: str, value: Any) -> tuple[list[tuple[str, Any]], tree.Structure]:
    if not isinstance(name, str):
        raise BadTypeError(f"a carried value's name must be a string, not {name!r}")
    leaves, structure = tree.flatten(value)
    return list(zip(tree.paths(structure, name), map(adopted, leaves), strict=True)), structure


def carry(name: str, init: Any) -> Any:
    """This micro-batch's `name`: what the one before handed on, else the main scope's, else `init`.

    `init` may be a tree. Gradients flow through a carried value within a call, never across calls.
    """
    leaves, structure = _named_leaves(name, init)
    return tree.unflatten(structure, [bind(CarryOpHandle(path), leaf) for path, leaf in leaves])


def copy_cross_scope(name: str, value: Any, *, to_main_scope: bool = False) -> None:
    """Hand `value` to the next micro-batch's `carry`.

    With `to_main_scope` the last micro-batch's value reaches the next call, if this one succeeds.
    """
    for path, leaf in _named_leaves(name, value)[0]:
        bind(CopyCrossScopeOpHandle(path, bool(to_main_scope)), leaf)
