"""The reverse pass. It knows no op: each one's rule is traced like the user's code."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.values import NUMBERS
from oarlock.graph.numpy_api.common import cast
from oarlock.graph.stages import assign_stages
from oarlock.graph.tracing.recorder import Recorder
from oarlock.graph.tracing.trace import blaming_the_user
from oarlock.graph.tracing.traced import Traced
from oarlock.graph.tracing.traced_rows import TracedRows
from oarlock.handles.comm.transfer import AccumulateOpHandle
from oarlock.handles.control.routing import leave_branch
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import zeros
from oarlock.handles.ops.derivatives import gradient_dtype, is_foreign_float
from oarlock.handles.ops.embedding import Embedding
from oarlock.handles.ops.shapes import unbroadcast

WEIGHT = "@weight"  # the feed that says how much a micro-batch counts


def depends_on_parameters(
    ops: Sequence[OpHandle], known: Iterable[VarHandle] = ()
) -> set[VarHandle]:
    """The values through which a gradient could reach a parameter, or one of `known`."""
    active = set(filter(_is_inexact, known))
    for op in ops:
        trained = (v for v in op.inputs if v.source is Source.PARAMETER and not v.is_frozen)
        active |= {v for v in trained if _is_inexact(v) and v.spec}
        if op.differentiable and not active.isdisjoint(op.inputs):
            active.update(filter(_is_inexact, op.outputs))
    return active


def _is_inexact(var: VarHandle) -> bool:
    return var.spec is None or var.spec.dtype.kind in "fc" or is_foreign_float(var.spec.dtype)


def _depends_on_feeds(ops: Sequence[OpHandle]) -> set[VarHandle]:
    fed: set[VarHandle] = set()
    for op in ops:
        if any(var.source is Source.FEED or var in fed for var in op.inputs):
            fed.update(op.outputs)
    return fed


def differentiate(recorder: Recorder, loss: VarHandle) -> None:
    """Append the ops that add WEIGHT times the loss's gradient to each parameter's."""
    graph = recorder.graph
    ops = graph.live_ops(graph.outputs)
    for op, stage in zip(ops, assign_stages(ops), strict=True):
        op.stage = stage
    _look_up_at_home(ops)
    active = depends_on_parameters(ops)
    if loss not in active:
        return
    weight = recorder.stand_in(graph.input(WEIGHT, Spec((), float, weak=True)))
    backward, fed = Backward(recorder, active), _depends_on_feeds(ops)
    recorder.pin_sizes = False
    with recorder.installed():
        for op in reversed(ops):
            with backward.at(op):
                if op is loss.producer:
                    backward.contribute(loss, weight)
                gs = backward.through(op)
            if not fed.isdisjoint(op.outputs):
                graph.activation_gradients.update(g.handle for g in gs if isinstance(g, Traced))


def _look_up_at_home(ops: Sequence[OpHandle]) -> None:
    """Ids go to a table and rows come back, so that it need not be lent whole in every step."""
    readers: defaultdict[VarHandle, list[OpHandle]] = defaultdict(list)
    for op in ops:
        for var in op.inputs:
            if var.source is Source.PARAMETER:
                readers[var].append(op)
    for table, (first, *others) in readers.items():
        lookups = [op for op in others if isinstance(op, Embedding) and op.inputs[0] is table]
        borrowers = {op.stage for op in others if op not in lookups} if lookups else set()
        for op in lookups:
            op.stage = op.stage if op.stage in borrowers else first.stage


class Backward:
    """The gradients so far of a graph's values, or of a body's."""

    def __init__(self, recorder: Recorder, active: set[VarHandle]) -> None:
        self._recorder = recorder
        self._active = active
        self._scope = recorder.scope  # no gradient is taken further out than this
        # Each stage sums its own part of a gradient, so that one value crosses to the producer.
        self._parts: defaultdict[VarHandle, dict[int | None, Traced]] = defaultdict(dict)

    @contextmanager
    def at(self, op: OpHandle) -> Iterator[None]:
        """Ops within this block are marked as `op`'s gradient."""
        recorder = self._recorder
        outer = recorder.differentiating, recorder.stage
        recorder.differentiating, recorder.stage = op, op.stage
        with recorder.within(op.sub_scope), blaming_the_user(op.line):
            yield
        recorder.differentiating, recorder.stage = outer

    def has_gradient(self, var: VarHandle) -> bool:
        return var in self._parts

    def through(self, op: OpHandle) -> list[Any]:
        """Pass the gradients of its results, which it returns, on to its inputs."""
        if not any(map(self.has_gradient, op.outputs)):
            return []
        gs = [self.total(var) for var in op.outputs]
        outs = [self._recorder.stand_in(var) for var in op.outputs]
        args = [
            var.value if type(var.value) in NUMBERS else self._recorder.stand_in(var)
            for var in op.inputs
        ]
        wanted = [var in self._active for var in op.inputs]
        for var, g in zip(op.inputs, op.grads(wanted, gs, outs, *args), strict=True):
            if g is not None:
                self.contribute(var, g)
        return gs

    def contribute(self, var: VarHandle, g: Any) -> None:
        assert var.spec is not None
        if is_foreign_float(var.spec.dtype) and var.source is Source.PARAMETER:
            raise TraceError(
                f"the parameter {var.name} is {var.spec.dtype}, in which small updates are lost. "
                "Keep it in float32 and convert it with astype, or freeze it"
            )
        if var.spec.dtype.kind == "c" and var.source is Source.PARAMETER:
            raise TraceError(
                f"the parameter {var.name} is complex. Keep two real ones, and write a + 1j * b"
            )
        if not isinstance(g, TracedRows):
            g = cast(g, None)
            g = g.real if g.dtype.kind == "c" != var.spec.dtype.kind else g
            g = cast(unbroadcast(g, var.spec.shape), gradient_dtype(var.spec.dtype))
        if var.source is Source.PARAMETER:
            bind(AccumulateOpHandle(var.name), g)
            return
        recorder = self._recorder
        here, home = recorder.scope, var.producer and var.producer.sub_scope
        home = home if home and home.is_within(self._scope) else self._scope
        leaves = here is not home and here is not None and here.is_within(home)
        with recorder.within(home if leaves else here):
            g = leave_branch(g) if leaves else g
            parts = self._parts[var]
            # Blocks that may yet become one stage keep a single sum, which passes through them.
            stage = None if recorder.is_cut_automatically else recorder.stage
            parts[stage] = parts[stage] + g if stage in parts else g

    def total(self, var: VarHandle) -> Any:
        if var not in self._parts:
            return var.spec and zeros(var.spec.shape, gradient_dtype(var.spec.dtype))
        first, *others = self._parts.pop(var).values()
        return sum(others, first)
