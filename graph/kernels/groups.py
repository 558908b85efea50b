"""Finding the ops of a segment that one kernel can compute, in one pass over them.

A group is open until an op outside it reads one of its values, or has an effect. Only open groups
grow and merge. So nothing depends on a group before its last op, and there it can run as a whole.
Transfers and sums into a gradient do not count: no op of the segment reads what they write, so
they can follow the group.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from oarlock.graph.kernels.backends import KernelClass
from oarlock.graph.kernels.calls import call_of, extent_of, sums_columns, typed
from oarlock.graph.kernels.dtypes import is_narrow
from oarlock.graph.kernels.formula import Call, Extent
from oarlock.graph.kernels.kernel import Tally
from oarlock.handles.comm.transfer import AccumulateOpHandle, TransferOpHandle
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Shape, hint
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.reductions import Reduce
from oarlock.handles.ops.shapes import Broadcast


def elements_of(var: VarHandle) -> int:
    """At the sizes that were traced. A size that the data decides counts as 1."""
    sizes = map(hint, var.spec.shape) if var.spec else ()
    return math.prod([1 if size is None else size for size in sizes])


def tally_of(op: OpHandle) -> Tally:
    if op.is_view or not op.outputs:
        return Tally(1, len(op.inputs))
    reduces = isinstance(op, Reduce)
    narrow = any(var.spec and is_narrow(var.spec.dtype) for var in (*op.inputs, *op.outputs))
    elements = elements_of(op.inputs[0] if reduces else op.outputs[0])
    return Tally(1, len(op.inputs), int(reduces), 1, int(narrow), elements)


def total(tallies: Iterable[Tally]) -> Tally:
    return reduce(Tally.plus, tallies, Tally())


def can_follow(op: OpHandle) -> bool:
    """Whether it can wait for the group that computes its input."""
    return isinstance(op, TransferOpHandle | AccumulateOpHandle) and not (op.signals or op.waits)


@dataclass(eq=False)
class Group:
    domain: Shape
    calls: dict[int, tuple[OpHandle, Call]]  # by their places in the segment
    tally: Tally
    has_rows: bool = False  # some value has less than the whole domain

    def fits(self, domain: Shape) -> bool:
        """Without a reduction, it may yet become what a wider group computes for each row."""
        is_for_rows = not self.has_rows and extent_of(self.domain, domain) is not None
        return self.domain == domain or is_for_rows

    def suits(self, op: OpHandle) -> bool:
        member, _ = next(iter(self.calls.values()))
        return op.sub_scope is member.sub_scope


def find_groups(ops: Sequence[OpHandle], kernels: KernelClass) -> list[Group]:
    """Those that are worth a kernel."""
    tallies = [tally_of(op) for op in ops]
    if not kernels.pays(total(tallies)):
        return []
    finder = Finder(kernels)
    for place, (op, tally) in enumerate(zip(ops, tallies, strict=True)):
        if not can_follow(op):
            finder.add(place, op, tally)
    return [group for group in finder.groups if kernels.pays(group.tally)]


class Finder:
    def __init__(self, kernels: KernelClass) -> None:
        self.groups: dict[Group, None] = {}
        self._kernels = kernels
        self._open: set[Group] = set()
        self._writer: dict[VarHandle, Group] = {}
        self._reader: dict[VarHandle, Group] = {}  # the latest

    def add(self, place: int, op: OpHandle, tally: Tally) -> None:
        edges = (*op.inputs, *op.waits)
        sources = {var: self._writer[var] for var in edges if self._writer.get(var) in self._open}
        self._open.difference_update(sources.values())
        if not op.pure and not isinstance(op, TransferOpHandle | AccumulateOpHandle):
            self._open.clear()
        if (call := call_of(op, self._kernels)) is None:
            return
        reduces = isinstance(op, Reduce)
        shape = typed(op.inputs[0] if reduces else op.outputs[0]).shape
        if not sums_columns(op) and extent_of(typed(op.outputs[0]).shape, shape) is None:
            return  # a pinned size is a symbol on one side only
        own = Group(shape, {place: (op, call)}, tally, reduces)
        barred = {group for var, group in sources.items() if not _may_read(op, var, group)}
        allowed = [group for group in dict.fromkeys(sources.values()) if group not in barred]
        wider = (g.domain for g in allowed if extent_of(shape, g.domain) not in (None, Extent.ALL))
        domain = shape if reduces else next(wider, shape)
        merged = [group for group in allowed if group.fits(domain)]
        for others in ([*merged, *self._siblings(op, domain)], merged):
            if others and self._kernels.holds(total(g.tally for g in (*others, own)), len(domain)):
                self._merge([*others, own], domain)
                return
        if not op.is_view:  # outside a kernel, a view is free
            self._merge([own], shape)

    def _siblings(self, op: OpHandle, domain: Shape) -> list[Group]:
        """The groups that go over one of its arrays too, which one kernel would read only once."""
        whole = [var for var in op.inputs if typed(var).shape == domain and not op.is_view]
        readers = dict.fromkeys(self._reader[var] for var in whole if var in self._reader)
        return [g for g in readers if g in self._open and g.domain == domain and g.suits(op)]

    def _merge(self, groups: Sequence[Group], domain: Shape) -> None:
        """Into the largest, so that a long chain takes linear time."""
        whole = max(groups, key=lambda group: group.tally.ops)
        whole.has_rows = any(group.has_rows or group.domain != domain for group in groups)
        whole.domain, whole.tally = domain, total(group.tally for group in groups)
        for group in groups:
            if group is not whole or group not in self.groups:
                self.groups.pop(group, None)
                self._open.discard(group)
                whole.calls |= group.calls
                for op, _ in group.calls.values():
                    self._writer[op.outputs[0]] = whole
                    self._reader |= dict.fromkeys(op.inputs, whole)
        self.groups[whole] = None
        self._open.add(whole)


def _may_read(op: OpHandle, var: VarHandle, group: Group) -> bool:
    """Whether each thread would find the number that it needs among its own."""
    if not group.suits(op) or (var.producer and sums_columns(var.producer)):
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
