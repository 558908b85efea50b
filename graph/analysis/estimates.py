"""Guesses at single ops' times and values' sizes, for the choices that come before any run."""

from collections.abc import Sequence
from functools import cache

from oarlock.devices.base.sketch import Sizes
from oarlock.devices.base.topology import Chip, Work
from oarlock.graph.analysis.costs import effort_of, estimate_sizes, nbytes, values_of
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Dim, Size, symbols
from oarlock.handles.ir.var_handle import VarHandle


class Estimator:
    """At the sizes that the ops were traced with, but for those that are given."""

    def __init__(self, ops: Sequence[OpHandle], sizes: Sizes | None = None) -> None:
        typed = {var: var.spec.shape for var in values_of(ops) if var.spec}
        found = {s for shape in set(typed.values()) for s in symbols(shape)}
        self._sizes: Sizes = {s.name: s.hint for s in found if s.hint is not None}
        self._sizes |= sizes or {}
        if unknown := [s.name for s in found if s.hint is None]:
            estimate_sizes(ops, self._sizes)
            self._sizes |= {name: self._sizes.get(name) or 1 for name in unknown}
        number = cache(self._number)
        self._shapes = {var: tuple(map(number, shape)) for var, shape in typed.items()}
        self._works: dict[int, Work] = {}

    def _number(self, dim: Dim) -> int:
        return dim.at(self._sizes) if isinstance(dim, Size) else dim

    def work(self, op: OpHandle) -> Work:
        if id(op) not in self._works:
            self._works[id(op)] = effort_of([op], self._shapes, self._sizes)
        return self._works[id(op)]

    def seconds(self, op: OpHandle, chip: Chip) -> float:
        work = self.work(op)
        launching, computing = work.ops * chip.op_time, chip.seconds(work)
        return max(launching, computing) if chip.gpu else launching + computing

    def nbytes(self, var: VarHandle) -> int:
        return nbytes(var, self._shapes)
