"""Putting a kernel in the place of each group of a GPU's ops. The graph stays as it is."""

from collections.abc import Sequence
from dataclasses import replace

from oarlock.devices.base.plan import Code
from oarlock.graph.graph import Graph
from oarlock.graph.kernels.formula import Extent, Formula, FormulaBuilder
from oarlock.graph.kernels.groups import Group, call_of, extent_of, find_groups, typed
from oarlock.graph.kernels.kernel import Kernel
from oarlock.graph.kernels.source import kernel_source
from oarlock.graph.placement.segments import Segment
from oarlock.handles.comm.transfer import TransferOpHandle
from oarlock.handles.ir.op_handle import Body, Emitter, OpHandle, Primitive
from oarlock.handles.ir.var_handle import Source, VarHandle


def with_kernels(segments: Sequence[Segment]) -> list[Segment]:
    kernels: dict[Formula, Kernel] = {}  # layers that are alike share theirs
    return [replace(segment, ops=_rewritten(segment.ops, kernels)) for segment in segments]


def _rewritten(ops: Sequence[OpHandle], kernels: dict[Formula, Kernel]) -> list[OpHandle]:
    places = {id(op): place for place, op in enumerate(ops)}
    at = [[op] for op in ops]
    for group in find_groups(ops):
        kernel = KernelOp(group, kernels)
        sends = [r for var in kernel.outputs for r in var.readers if type(r) is TransferOpHandle]
        for place in (*group.ops, *(places[id(send)] for send in sends)):
            at[place] = []
        at[max(group.ops)] = [kernel, *sends]
    return [op for here in at for op in here]


def with_listings(code: Code) -> Code:
    """Its kernels' CUDA follows its source as a comment, for `explain` to show."""
    kernels = {name: entry for name, entry in code.table.items() if isinstance(entry, Kernel)}
    text = "\n".join(kernel_source(kernel.formula, name) for name, kernel in kernels.items())
    comments = [f"# {line}".rstrip() for line in text.splitlines()]
    return replace(code, source="\n".join([code.source, *comments]))


class KernelOp(Primitive):
    """Calls a kernel. If that declines, it calls a function of the group's own ops."""

    def __init__(self, group: Group, kernels: dict[Formula, Kernel]) -> None:
        self._ops = ops = [op for _, op in sorted(group.ops.items())]
        members, made = set(map(id, ops)), dict.fromkeys(op.outputs[0] for op in ops)
        self.inputs = list(dict.fromkeys(v for op in ops for v in op.inputs if v not in made))
        self.outputs = [var for var in made if not members.issuperset(map(id, var.readers))]
        self.waits = list(dict.fromkeys(var for op in ops for var in op.waits))
        self.line, self.sub_scope, self.errstate = ops[-1].line, ops[-1].sub_scope, ops[-1].errstate
        formula = self._formula(group)
        self._kernel = kernels.setdefault(formula, Kernel(formula))

    @property
    def label(self) -> str:
        return f"the kernel that ends in {self._ops[-1].label}"

    def code(self, emit: Emitter, *args: str) -> str:
        launch = emit.call(self._kernel, "xp", *args)
        given = [x for x, var in zip(args, self.inputs, strict=True) if not _is_constant(var)]
        results = f"{launch} or {emit.call(emit.function(self._body()), 'micro', 'main', *given)}"
        return results if len(self.outputs) > 1 else f"({results})[0]"

    def _formula(self, group: Group) -> Formula:
        builder = FormulaBuilder(len(group.domain))
        arguments = {var: number for number, var in enumerate(self.inputs)}
        values: dict[VarHandle, int] = {}
        for op in self._ops:
            call, extent = call_of(op), extent_of(typed(op.outputs[0]).shape, group.domain)
            assert call is not None and extent is not None
            over = Extent.ALL if call.reduces else extent
            reads = [
                values[v] if v in values else builder.operand(arguments[v], typed(v), dtype, over)
                for v, dtype in zip(op.inputs, call.takes, strict=True)
            ]
            values[op.outputs[0]] = builder.step(call, reads, extent)
        return builder.formula([values[var] for var in self.outputs])

    def _body(self) -> Body:
        """On variables of its own, since the writer frees a variable after its last reader."""
        graph, copies = Graph(), dict[VarHandle, VarHandle]()
        for var in (*self.inputs, *(op.outputs[0] for op in self._ops)):
            source = Source.CONSTANT if _is_constant(var) else None
            copies[var] = VarHandle(var.name, var.spec, var.version, source, var.value)
        for op in self._ops:
            copy = op.detached()
            copy.inputs, copy.outputs = [copies[var] for var in op.inputs], [copies[op.outputs[0]]]
            copy.sub_scope = copy.errstate = None  # they hold for the whole call
            graph.link(copy)
        arguments = [copies[var] for var in self.inputs if not _is_constant(var)]
        return Body("one_by_one", arguments, graph.ops, [copies[var] for var in self.outputs])


def _is_constant(var: VarHandle) -> bool:
    return var.source is Source.CONSTANT
