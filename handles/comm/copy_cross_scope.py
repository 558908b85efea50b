"""Handing a value from one micro-batch to the next.

These two ops only take a value out of their micro scope and put one into it. The plan moves it from
scope to scope, or device to device, as it moves any other.
"""

from dataclasses import dataclass
from typing import Any

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError
from oarlock.devices.base.values import copied
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import Emitter, OpHandle, Primitive
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ops.creation import adopted


@dataclass(eq=False, repr=False)
class CarryOpHandle(Primitive):
    """Gives what the previous micro-batch, or call, handed on as `name`; else its one input."""

    name: str
    spec: Spec | None = None  # of the result; the tracer knows what is on its way
    differentiable = False

    @property
    def slot(self) -> str:
        return f"{self.name}@carry"

    def run(self, *values: Any) -> Any:
        return copied(values[0])  # or a write to it would change `init`

    def infer(self, *specs: Spec | None) -> Spec | None:
        return self.spec

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("micro.pop", emit.literal(self.slot), *args)


@dataclass(eq=False, repr=False)
class CopyCrossScopeOpHandle(OpHandle):
    """Hands its one input to the next micro-batch, and with `to_main_scope` to the next call."""

    name: str
    to_main_scope: bool = False
    costly = False

    @property
    def slot(self) -> str:
        return f"{self.name}@next"

    def run(self, *values: Any) -> None:
        """A plain call has no next micro-batch."""

    def infer(self, *specs: Spec | None) -> list[Spec]:
        return []

    def code(self, emit: Emitter, *args: str) -> str:
        return f"micro[{emit.literal(self.slot)}] = {args[0]}"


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

    `init` may be a tree. No gradient flows through a carried value.
    """
    leaves, structure = _named_leaves(name, init)
    return tree.unflatten(structure, [bind(CarryOpHandle(path), leaf) for path, leaf in leaves])


def copy_cross_scope(name: str, value: Any, *, to_main_scope: bool = False) -> None:
    """Hand `value` to the next micro-batch's `carry`.

    With `to_main_scope` the last micro-batch's value reaches the next call, if this one succeeds.
    """
    for path, leaf in _named_leaves(name, value)[0]:
        bind(CopyCrossScopeOpHandle(path, bool(to_main_scope)), leaf)
