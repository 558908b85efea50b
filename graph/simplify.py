"""Taking needless work out of a traced graph. Ops that lose their readers are dropped later."""

from collections.abc import Hashable

from oarlock.devices.base.values import NUMBERS
from oarlock.graph.graph import Graph
from oarlock.graph.stages import assign_stages
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Shape, hint
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.elementwise import Ufunc
from oarlock.handles.ops.shapes import Broadcast


def simplify(graph: Graph) -> None:
    """Within each pass of a stage, compute nothing twice, and leave broadcasting to the ufuncs."""
    ops = graph.live_ops(graph.outputs)
    firsts: dict[Hashable, OpHandle] = {}
    same: dict[VarHandle, VarHandle] = {}
    for op, stage in zip(ops, assign_stages(ops), strict=True):
        op.stage = stage  # or it might follow its new inputs elsewhere
        inputs = [same.get(var, var) for var in op.inputs]
        graph.rewire(op, _unbroadcast(op, inputs) if type(op) is Ufunc else inputs)
        key = op.cse_key
        if key is None or op.sub_scope or op.errstate or op.signals:
            continue
        first = firsts.setdefault((key, stage, op.backward, op.once, *map(identity, inputs)), op)
        for result, earlier in zip(op.outputs, first.outputs, strict=True):
            if earlier is not result and earlier.spec == result.spec:
                same[result] = earlier
                if result in graph.activation_gradients:
                    graph.activation_gradients.add(earlier)


def identity(var: VarHandle) -> Hashable:
    """A number is a new constant each time that it is written. Its text tells 0.0 from -0.0."""
    is_told_by_text = type(var.value) in NUMBERS and var.value == var.value  # a NaN has a sign too
    return repr(var.value) if is_told_by_text else var


def _unbroadcast(op: OpHandle, inputs: list[VarHandle]) -> list[VarHandle]:
    """`inputs`, with what was broadcast to another's shape as it was before."""
    for number, var in enumerate(inputs):
        maker = var.producer
        if type(maker) is Broadcast and (maker.stage, maker.backward) == (op.stage, op.backward):
            source, others = maker.inputs[0], inputs[:number] + inputs[number + 1 :]
            shapes = [other.spec.shape for other in others if other.spec]
            if maker.shape in shapes and _surely_stretches(source.spec, maker.shape):
                return [*inputs[:number], source, *inputs[number + 1 :]]
    return inputs


def _surely_stretches(spec: Spec | None, shape: Shape) -> bool:
    """If the data decides a size, the broadcast is also the check that it fits."""
    if spec is None or spec.weak:
        return False
    pairs = zip(reversed(spec.shape), reversed(shape), strict=False)
    return all(a in (1, b) or None not in (hint(a), hint(b)) for a, b in pairs)
