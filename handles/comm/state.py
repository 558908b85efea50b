"""State: the parameters that a function writes."""

from oarlock.devices.base.journal import note_change
from oarlock.handles.ir.op_handle import BuiltIn, Emitter
from oarlock.handles.ir.spec import Spec


class WriteState(BuiltIn):
    """Its one input becomes the parameter's value if the call succeeds."""

    parameter: str
    costly = False

    def infer(self, *specs: Spec | None) -> list[Spec]:
        return []

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(note_change, "main", *args, name=self.parameter)
