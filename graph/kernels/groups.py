"""Finding the ops of a segment that one kernel can compute, in one pass over them.

A group is open until an op outside it reads one of its values, or has an effect. Only open groups
grow and merge. So nothing depends on a group before its last op, and there it can run as a whole.
Transfers do not count: nothing is sent before the segment ends, so they can follow the group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from oarlock.graph.kernels.formula import Call, Extent, ufunc_call
from oarlock.graph.kernels.table import kind_of
from oarlock.handles.comm.transfer import AccumulateOpHandle, TransferOpHandle
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Shape, hint
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import DummyVarHandle, VarHandle
from oarlock.handles.ops.elementwise import Cast, Identity, StopGradient, Ufunc, Where
from oarlock.handles.ops.indexing import GetItem
from oarlock.handles.ops.reductions import Reduce
from oarlock.handles.ops.shapes import Broadcast, Reshape

_MOST_PARAMETERS = 480  # of 8 bytes each, with a few to spare: CUDA passes 4 KiB
_MOST_AXES = 8
_MOST_REDUCTIONS = 8  # each may compute the steps before it again
_JOINS = {"sum": "add", "max": "maximum", "min": "minimum"}


def typed(var: VarHandle) -> Spec:
    assert var.spec is not None
    return var.spec


def call_of(op: OpHandle) -> Call | None:
    """None if no kernel can compute it."""
    if type(op) not in (Ufunc, Where, Cast, Reduce) and not _is_plain_view(op):
        return None
    if op.signals or any(isinstance(var, DummyVarHandle) for var in op.waits):
        return None
    if any(var.spec is None or var.spec.ndim > _MOST_AXES for var in (*op.inputs, *op.outputs)):
        return None
    specs, dtype = [typed(var) for var in op.inputs], typed(op.outputs[0]).dtype
    if isinstance(op, Ufunc):
        call = ufunc_call(op.ufunc, specs)
    elif isinstance(op, Where):
        call = Call("where", (np.dtype(bool), dtype, dtype), dtype)
    elif isinstance(op, Reduce):
        is_along_rows = op.axes == (specs[0].ndim - 1,) and specs[0].shape[-1] != 1
        is_known = op.method == "sum" or (op.method in _JOINS and kind_of(dtype) == "f")
        call = (
            Call(_JOINS[op.method], (dtype,), dtype, True) if is_along_rows and is_known else None
        )
    else:
        call = Call("broadcast" if isinstance(op, Broadcast) else "copy", (dtype,), dtype)
    return call if call and call.dtype == dtype and call.accepts(specs) else None


def _is_plain_view(op: OpHandle) -> bool:
    """Whether it keeps its input's order, and needs no size that the data decides."""
    if isinstance(op, Broadcast | Reshape):
        return None not in map(hint, op.shape)
    if isinstance(op, GetItem):
        return all(item in (None, Ellipsis, slice(None)) for item in op.index)
    return type(op) in (Identity, StopGradient)


def extent_of(shape: Shape, domain: Shape) -> Extent | None:
    extents = Extent if domain and domain[-1] != 1 else [Extent.ALL]
    return next((extent for extent in extents if extent.of(domain) == shape), None)


@dataclass(eq=False)
class Group:
    domain: Shape
    ops: dict[int, OpHandle] = field(default_factory=dict)  # by their places in the segment
    reductions: int = 0
    operands: int = 0  # of all its ops, so at least as many as its kernel's inputs

    def fits(self, domain: Shape) -> bool:
        """Without a reduction, it may yet become what a wider group computes for each row."""
        is_for_rows = not self.reductions and extent_of(self.domain, domain) is not None
        return self.domain == domain or (is_for_rows and not self._has_rows)

    @property
    def _has_rows(self) -> bool:
        return any(typed(op.outputs[0]).shape != self.domain for op in self.ops.values())

    @property
    def is_too_large(self) -> bool:
        parameters = self.operands * (1 + len(self.domain)) + len(self.ops)
        return parameters > _MOST_PARAMETERS or self.reductions > _MOST_REDUCTIONS

    def take(self, other: "Group") -> None:
        self.ops |= other.ops
        self.reductions += other.reductions
        self.operands += other.operands


def find_groups(ops: Sequence[OpHandle]) -> list[Group]:
    """Those that would save a launch."""
    groups: dict[Group, None] = {}
    open_groups: set[Group] = set()
    group_of: dict[VarHandle, Group] = {}
    for place, op in enumerate(ops):
        if isinstance(op, TransferOpHandle):
            continue
        sources = {
            var: group_of[var]
            for var in (*op.inputs, *op.waits)
            if group_of.get(var) in open_groups
        }
        open_groups.difference_update(sources.values())
        if not op.pure and not isinstance(op, AccumulateOpHandle):  # no op reads a gradient's sum
            open_groups.clear()
        if call_of(op) and (joined := _joined(place, op, sources)):
            group, merged = joined
            for source in merged:
                del groups[source]
            groups[group] = None
            open_groups.add(group)
            group_of |= {member.outputs[0]: group for member in group.ops.values()}
    return [group for group in groups if sum(not op.is_view for op in group.ops.values()) > 1]


def _joined(
    place: int, op: OpHandle, sources: dict[VarHandle, Group]
) -> tuple[Group, list[Group]] | None:
    """The group that `op` forms with some of those that it reads, and which they are."""
    reduces = isinstance(op, Reduce)
    shape = typed(op.inputs[0] if reduces else op.outputs[0]).shape
    barred = {group for var, group in sources.items() if not _may_read(op, var, group)}
    allowed = [group for group in dict.fromkeys(sources.values()) if group not in barred]
    wider = (g.domain for g in allowed if extent_of(shape, g.domain) not in (None, Extent.ALL))
    domain = shape if reduces else next(wider, shape)
    merged = [group for group in allowed if group.fits(domain)]
    own = Group(shape, {place: op}, reduces, len(op.inputs))
    whole = Group(domain)
    for group in (*merged, own):
        whole.take(group)
    if merged and not whole.is_too_large:
        return whole, merged
    return None if op.is_view else (own, [])  # outside a kernel, a view is free


def _may_read(op: OpHandle, var: VarHandle, group: Group) -> bool:
    """Whether each thread would find the number that it needs among its own."""
    member = next(iter(group.ops.values()))
    if op.sub_scope is not member.sub_scope or op.errstate != member.errstate:
        return False
    old, new = typed(var).shape, typed(op.outputs[0]).shape
    if isinstance(op, Broadcast):
        return new == group.domain and len(old) == len(new)
    if op.is_view:
        return old == new or {extent_of(shape, group.domain) for shape in (old, new)} == {
            Extent.COLUMN,
            Extent.ROWS,
        }
    return isinstance(op, Reduce) or len(old) == len(new)
