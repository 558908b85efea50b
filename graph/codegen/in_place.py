"""Writing state in the parameter's own memory, so that a write costs only what it writes."""

from collections.abc import Sequence
from dataclasses import replace

from oarlock.devices.base.journal import journaled
from oarlock.graph.placement.segments import Segment
from oarlock.handles.comm.copy_cross_scope import Put
from oarlock.handles.comm.state import WriteState
from oarlock.handles.comm.transfer import TransferOpHandle
from oarlock.handles.ir.op_handle import Emitter, OpHandle
from oarlock.handles.ir.var_handle import Source
from oarlock.handles.ops.indexing import SetItem


class _InPlace(OpHandle):
    def __init__(self, write: SetItem, parameter: str) -> None:
        self._write, self._parameter = write, parameter
        self.inputs, self.outputs, self.waits = write.inputs, write.outputs, write.waits
        self.line, self.errstate = write.line, write.errstate

    @property
    def label(self) -> str:
        return self._write.label

    def code(self, emit: Emitter, *args: str) -> str:
        index = self._write.index_code(emit, *args[2:])
        emit.out = emit.call(journaled, "main", index, name=self._parameter)
        return self._write.code(emit, *args)


def with_writes_in_place(segments: Sequence[Segment]) -> Sequence[Segment]:
    """They are one device's. Where an older version is still needed, the writes work on a copy."""
    new: dict[int, OpHandle] = {}
    for end in (op for segment in segments for op in segment.ops if isinstance(op, WriteState)):
        chain = end.writes
        if chain and _needs_one_version(segments, chain, end.parameter):
            new |= {id(op): _InPlace(op, end.parameter) for op in chain}
    if not new:
        return segments
    return [replace(s, ops=[new.get(id(op), op) for op in s.ops]) for s in segments]


def _needs_one_version(segments: Sequence[Segment], chain: Sequence[SetItem], name: str) -> bool:
    """Whether each version, and every view of it, has been read before the next write."""
    steps = [(segment, op) for segment in segments for op in segment.ops]
    homes = [segment for segment, op in steps if any(op is write for write in chain)]
    if len(homes) != len(chain) or len(set(homes)) > 1:
        return False
    read = (var for _, op in steps for var in op.inputs if var.source is Source.PARAMETER)
    versions, written = {var: 0 for var in read if var.name == name}, 0
    for segment, op in steps:
        seen = {versions[var] for var in op.inputs if var in versions}
        leaves = isinstance(op, TransferOpHandle | Put) or segment is not homes[0]
        if seen and (leaves or seen != {written}):
            return False
        if written < len(chain) and op is chain[written]:
            written += 1
            versions |= {op.outputs[0]: written} if written < len(chain) else {}
        elif seen and not op.allocates_output:
            versions |= dict.fromkeys(op.outputs, written)
    return True
