"""Ops by which a value leaves its segment for good: to another device, or into a gradient."""

from dataclasses import dataclass

from oarlock.devices.plan import Variables
from oarlock.devices.values import Array, array_module
from oarlock.handles.elementwise import Identity
from oarlock.handles.op_handle import Emitter, OpHandle
from oarlock.handles.spec import Spec


class TransferOpHandle(Identity):
    """Its output is its input, on another place. It runs where the input is produced."""


def gradient_name(parameter: str) -> str:
    return f"{parameter}@grad"


def accumulate(main: Variables, name: str, g: Array) -> None:
    if name in main:
        main[name] += g
    else:
        main[name] = array_module(g).array(g, order="C")  # g may be a view, or someone else's


@dataclass(eq=False, repr=False)
class AccumulateOpHandle(OpHandle):
    """Adds its input to a parameter's gradient, in the main scope of the device that it runs on."""

    parameter: str
    fresh = True

    def infer(self, *specs: Spec) -> list[Spec]:
        return []

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(accumulate, "main", emit.literal(gradient_name(self.parameter)), *args)
