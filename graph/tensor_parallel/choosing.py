"""Choosing how to split each large parameter, and with it the ops around it.

A split of one axis spreads through the ops' rules, forwards and backwards, as far as it can
without a collective. That is a *zone*. The zones that send the least for each byte of parameters
that they split are taken first. In a transformer those are Megatron's.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from oarlock.graph.analysis.estimates import Estimator
from oarlock.graph.placement.sharding import split_in_units, units_of
from oarlock.graph.reach import descendants, sources
from oarlock.graph.tensor_parallel.ways import runs_on_all, way_of
from oarlock.handles.comm.state import WriteState
from oarlock.handles.ir.layout import REPLICATED, Layout, Partial, Partitioning, Split
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.elementwise import Cast
from oarlock.handles.ops.embedding import Embedding

_SMALL_SHARE = 0.05  # of the parameters' bytes. The smallest, up to this much, need not be split.
_MESSAGE_BYTES = 256  # that a collective counts for, beside its own


@dataclass
class Zone:
    ways: dict[int, Partitioning] = field(default_factory=dict)  # by the ops' ids
    layouts: dict[VarHandle, Layout] = field(default_factory=dict)  # of what is not whole
    obstacles: list[OpHandle] = field(default_factory=list)
    kept: dict[str, OpHandle] = field(default_factory=dict)  # large parameters that one needs whole

    @property
    def splits(self) -> dict[str, Split]:
        """Of its parameters, by name."""
        pairs = ((var, x) for var, x in self.layouts.items() if var.source is Source.PARAMETER)
        return {var.name: x for var, x in pairs if isinstance(x, Split)}


class Chooser:
    """`fixed` has the splits that earlier traces have given the parameters, by name."""

    def __init__(
        self,
        ops: Sequence[OpHandle],
        outputs: Collection[VarHandle],
        width: int,
        fixed: Mapping[str, Split | None],
        differentiated: Collection[VarHandle],
    ) -> None:
        self._ops, self._outputs, self._width = ops, {*outputs}, width
        self._fixed, self._differentiated = fixed, differentiated
        self.chosen = Zone()
        self._bytes = Estimator(ops).nbytes
        self._free = {id(op) for op in ops if runs_on_all(op) or isinstance(op, WriteState)}
        self._readers: defaultdict[VarHandle, list[OpHandle]] = defaultdict(list)
        for op in ops:
            for var in dict.fromkeys(op.inputs):
                self._readers[var].append(op)
        self._parameters = [var for var in self._readers if var.source is Source.PARAMETER]
        self._learned = descendants(ops, sources(ops, Source.PARAMETER))
        self._fed = descendants(ops, sources(ops, Source.FEED) | sources(ops, Source.WHOLE))
        self._requests = {v: v.requested_axes[-1] for v in self._readers if v.requested_axes}
        for op in reversed(ops):  # what is to stay whole is not gathered from parts either
            if (op.is_view or type(op) is Cast) and self._requests.get(op.outputs[0], 0) is None:
                self._requests.setdefault(op.inputs[0], None)

    def choose(self) -> Zone:
        fixed = {var: split for var in self._parameters if (split := self._fixed.get(var.name))}
        self._take(self._spread(fixed))
        for var, axis in self._requests.items():
            is_open = axis is not None and var not in self.chosen.layouts
            if is_open and (zones := [*self._zones(var, axis or 0, set())]):
                self._take(min(zones, key=self._price))
        self._split_the_large()
        for var in (var for var in self._large() if var not in self.chosen.layouts):
            for op in filter(needs_the_parameter_itself, self._readers[var]):
                self.chosen.kept.setdefault(var.name, op)
        return self.chosen

    def _split_the_large(self) -> None:
        queue: list[tuple[tuple[float, ...], int, Zone]] = []
        large, numbers = self._large(), itertools.count()

        def offer(parameters: Sequence[VarHandle]) -> None:
            seen: set[tuple[VarHandle, Layout]] = set()
            for var in (var for var in parameters if var not in self.chosen.layouts):
                for axis in range(len(var.shape)):
                    for zone in self._zones(var, axis, seen):
                        heapq.heappush(queue, (self._price(zone), next(numbers), zone))

        offer([*large])
        while queue:
            zone = heapq.heappop(queue)[-1]
            wanted = [var for var in zone.layouts if var in large]
            is_free = self._free >= zone.ways.keys()
            if is_free and self.chosen.layouts.keys().isdisjoint(zone.layouts):
                self._take(zone)
            else:
                offer(wanted)

    def _large(self) -> dict[VarHandle, None]:
        sizes = sorted(map(self._bytes, self._parameters))
        totals = zip(sizes, itertools.accumulate(sizes), strict=True)
        small = _SMALL_SHARE * sum(sizes)
        least = next((size for size, total in totals if total > small), 1)
        return {var: None for var in self._parameters if self._bytes(var) >= least}

    def _take(self, zone: Zone) -> None:
        self.chosen.ways |= zone.ways
        self.chosen.layouts |= zone.layouts
        self._free -= zone.ways.keys()

    def _zones(
        self, var: VarHandle, axis: int, seen: set[tuple[VarHandle, Layout]]
    ) -> Iterator[Zone]:
        """First in single elements, and then in the units that its obstacles suggest."""
        size = var.shape[axis]
        tries = [size] if type(size) is int and size >= self._width else []
        for units in tries:
            if (var, split := split_in_units(axis, size, units)) in seen:
                continue
            zone = self._spread({var: split})
            seen.update(zone.layouts.items())
            shapes = (x.shape for op in zone.obstacles for x in (*op.inputs, *op.outputs))
            hints = {math.gcd(units, n) for shape in shapes for n in shape if type(n) is int}
            tries += sorted(n for n in hints - {*tries} if n >= self._width)
            if var in zone.layouts:
                yield zone

    def _spread(self, seeds: Mapping[VarHandle, Split]) -> Zone:
        zone = Zone()
        # An op, and which of its values is split how.
        pending: deque[tuple[OpHandle, int, Split]] = deque()

        def lay_out(var: VarHandle, layout: Layout) -> None:
            zone.layouts[var] = layout
            if isinstance(layout, Split):
                # An op goes by its weights first, or those would have to be gathered.
                add = pending.extend if var in self._fed else pending.extendleft
                add((op, op.inputs.index(var), layout) for op in self._readers[var])

        def want(var: VarHandle, split: Split) -> None:
            """What is not made so is sliced, which costs nothing."""
            if var in zone.layouts or var in self.chosen.layouts or not self._allows(var, split):
                return
            if var.source is Source.PARAMETER:
                lay_out(var, split)
            elif (op := var.producer) and (var in self._learned or not self._readers[var][1:]):
                pending.append((op, len(op.inputs) + op.outputs.index(var), split))

        for seed in seeds.items():
            want(*seed)
        while pending:
            op, at, split = pending.popleft()
            if id(op) in zone.ways or id(op) not in self._free:
                continue
            given = [x if isinstance(x := zone.layouts.get(v), Split) else None for v in op.inputs]
            way = way_of(op, at, split, given, self._differentiated)
            if way is None or not all(map(self._allows, op.outputs, way.outputs)):
                zone.obstacles.append(op)
                continue
            zone.ways[id(op)] = way
            for var, layout in zip(op.outputs, way.outputs, strict=True):
                lay_out(var, layout)
            for var, layout in zip(op.inputs, way.inputs, strict=True):
                if isinstance(layout, Split):
                    want(var, layout)
        return zone

    def _allows(self, var: VarHandle, layout: Layout) -> bool:
        if var.source is Source.PARAMETER and var.name in self._fixed:
            return layout == self._fixed[var.name]
        if not isinstance(layout, Split):
            return True
        if self._requests.get(var, layout.axis) != layout.axis:
            return False
        if var.source is not Source.PARAMETER:
            return True
        is_plain = var.spec is not None and var.spec.is_dense and type(layout.runs) is int
        return is_plain and not any(map(needs_the_parameter_itself, self._readers[var]))

    def _price(self, zone: Zone) -> tuple[float, ...]:
        """Mainly the bytes in its collectives, for each byte of parameters that it splits.

        An all-gather sends half as much as an all-reduce. But it leaves the following ops
        undivided, so that only decides between equals, and then the parts' evenness does.
        """
        reduced, gathered, split, share = 0, 0, 1, 0.0
        for var, layout in zone.layouts.items():
            if isinstance(layout, Partial):
                reduced += self._bytes(var) + _MESSAGE_BYTES
            elif isinstance(layout, Split) and self._is_gathered(var, layout, zone):
                gathered += self._bytes(var) + _MESSAGE_BYTES
            if var.source is Source.PARAMETER and isinstance(layout, Split):
                units = (symbol := units_of(layout)) and symbol.hint
                split += self._bytes(var)
                share = max(share, math.ceil((units or 1) / self._width) / (units or 1))
        return (reduced + gathered) / split, reduced / split, share

    def _is_gathered(self, var: VarHandle, split: Split, zone: Zone) -> bool:
        for op in self._readers[var]:
            way = zone.ways.get(id(op)) or self.chosen.ways.get(id(op))
            wanted = way.inputs if way else [REPLICATED] * len(op.inputs)
            if any(x is var and own != split for x, own in zip(op.inputs, wanted, strict=True)):
                return True
        return var in self._outputs


def needs_the_parameter_itself(op: OpHandle) -> bool:
    """Through a gathered copy, its gradient would not be sparse, or not be added up in its loop."""
    if isinstance(op, WriteState) or runs_on_all(op):
        return False
    return isinstance(op, Embedding) or not op.pure or op.sub_graph is not None
