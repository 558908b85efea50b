"""The verifier. A pass that leaves a graph which fails here has a bug."""

from collections.abc import Collection, Sequence

from oarlock.graph.graph import Graph
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Dim, data_symbols, hint
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle


class InvalidGraphError(AssertionError):
    """Oarlock's own fault, and never the user's."""


# By their ids, the ops and specs whose types have been checked. This keeps each id its own.
Typed = dict[tuple[int, ...], object]


def verify(graph: Graph, typed: Typed | None = None) -> None:
    """Check single assignment, order, scopes and types, in sub-graphs too."""
    _verify(graph.live_ops(graph.outputs), (), graph.outputs, {} if typed is None else typed)


def _verify(
    ops: Sequence[OpHandle],
    arguments: Collection[VarHandle],
    results: Sequence[VarHandle],
    typed: Typed,
) -> None:
    defined = set(arguments)
    for op in ops:
        if problem := _problem_of_inputs(op, defined) or _problem_of_types(op, typed):
            raise InvalidGraphError(f"{op!r}, from {op.line}, {problem}")
        for var in (*op.outputs, *op.signals):
            if var in defined or var.producer is not op or var.source or var.once != op.once:
                raise InvalidGraphError(f"{op!r} is not the one producer of {var!r}")
            defined.add(var)
        if (body := op.sub_graph) is not None:
            _verify(body.ops, body.arguments, body.results, typed)
    for var in results:
        if var.source is None and var not in defined:
            raise InvalidGraphError(f"nothing produces the result {var!r}")


def _problem_of_inputs(op: OpHandle, defined: Collection[VarHandle]) -> str | None:
    for var in (*op.inputs, *op.waits):
        if var.source is None and var not in defined:
            return f"reads {var!r} before it is written"
        is_in_both = var.source in (Source.PARAMETER, Source.CONSTANT)
        if not is_in_both and (var.once != op.once) != (op.crosses and var in op.inputs):
            return f"reads {var!r} from the wrong scope"
    if not (needed := {s.name for s in op.symbols() if s.hint is None}):
        return None
    measured = {getattr(var.producer, "symbol", None) for var in op.waits}
    born = data_symbols(tuple(var.shape for var in op.outputs))
    if missing := needed - measured - {*born}:
        return f"needs the sizes {missing}, but does not wait for them"
    return None


def _problem_of_types(op: OpHandle, typed: Typed) -> str | None:
    parts = [op, *[var.spec for var in (*op.inputs, *op.outputs)]]
    if typed.setdefault(tuple(map(id, parts)), parts) is not parts:
        return None
    inferred = op.infer(*[var.spec for var in op.inputs])
    if inferred is None:
        return None
    specs = [inferred] if isinstance(inferred, Spec) else inferred
    if len(specs) != len(op.outputs) or not all(map(_agrees, specs, op.outputs)):
        return f"gives {[*specs]}, and not {[var.spec for var in op.outputs]}"
    return None


def _agrees(spec: Spec | None, var: VarHandle) -> bool:
    if spec is None or var.spec is None:
        return spec is var.spec
    is_alike = spec.with_shape(var.shape) == var.spec and spec.ndim == var.spec.ndim
    return is_alike and all(map(_may_be_equal, spec.shape, var.shape))


def _may_be_equal(a: Dim | None, b: Dim) -> bool:
    return a is None or bool(data_symbols((a, b))) or hint(a) == hint(b)
