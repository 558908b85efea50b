"""Putting a kernel in the place of each group of a device's ops. The graph stays as it is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from oarlock.devices.base.plan import Code
from oarlock.graph.graph import Graph
from oarlock.graph.kernels.backends import KernelClass, kernels_of
from oarlock.graph.kernels.calls import formula_of, is_number
from oarlock.graph.kernels.formula import Formula
from oarlock.graph.kernels.groups import Group, can_follow, find_groups
from oarlock.graph.kernels.kernel import Kernel
from oarlock.graph.placement.segments import Segment
from oarlock.handles.comm.transfer import TransferOpHandle
from oarlock.handles.ir.op_handle import Body, Emitter, OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle

Maker = Callable[[Formula], Kernel[Any]]


def with_kernels(segments: Sequence[Segment]) -> Sequence[Segment]:
    """They are one device's."""
    kernels = kernels_of(segments[0].place)
    if kernels is None:
        return segments
    make = cache(kernels)  # layers that are alike share theirs
    return [replace(segment, ops=_rewritten(segment.ops, kernels, make)) for segment in segments]


def _rewritten(ops: Sequence[OpHandle], kernels: KernelClass, make: Maker) -> list[OpHandle]:
    places = {id(op): place for place, op in enumerate(ops)}
    at = [[op] for op in ops]
    for group in find_groups(ops, kernels):
        kernel, last = KernelOp(group, kernels, make), max(group.calls)
        readers = (places.get(id(r), last) for v in kernel.outputs for r in v.readers)
        following = sorted(place for place in readers if place < last and can_follow(ops[place]))
        for place in (*group.calls, *following):
            at[place] = []
        at[last] = [kernel, *(ops[place] for place in following)]
    return [op for here in at for op in here]


def with_listings(code: Code) -> Code:
    """What its kernels do follows its source as a comment, for `explain` to show."""
    listings = [
        entry.listing(name) for name, entry in code.table.items() if isinstance(entry, Kernel)
    ]
    comments = [f"# {line}".rstrip() for line in "\n".join(listings).splitlines()]
    return replace(code, source="\n".join([code.source, *comments]))


class KernelOp(OpHandle):
    """Calls a kernel. If that declines, it calls a function of the group's own ops."""

    def __init__(self, group: Group, kernels: KernelClass, make: Maker) -> None:
        calls = [group.calls[place] for place in sorted(group.calls)]
        self.ops = ops = [op for op, _ in calls]
        members, made = set(map(id, ops)), dict.fromkeys(op.outputs[0] for op in ops)
        self._read = list(dict.fromkeys(v for op in ops for v in op.inputs if v not in made))
        self.inputs = [v for v in self._read if not (kernels.inlines_constants and is_number(v))]
        self.outputs: list[VarHandle] = [
            var for var in made if not members.issuperset(map(id, var.readers))
        ]
        if (
            kernels.overwrites
        ):  # the first result, so that should be a whole one, and best a sent one
            self.outputs.sort(key=lambda var: (var.shape != group.domain, not _is_sent(var)))
            self.writes_anywhere = self.outputs[0].shape == group.domain
            self.overwrites = range(len(self.inputs) * self.writes_anywhere)
        self.waits = list(dict.fromkeys(var for op in ops for var in op.waits))
        self.line, self.sub_scope = ops[-1].line, ops[-1].sub_scope
        self._kernel = make(formula_of(calls, group.domain, self.inputs, self.outputs))

    @property
    def label(self) -> str:
        return f"the kernel that ends in {self.ops[-1].label}"

    def code(self, emit: Emitter, *args: str) -> str:
        launch = emit.call(self._kernel, "xp", *args, *[f"out=[{emit.out}]"] * bool(emit.out))
        given = [x for x, var in zip(args, self.inputs, strict=True) if not _is_constant(var)]
        results = f"{launch} or {emit.call(emit.function(self._body()), 'micro', 'main', *given)}"
        return results if len(self.outputs) > 1 else f"({results})[0]"

    def _body(self) -> Body:
        """On variables of its own, since the writer frees a variable after its last reader."""
        graph, copies = Graph(), dict[VarHandle, VarHandle]()
        for var in (*self._read, *(op.outputs[0] for op in self.ops)):
            source = Source.CONSTANT if _is_constant(var) else None
            copies[var] = VarHandle(var.name, var.spec, var.version, source, var.value)
        for op in self.ops:
            copy = op.detached()
            copy.inputs, copy.outputs = [copies[var] for var in op.inputs], [copies[op.outputs[0]]]
            copy.sub_scope = None  # it holds for the whole call
            graph.link(copy)
        arguments = [copies[var] for var in self.inputs if not _is_constant(var)]
        return Body("one_by_one", arguments, graph.ops, [copies[var] for var in self.outputs])


def _is_sent(var: VarHandle) -> bool:
    return any(isinstance(reader, TransferOpHandle) for reader in var.readers)


def _is_constant(var: VarHandle) -> bool:
    return var.source is Source.CONSTANT
