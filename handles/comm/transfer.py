"""Ops by which a value leaves its segment for good: to another device, or into a gradient."""

import math
from dataclasses import dataclass

from oarlock.devices.backends.blas import add_product
from oarlock.handles.ir.op_handle import Emitter, OpHandle
from oarlock.handles.ir.sizes import hint
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ops.elementwise import Identity


class TransferOpHandle(Identity):
    """Its output is its input, on another place. It runs where the input is produced."""


def gradient_name(parameter: str) -> str:
    return f"{parameter}@grad"


def state_name(parameter: str) -> str:
    return f"{parameter}@state"


def rows_name(parameter: str) -> str:
    """Of the sparse parts of its gradient."""
    return f"{parameter}@rows"


@dataclass(eq=False, repr=False)
class AccumulateOpHandle(OpHandle):
    """Adds its input to a parameter's gradient, in the main scope of the device that it runs on.

    A dense one goes into its slot of a fused buffer. A SelectedRows joins a list, to be gathered.
    """

    parameter: str
    is_sparse = costly = False
    nbytes = 0  # of a dense one

    def infer(self, *specs: Spec) -> list[Spec]:
        self.is_sparse = specs[0].height is not None
        self.allocates_output = not self.is_sparse
        if not self.is_sparse:
            self.nbytes = (hint(math.prod(specs[0].shape)) or 0) * specs[0].dtype.itemsize
        return []

    def code(self, emit: Emitter, *args: str) -> str:
        if self.is_sparse:
            return f"main[{emit.literal(rows_name(self.parameter))}].append({args[0]})"
        return f"main[{emit.literal(gradient_name(self.parameter))}] += {args[0]}"


@dataclass(eq=False, repr=False)
class AccumulateProduct(OpHandle):
    """A matrix product and the Accumulate that alone reads it, or its transpose, as one."""

    parameter: str
    is_transposed: bool
    allocates_output = True

    def code(self, emit: Emitter, *args: str) -> str:
        total = f"main[{emit.literal(gradient_name(self.parameter))}]{'.T' * self.is_transposed}"
        return emit.call(add_product, total, *args)
