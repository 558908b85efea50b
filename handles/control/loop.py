"""What all loops have in common, and how `scan` and `while_loop` go round on a device.

A body is a generated function of flat lists. `look` raises if the call has been given up.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.plan import Variables
from oarlock.devices.base.values import Array
from oarlock.handles.ir.op_handle import BuiltIn, Emitter, Primitive, one_or_all
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle

Shapes = Mapping[VarHandle, tuple[int, ...]]
Function = Callable[..., list[Any]]
Type = tuple[tuple[int, ...], Any]  # a shape and a dtype


class Loop(BuiltIn):
    """An op that calls its sub-graph once for each step. Its first input decides the steps."""

    # For the simulator.
    is_packed = False  # the body's shapes are estimated for all steps together, and not for one

    def steps(self, shapes: Shapes) -> float:
        """How many there are, as far as shapes can tell."""
        return shapes[self.inputs[0]][0]

    @property
    def counter(self) -> VarHandle | None:
        """The number or the rank table that tells it better."""
        return None


def no_columns(xp: Any, length: Any) -> Array:
    if length < 0:
        raise BadValueError(f"length must be at least 0, not {int(length)}")
    return xp.empty((int(length), 0), bool)


class Steps(Primitive):
    """From a length that only the data can tell, an array with that many rows and no elements."""

    allocates_output = True

    def infer(self, *specs: Spec) -> Spec:
        return Spec((None, 0), np.dtype(bool))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(no_columns, "xp", *args)


def check_lengths(lengths: Sequence[Any]) -> None:
    if len(set(lengths)) > 1:
        raise BadValueError(f"scan needs one length, but `xs` and `length` give {[*lengths]}")


def scan(
    body: Function,
    micro: Variables,
    main: Variables,
    xp: Any,
    look: Callable[[], None],
    lead: Array,
    states: list[Any],
    xs: list[Array],
    shared: list[Any],
    ys: Sequence[Type],
) -> tuple[Any, ...]:
    """The body gives the states, the ys, and what the gradient needs, which goes on the tape."""
    check_lengths([len(x) for x in (lead, *xs)])
    stacks = [xp.empty((len(lead), *shape), dtype) for shape, dtype in ys]
    first, last, tape = len(states), len(states) + len(ys), []
    for step in range(len(lead)):
        look()
        results = body(micro, main, *states, *[x[step] for x in xs], *shared)
        states = results[:first]
        for number, stack in enumerate(stacks, first):
            stack[step] = results[number]
        if len(results) > last:
            tape.append(results[last:])
    return *states, *stacks, tape


def scan_grad(
    body: Function,
    micro: Variables,
    main: Variables,
    xp: Any,
    look: Callable[[], None],
    lead: Array,
    tape: Sequence[list[Any]],
    g_states: list[Array],
    g_ys: list[Array],
    shared: list[Any],
    joined: Sequence[Type],
    summed: Sequence[Type],
) -> Any:
    """The gradients of the inits, values that are `joined` over the steps, and sums over them."""
    stacks = [xp.empty((len(lead), *shape), dtype) for shape, dtype in joined]
    sums = [xp.zeros(shape, dtype) for shape, dtype in summed]
    first, last = len(g_states), len(g_states) + len(joined)
    for step in reversed(range(len(lead))):
        look()
        saved = tape[step] if tape else ()
        results = body(micro, main, *g_states, *[g[step] for g in g_ys], *saved, *shared)
        g_states = results[:first]
        for number, stack in enumerate(stacks, first):
            stack[step] = results[number]
        for number, total in enumerate(sums, last):
            total += results[number]
    return one_or_all([*g_states, *stacks, *sums])


def repeat(
    body: Function,
    micro: Variables,
    main: Variables,
    look: Callable[[], None],
    goes_on: Any,
    states: list[Any],
    shared: list[Any],
) -> Any:
    """The body gives the states, and then whether the test holds for them."""
    while goes_on:
        look()
        *states, goes_on = body(micro, main, *states, *shared)
    return one_or_all(states)
