"""A function of the runtime's own as one kernel, such as an optimizer's update."""

from collections.abc import Callable, Sequence
from typing import Any

import oarlock.graph.numpy_api  # noqa: F401
from oarlock.devices.base.values import NUMBERS, Array, array_module
from oarlock.graph.graph import Graph
from oarlock.graph.kernels.backends import KernelClass
from oarlock.graph.kernels.calls import formula_of, is_number, typed
from oarlock.graph.kernels.groups import Finder, tally_of
from oarlock.graph.tracing.recorder import Recorder
from oarlock.graph.tracing.signature import Inputs, Signature, SizeHistory
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.elementwise import PYTHON_OPERATORS, PythonArithmetic


class Fused:
    """A pure function of arrays and Python numbers, which returns a list of new arrays.

    It is traced on its device, once for each dtype and pattern of broadcasting, so it must not
    look at sizes. Like a kernel, a call returns None if it has done nothing: if the function does
    not trace, or is more than one kernel and arithmetic on the numbers.
    """

    def __init__(self, function: Callable[..., Sequence[Array]], kernels: KernelClass) -> None:
        self._function, self._kernels = function, kernels
        self._traces: dict[tuple[Any, ...], _Trace | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self._function, self._kernels)

    def __call__(self, *args: Any, out: Sequence[Array] = ()) -> Sequence[Array] | None:
        """The first argument is an array. `out` is only for a function with no reduction."""
        key = tuple([type(x) if type(x) in NUMBERS else _pattern(x) for x in args])
        if key not in self._traces:
            try:
                self._traces[key] = _Trace(_traced(self._function, key), self._kernels)
            except Exception:  # the plain call will raise it too, if it is more than a refusal
                self._traces[key] = None
        trace = self._traces[key]
        return trace.run(args, out) if trace else None


def _pattern(x: Array) -> tuple[tuple[int, ...], Any]:
    return tuple([1 if size == 1 else 2 for size in x.shape]), x.dtype


def _traced(function: Callable[..., Sequence[Array]], types: Sequence[Any]) -> Graph:
    recorder = Recorder(Signature(Inputs([], {}, 0, 0, 0), [], False, SizeHistory()))
    graph = recorder.graph
    specs = [Spec((), one, weak=True) if one in NUMBERS else Spec(*one) for one in types]
    args = [recorder.stand_in(graph.input(f"x{n}", spec)) for n, spec in enumerate(specs)]
    with recorder.installed():
        graph.outputs = [recorder.handle_of(result) for result in function(*args)]
    return graph


class _Trace:
    def __init__(self, graph: Graph, kernels: KernelClass) -> None:
        ops, finder = graph.live_ops(graph.outputs), Finder(kernels)
        self._arguments = [var for var in graph.vars if var.source is Source.FEED]
        self._constants = {var: var.value for var in graph.vars if var.source is Source.CONSTANT}
        self._arithmetic = [op for op in ops if isinstance(op, PythonArithmetic)]
        rest = [op for op in ops if not isinstance(op, PythonArithmetic)]
        for place, op in enumerate(rest):
            finder.add(place, op, tally_of(op))
        (group,) = finder.groups
        made = {op.outputs[0] for op in rest}
        if len(group.calls) < len(rest) or len(made & {*graph.outputs}) < len(graph.outputs):
            raise ValueError("one kernel cannot compute each result")
        read = dict.fromkeys(var for op in rest for var in op.inputs if var not in made)
        self._inputs = [var for var in read if not (kernels.inlines_constants and is_number(var))]
        self._dtypes = [typed(var).dtype for var in graph.outputs]
        calls = [group.calls[place] for place in sorted(group.calls)]
        self._kernel = kernels(formula_of(calls, group.domain, self._inputs, graph.outputs))

    def run(self, args: Sequence[Any], out: Sequence[Array]) -> Sequence[Array] | None:
        values: dict[VarHandle, Any] = self._constants | dict(
            zip(self._arguments, args, strict=True)
        )
        for op in self._arithmetic:
            values[op.outputs[0]] = PYTHON_OPERATORS[op.ufunc][1](*map(values.get, op.inputs))
        pairs = zip(out, self._dtypes, strict=False)
        if not all(x.flags.c_contiguous and x.dtype == dtype for x, dtype in pairs):
            return None
        found = self._kernel(array_module(args[0]), *map(values.get, self._inputs), out=out)
        for target, result in zip(out, found or (), strict=False):
            if result is not target:
                target[...] = result
        return found
