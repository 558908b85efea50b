"""Cutting a graph into segments, and putting a transfer on every edge between two devices."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from oarlock.devices.base.place import DRIVER, Place
from oarlock.graph.graph import Graph
from oarlock.graph.ordering import CircularError, in_order
from oarlock.graph.placement.devices import Placement
from oarlock.graph.placement.layers import layers_of
from oarlock.graph.placement.sharding import Sharding
from oarlock.graph.placement.weight_pass import weight_ops, with_own_names
from oarlock.graph.stages import assign_stages
from oarlock.handles.comm.transfer import AccumulateOpHandle, TransferOpHandle
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle

_NAMES = {"F": "forward", "B": "backward", "BW": "backward", "W": "weight_gradient"}
_MOST_BURSTS = 4  # of a stage: each cut costs every micro-batch, and only the last gains


@dataclass(eq=False)
class Segment:
    """The ops of one stage between two waits: one visit of one of its passes."""

    kind: str  # of its action
    stage: int
    visit: int
    place: Place
    ops: list[OpHandle] = field(default_factory=list)
    after: set["Segment"] = field(default_factory=set)
    phase: int = 1
    depth: int = 0  # how many times its pass changes its group of devices on the way here
    part: int | None = None  # which device of its stage it runs on, if that has several

    @property
    def group(self) -> int:
        """The rank of its stage's first device."""
        return self.place.rank - (self.part or 0)

    @property
    def backward(self) -> bool:
        return self.kind != "F"

    @property
    def once(self) -> bool:
        return self.phase % 2 == 0

    @property
    def sweep(self) -> tuple[int, bool]:
        """Equal for the segments of one pass within one phase."""
        return self.phase, self.backward

    @cached_property
    def name(self) -> str:
        visit = f"_visit{self.visit}" if self.visit else ""
        part = "" if self.part is None else f"_part{self.part}"
        return f"{'whole_' * self.once}{_NAMES[self.kind]}{self.stage}{part}{visit}"


class Lowering(NamedTuple):
    """How a program's graphs are cut into segments."""

    placement: Placement
    splits: bool = False  # the backward pass into B and W
    # A segment ends once it has given more bytes of gradients than this, so that they can be sent.
    burst: float = math.inf
    # Of a schedule made by hand: when the F and the B of each stage come on their device.
    turns: Mapping[tuple[str, int], int] = {}


@dataclass
class Placed:
    graph: Graph
    stages: int
    segments: list[Segment]  # each after those it waits for
    parameters: dict[str, list[Place]]  # the devices that read each; the first to read it leads


def place_graph(
    graph: Graph, outputs: Sequence[VarHandle], stages: int, lowering: Lowering, sharding: Sharding
) -> Placed:
    """A copy of what `outputs` and the effects need, with a device for every op and value."""
    ops = graph.live_ops(outputs)
    assigned = assign_stages(ops)
    placement, width = lowering.placement, graph.width
    stages = max([stages, *(stage // width + 1 for stage in assigned)])
    places = {
        stage: placement.group(placement.of(stage // width, stages))[stage % width]
        for stage in dict.fromkeys(assigned)
    }
    weights = weight_ops(ops, graph.activation_gradients) if lowering.splits else set()
    if weights:
        ops = with_own_names(graph, ops, weights, places)
        assigned = assign_stages(ops)
    if any(op.branch_rows is not None for op in ops):
        ops, assigned = _branches_side_by_side(ops, assigned, places)
    readers: defaultdict[VarHandle, dict[Place, None]] = defaultdict(dict)
    for op, stage in zip(ops, assigned, strict=True):
        for var in (*op.inputs, *op.waits):
            readers[var][places[stage]] = None
    for var in outputs:
        readers[var][DRIVER] = None
    backward = "B" if lowering.splits else "BW"
    kinds = ["W" if id(op) in weights else backward if op.backward else "F" for op in ops]
    layers = layers_of(ops, assigned, sharding)
    segments = _segments(ops, kinds, assigned, places, lowering.burst, layers)
    for segment in segments if width > 1 else ():
        segment.stage, segment.part = divmod(segment.stage, width)
    segments = _in_turn(segments, lowering.turns) if lowering.turns else segments
    for once in (False, True):
        _chain([segment for segment in segments if segment.once == once])
    _measure_depths(segments)
    copier = _Copier(readers)
    for segment in segments:
        segment.ops = [new for op in segment.ops for new in copier.copy(op, segment)]
    copier.graph.outputs = [copier.on(var, DRIVER) for var in outputs]
    parameters = {v.name: list(on) for v, on in readers.items() if v.source is Source.PARAMETER}
    return Placed(copier.graph, stages, segments, parameters)


def _branches_side_by_side(
    ops: list[OpHandle], stages: list[int], places: dict[int, Place]
) -> tuple[list[OpHandle], list[int]]:
    """Reorder so that a device first feeds other devices' branches, then works, and then waits."""
    numbers = {id(op): number for number, op in enumerate(ops)}
    after = {
        number: [numbers[id(var.producer)] for var in (*op.inputs, *op.waits) if var.producer]
        for number, op in enumerate(ops)
    }
    feeding: set[int] = set()
    waiting: set[int] = set()
    for number in reversed(after):
        for earlier in after[number] if ops[number].branch_rows is not None else ():
            if ops[earlier].backward != ops[number].backward:
                continue
            is_remote = places[stages[earlier]] != places[stages[number]]
            if is_remote:
                waiting.add(number)
            if is_remote or number in feeding:
                feeding.add(earlier)

    def priority(number: int) -> tuple[bool, int, int]:
        return ops[number].backward, (number in waiting) - (number in feeding), number

    order = in_order(after, priority, str)
    return [ops[number] for number in order], [stages[number] for number in order]


class _Draft:
    """A segment while ops join it. It waits at its start and sends at its end."""

    def __init__(self, segment: Segment, burst: float) -> None:
        self.segment = segment
        self.settled = 0  # the op at which it got its last dependency
        self.layer: int | None = None  # whose shards are gathered for it
        self._readers: dict[int, Place] = {}  # the other stages of its pass that it sends to
        self._has_worked = False
        self._room = burst  # for gradients

    def must_end_before(self, op: OpHandle, awaited: set[Segment]) -> bool:
        """Whether taking `op`, which needs these other stages' segments, would hold anyone up."""
        here, awaited = self.segment.place, awaited - self.segment.after
        if awaited and self._readers:
            return True  # they may be waiting for us
        if self._has_worked and any(other.place != here for other in awaited):
            return True
        if self._room < 0 and not isinstance(op, AccumulateOpHandle):
            return True
        return _is_costly(op) and any(place != here for place in self._readers.values())

    def is_beside(self, layer: int | None) -> bool:
        return None not in (layer, self.layer) and layer != self.layer

    def add(self, op: OpHandle, readers: dict[int, Place]) -> None:
        self.segment.ops.append(op)
        self._readers |= readers
        self._has_worked |= _is_costly(op)
        self._room -= _gradient_bytes(op)


def _is_costly(op: OpHandle) -> bool:
    return op.costly or op.branch_rows is not None


def _gradient_bytes(op: OpHandle) -> int:
    return op.nbytes if isinstance(op, AccumulateOpHandle) else 0


def _segments(
    ops: list[OpHandle],
    kinds: list[str],
    stages: list[int],
    places: dict[int, Place],
    burst: float,
    layers: Mapping[int, int],
) -> list[Segment]:
    """An op joins its stage's latest segment, unless that must end or is of another layer."""
    passes = {
        id(op): ((op.phase, op.backward), stage) for op, stage in zip(ops, stages, strict=True)
    }
    gradients: defaultdict[int, int] = defaultdict(int)
    for op, stage in zip(ops, stages, strict=True):
        gradients[stage] += _gradient_bytes(op)
    latest: dict[tuple[str, int, int], _Draft] = {}
    visits: defaultdict[tuple[str, int, bool], Iterator[int]] = defaultdict(itertools.count)
    drafts, home = [], dict[int, Segment]()
    for number, (op, kind) in enumerate(zip(ops, kinds, strict=True)):
        key = sweep, stage = passes[id(op)]
        sources = {home[id(var.producer)] for var in (*op.inputs, *op.waits) if var.producer}
        awaited = {s for s in sources if s.sweep == sweep and s.stage != stage}
        draft = latest.get((kind, stage, op.phase))
        layer = layers.get(id(op))
        if draft is None or draft.must_end_before(op, awaited) or draft.is_beside(layer):
            segment = Segment(
                kind, stage, next(visits[kind, stage, op.once]), places[stage], phase=op.phase
            )
            draft = latest[kind, stage, op.phase] = _Draft(
                segment, max(burst, gradients[stage] // _MOST_BURSTS)
            )
            drafts.append(draft)
        segment = home[id(op)] = draft.segment
        draft.layer = draft.layer if layer is None else layer
        if not segment.ops or not awaited <= segment.after:
            draft.settled = number
        segment.after |= sources - {segment}
        readers = {passes.get(id(r), key) for v in (*op.outputs, *op.signals) for r in v.readers}
        draft.add(op, {s: places[s] for theirs, s in readers - {key} if theirs == sweep})
    drafts.sort(key=lambda d: (d.segment.sweep, d.segment.kind == "W", d.settled))
    return [draft.segment for draft in drafts]


def _in_turn(segments: list[Segment], turns: Mapping[tuple[str, int], int]) -> list[Segment]:
    """Reorder each pass, so that independent stages of one device go as the schedule has them."""
    numbers = {segment: number for number, segment in enumerate(segments)}
    after = {numbers[s]: [numbers[other] for other in s.after] for s in segments}
    rows: defaultdict[tuple[Place, str, int], list[int]] = defaultdict(list)
    for segment in sorted(segments, key=lambda s: turns.get((s.kind[0], s.stage), 0)):
        rows[segment.place, segment.kind, segment.phase].append(numbers[segment])
    for earlier, later in (pair for row in rows.values() for pair in itertools.pairwise(row)):
        after[later].append(earlier)
    with suppress(CircularError):  # which ordering the units shows in the schedule's own terms
        return [segments[number] for number in in_order(after, int, str)]
    return segments


def _chain(segments: list[Segment]) -> None:
    """A fixed order on each device lets the code know which reader of a value is the last.

    A W only follows its own stage, so that the schedule is free to put it off.
    """
    on_device: dict[Place, Segment] = {}
    before_last_pass: dict[Place, Segment] = {}
    of_stage: dict[tuple[int, int | None], Segment] = {}  # in the backward pass
    for segment in segments:
        if segment.kind == "W":
            previous = of_stage.get((segment.stage, segment.part))
            if previous is None or previous.phase < segment.phase:
                previous = before_last_pass.get(segment.place)
        else:
            previous, on_device[segment.place] = on_device.get(segment.place), segment
        if previous is not None:
            segment.after.add(previous)
        if segment.backward:
            of_stage[segment.stage, segment.part] = segment
        if segment.sweep < segments[-1].sweep:
            before_last_pass[segment.place] = segment


def _measure_depths(segments: list[Segment]) -> None:
    for segment in segments:
        same_pass = (s for s in segment.after if s.sweep == segment.sweep)
        segment.depth = max((s.depth + (s.group != segment.group) for s in same_pass), default=0)
    # What only prepares for a gradient, as recomputing does, must not run long before that comes.
    awaited = {s for segment in segments for s in segment.after if s.group != segment.group}
    following: dict[tuple[Place, int], Segment] = {}
    for segment in reversed([s for s in segments if s.kind in ("B", "BW")]):
        key = segment.place, segment.phase
        if segment not in awaited and not segment.depth and key in following:
            segment.depth = following[key].depth
        following[key] = segment


class _Copier:
    def __init__(self, readers: defaultdict[VarHandle, dict[Place, None]]) -> None:
        self.graph = Graph()
        self._readers = readers
        self._copies: dict[tuple[VarHandle, Place], VarHandle] = {}

    def on(self, var: VarHandle, place: Place) -> VarHandle:
        if (var, place) not in self._copies:
            copy = type(var)(var.name, var.spec, var.version, var.source, var.value)
            copy.graph, copy.place, copy.once = self.graph, place, var.once
            self.graph.vars.append(copy)
            self._copies[var, place] = copy
        return self._copies[var, place]

    def copy(self, op: OpHandle, segment: Segment) -> list[OpHandle]:
        """The op on its device, followed by the transfers of its results."""
        here = segment.place
        copy = op.detached()
        copy.inputs, copy.waits, copy.outputs, copy.signals = (
            [self.on(var, here) for var in edges]
            for edges in (op.inputs, op.waits, op.outputs, op.signals)
        )
        copies = [copy]
        for var in (*op.outputs, *op.signals):
            for there in self._readers[var]:
                if there != here:
                    transfer = TransferOpHandle()
                    transfer.inputs, transfer.outputs = [self.on(var, here)], [self.on(var, there)]
                    transfer.line, transfer.backward = op.line, op.backward
                    transfer.once, transfer.phase = op.once, op.phase
                    copies.append(transfer)
        for new in copies:
            new.stage, new.place = segment.stage, here
            self.graph.link(new)
        return copies
