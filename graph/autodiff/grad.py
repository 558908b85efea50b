"""The reverse pass. It knows no op: each one's rule is traced like the user's code."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.values import NUMBERS
from oarlock.graph.numpy_api.common import cast
from oarlock.graph.reach import ancestors, descendants, sources
from oarlock.graph.tracing.recorder import Recorder
from oarlock.graph.tracing.trace import blaming_the_user
from oarlock.graph.tracing.traced import Traced
from oarlock.graph.tracing.traced_rows import TracedRows
from oarlock.handles.comm.copy_cross_scope import CarryOpHandle, CopyCrossScopeOpHandle
from oarlock.handles.comm.transfer import AccumulateOpHandle
from oarlock.handles.control.routing import leave_branch
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import zeros
from oarlock.handles.ops.derivatives import gradient_dtype, is_foreign_float
from oarlock.handles.ops.shapes import unbroadcast

LOSS_SCALE = "@loss_scale"  # the feed from which the backward pass starts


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


def differentiated(ops: Sequence[OpHandle], loss: VarHandle, is_split: bool) -> set[VarHandle]:
    """The values that get a gradient: those on a way from a parameter to the loss.

    In a batch that is split, a way may lead from what is handed on to the next piece's `carry`.
    """
    carries = {op.name: op.outputs[0] for op in ops if isinstance(op, CarryOpHandle)}
    copies = [op for op in ops if isinstance(op, CopyCrossScopeOpHandle) and op.name in carries]
    links = [(op.inputs[0], carries[op.name]) for op in copies] if is_split else []
    active = depends_on_parameters(ops)
    while more := [
        carried for given, carried in links if given in active and carried not in active
    ]:
        active = depends_on_parameters(ops, [*active, *more])

    def passes_gradient(op: OpHandle) -> bool:
        return op.differentiable and not active.isdisjoint(op.outputs)

    needed = ancestors(ops, [loss], passes_gradient)
    while more := [given for given, carried in links if carried in needed and given not in needed]:
        needed = ancestors(ops, [*needed, *more], passes_gradient)
    return active & needed


def differentiate(recorder: Recorder, loss: VarHandle, is_split: bool) -> VarHandle | None:
    """Append the ops that add LOSS_SCALE times the loss's gradient to each parameter's.

    If it returns a value, the gradients still lack that factor.
    """
    graph = recorder.graph
    ops = graph.live_ops(graph.outputs)
    active = differentiated(ops, loss, is_split)
    if loss not in active:
        return None
    carries = [op for op in ops if isinstance(op, CarryOpHandle) and op.outputs[0] in active]
    for carry in carries:
        if carry.inputs[0] in active:
            recorder.signature.settle_carried(carry.name)
    returning = {carry.name for carry in carries} if is_split else set()
    scale = graph.add_source(LOSS_SCALE, Spec((), float, weak=True), Source.WHOLE, loss.once)
    backward, fed = Backward(recorder, active), descendants(ops, sources(ops, Source.FEED))
    with recorder.installed():
        start, factor = _put_off(recorder, ops, active, loss)
        for op in reversed(ops):
            with backward.at(op):
                if op is start.producer:
                    backward.contribute(start, recorder.stand_in(scale))
                if isinstance(op, CopyCrossScopeOpHandle) and op.name in returning:
                    backward.through_copy(op)
                gs = backward.through(op)
            if not fed.isdisjoint(op.outputs):
                graph.activation_gradients.update(g.handle for g in gs if isinstance(g, Traced))
    return factor


def _put_off(
    recorder: Recorder, ops: Sequence[OpHandle], active: set[VarHandle], loss: VarHandle
) -> tuple[VarHandle, VarHandle | None]:
    """Where the backward pass starts, and the factor that it then lacks.

    The slope of a loss such as sqrt(mean) is known only after every piece's forward pass. But the
    backward pass is linear, so it can start at the mean at once and be scaled afterwards.
    """
    learned = descendants(ops, sources(ops, Source.PARAMETER))
    joins = (op for op in ops if op.crosses and op.once and op.inputs[0] in learned)
    late = descendants(ops, [var for op in joins for var in op.outputs])
    start, factor, product = loss, None, None
    for end, stretch, beginning in _stretches(ops, active, loss):
        backward, first = Backward(recorder, active), len(recorder.graph.ops)
        for op in stretch:
            with backward.at(op):
                if op is end.producer:
                    backward.contribute(end, 1.0)
                backward.through(op)
        with backward.at(stretch[-1]):
            slope = cast(backward.total(beginning), float)
            is_late = any(not late.isdisjoint(op.inputs) for op in recorder.graph.ops[first:])
            product = slope if product is None else product * slope
        if is_late:
            start, factor = beginning, product.handle
    return start, factor


def _stretches(
    ops: Sequence[OpHandle], active: set[VarHandle], loss: VarHandle
) -> Iterator[tuple[VarHandle, list[OpHandle], VarHandle]]:
    """From the loss backwards, the ops between the scalars that all its gradient goes through."""
    end, stretch, pending = loss, [], {loss}
    for op in reversed(ops):
        if pending.isdisjoint(op.outputs):
            continue
        pending = pending.difference(op.outputs) | active.intersection(op.inputs)
        if op.crosses or not (op.once and op.pure) or op.sub_graph or op.sub_scope:
            return
        if any(var.source for var in pending):
            return
        stretch.append(op)
        (var, *others) = pending
        if not others and var.spec and not var.shape and var.spec.dtype.kind == "f":
            yield end, stretch, var
            end, stretch = var, []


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
        outer = recorder.differentiating, recorder.stage, recorder.once
        recorder.differentiating, recorder.stage, recorder.once = op, op.stage, op.once
        with recorder.within(op.sub_scope), blaming_the_user(op.line):
            yield
        recorder.differentiating, recorder.stage, recorder.once = outer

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
                with self._recorder.beside(var):
                    self.contribute(var, g)
        return gs

    def through_copy(self, op: CopyCrossScopeOpHandle) -> None:
        (var,) = op.inputs
        if var in self._active and var.spec is not None:
            self.contribute(var, op.gradient(zeros(var.shape, gradient_dtype(var.spec.dtype))))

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
            stage = recorder.stage
            stage = (stage or 0) % recorder.graph.width if recorder.is_cut_automatically else stage
            parts[stage] = parts[stage] + g if stage in parts else g

    def total(self, var: VarHandle) -> Any:
        if var not in self._parts:
            return var.spec and zeros(var.spec.shape, gradient_dtype(var.spec.dtype))
        first, *others = self._parts.pop(var).values()
        return sum(others, first)
