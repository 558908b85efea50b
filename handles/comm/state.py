"""State: the parameters that a function writes."""

from oarlock.devices.base.journal import note_change
from oarlock.handles.ir.op_handle import BuiltIn, Emitter, OpHandle
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source
from oarlock.handles.ops.indexing import SetItem


class WriteState(BuiltIn):
    """Its one input becomes the parameter's value if the call succeeds."""

    parameter: str
    costly = False

    def infer(self, *specs: Spec | None) -> list[Spec]:
        return []

    @property
    def writes(self) -> list[SetItem]:
        """Those that lead from the parameter to its new value, if nothing else does."""
        chain, var = [], self.inputs[0]
        while isinstance(var.producer, SetItem):
            chain.append(var.producer)
            var = var.producer.inputs[0]
        return chain[::-1] if (var.source, var.name) == (Source.PARAMETER, self.parameter) else []

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(note_change, "main", *args, name=self.parameter)


def writes_into_state(op: OpHandle) -> bool:
    """Then it mostly works in the parameter's own memory."""
    while isinstance(op, SetItem):
        var = op.outputs[0]
        following = [x for x in var.readers if isinstance(x, SetItem | WriteState)]
        if not (following := [x for x in following if x.inputs[0] is var]):
            return False
        if isinstance(op := following[0], WriteState):
            return bool(op.writes)
    return False
