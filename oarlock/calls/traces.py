"""A function's traces, and which of them each micro-batch runs."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import oarlock.graph.numpy_api  # noqa: F401
from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError, TraceTypeError, TraceValueError
from oarlock.devices.base.interrupts import interruptible
from oarlock.devices.base.values import NUMBERS
from oarlock.graph.analysis.promotions import promotions
from oarlock.graph.autodiff.recompute import Stages, recompute
from oarlock.graph.codegen.lower import Lowered
from oarlock.graph.codegen.names import Namer
from oarlock.graph.composites.recognise import recognise_composites
from oarlock.graph.composites.slices import concatenate_slices
from oarlock.graph.cutting.cutter import Cutter
from oarlock.graph.kernels.keeping import cheap_to_repeat
from oarlock.graph.partition.batch_axis import BatchAnalysis
from oarlock.graph.partition.joins import Join, gaps
from oarlock.graph.partition.twin import Twin
from oarlock.graph.placement.segments import Lowering
from oarlock.graph.simplify import simplify
from oarlock.graph.tracing.generators import generators_of
from oarlock.graph.tracing.signature import Inputs, Signature, SizeHistory
from oarlock.graph.tracing.trace import Argument, Subject, Trace, trace
from oarlock.handles.ir.line import Line
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.program.batches import STATIC, WHOLE, Batch, Layout
from oarlock.program.caches import Recent
from oarlock.program.parameters import Parameters
from oarlock.program.program import Carried, Program

MAX_TRACES = 64

# Checks a fresh trace, may add to its graph, and says how its outputs are joined. The analysis is
# None if the batch is not cut.
Finish = Callable[[Trace, BatchAnalysis | None], list[Join]]

OUTPUT = object()  # among a result's leaves: the graph's next output


@dataclass(eq=False)
class Compiled:
    """What is kept of one trace."""

    form: "_Form"
    signature: Signature
    lowered: Lowered
    structure: tree.Structure
    leaves: list[Any]
    joins: list[Join]
    gaps: list[str]
    promotions: list[str]


class Choice(NamedTuple):
    compiled: Compiled
    sizes: dict[str, int]


class _Form(NamedTuple):
    """All about a call's arguments that a trace fixes, other than their types."""

    structure: tree.Structure
    leaves: tuple[Any, ...]
    cut: bool


class Manner(NamedTuple):
    """How one kind of call has its function traced."""

    finish: Finish
    convert: Callable[[Any], Any] | None  # the function's result
    recomputed: Stages
    frozen: Collection[str]  # parameters
    evaluates: bool


class Traces:
    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Parameters | None,
        program: Program,
        cutter: Cutter,
        lowering: Lowering,
        manner: Manner,
    ) -> None:
        if not callable(function):
            raise BadTypeError(f"expected a function to trace, not {function!r}")
        self.function, self.program, self._lowering = function, program, lowering
        self._parameters, self._cutter, self._manner = parameters, cutter, manner
        self._histories: Recent[SizeHistory] = Recent(MAX_TRACES)
        self._compiled: Recent[Compiled] = Recent(MAX_TRACES)
        self._forgotten: set[Lowered] = set()

    def take_forgotten(self) -> set[Lowered]:
        """The traces that have had to make room since this was last asked."""
        forgotten, self._forgotten = self._forgotten, set()
        return forgotten

    def clear(self) -> None:
        self._compiled.clear()

    def names(self, structure: tree.Structure) -> list[str]:
        """A name for each leaf of the arguments, after the function's own where it has them."""
        assert structure is not None
        try:
            formal = inspect.signature(self.function).parameters.values()
            own = [p.name for p in formal if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        except ValueError:
            own = []
        own = own[self._parameters is not None :]
        own += [f"arg{i}" for i in range(len(own), len(structure.children))]
        namer = Namer(self._parameters.specs if self._parameters else ())
        named = structure._replace(keys=tuple(own[: len(structure.children)]))
        return [namer.of_path(path) for path in tree.paths(named)]

    def choose(
        self, batch: Batch, layout: Layout, carried: Carried
    ) -> tuple[dict[int, Choice], Carried]:
        """Each micro-batch's trace, and the types that the main scope carries after the call."""
        leaves = tuple(t if t[0] == STATIC else t[0] for t in batch.types)
        form = _Form(batch.structure, leaves, layout.cut)
        history = self._histories.obtain(form, SizeHistory)
        specs = {m: layout.specs(batch.values, m) for m in layout.rows}
        for m in specs:  # first, so that sizes that differ among them are symbols from the start
            history.observe(enumerate(specs[m]))
        choices: dict[int, Choice] = {}
        handed: Carried = {}
        for m in specs:
            inputs = Inputs(specs[m], carried | handed, layout.offsets[m], layout.total)
            history.observe(inputs.carried.items())
            choice = self._find(form, inputs)
            if choice is None:
                subject = self._subject(batch, layout, inputs, history)
                with _advice_on_lists(batch, layout):
                    compiled = self._compile(form, subject, inputs)
                if oldest := self._compiled.add(compiled, compiled):
                    self._forgotten.add(oldest.lowered)
                sizes = compiled.signature.match(inputs)
                assert sizes is not None
                choice = Choice(compiled, sizes)
            choices[m] = choice
            lowered = choice.compiled.lowered
            handed = {
                name: (spec := op.inputs[0].spec) and spec.at(choice.sizes)
                for name, (_, op) in lowered.hands_on.items()
            }
        last = choices[max(choices)].compiled.lowered
        return choices, carried | {name: handed[name] for name in last.kept}

    def _find(self, form: _Form, inputs: Inputs) -> Choice | None:
        for compiled in reversed(self._compiled.values()):
            if compiled.form == form and (sizes := compiled.signature.match(inputs)) is not None:
                self._compiled.move_to_end(compiled)
                return Choice(compiled, sizes)
        return None

    def _subject(
        self, batch: Batch, layout: Layout, inputs: Inputs, history: SizeHistory
    ) -> Subject:
        def call(parameters: Sequence[Any], arguments: Sequence[Any]) -> Any:
            leaves = list(batch.values)
            for number, argument in zip(layout.leaves, arguments, strict=True):
                leaves[number] = argument
            args = tree.unflatten(batch.structure, leaves)
            if self._parameters is not None:
                named = dict(zip(self._parameters.specs, parameters, strict=True))
                args = (self._parameters.tree_of(named), *args)
            result = self.function(*args)
            return manner.convert(result) if manner.convert else result

        arguments, manner = [], self._manner
        for number, (name, spec) in enumerate(zip(layout.names, inputs.specs, strict=True)):
            is_whole = layout.role(number) == WHOLE
            has_rows = not is_whole and spec is not None and spec.ndim > 0
            arguments.append(Argument(name, Source.WHOLE if is_whole else Source.FEED, has_rows))
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        line = code and Line(code.co_filename, code.co_firstlineno)
        specs = self._parameters.specs if self._parameters else {}
        generators, facts = generators_of(self.function), (manner.frozen, manner.evaluates)
        return Subject(call, generators, line, specs, arguments, layout.cut, history, *facts)

    def _compile(self, form: _Form, subject: Subject, inputs: Inputs) -> Compiled:
        traced, analysis, joins = interruptible(self._checked_trace, subject, inputs)
        graph, stages = traced.graph, traced.recorder.stages
        return Compiled(
            form,
            traced.signature,
            self.program.lower(graph, graph.outputs, stages, self._lowering, subject.evaluates),
            traced.structure,
            [OUTPUT if isinstance(leaf, VarHandle) else leaf for leaf in traced.leaves],
            joins,
            gaps(analysis, graph.outputs) if analysis else [],
            promotions(graph),
        )

    def _checked_trace(
        self, subject: Subject, inputs: Inputs
    ) -> tuple[Trace, BatchAnalysis | None, list[Join]]:
        traced = trace(subject, inputs)
        analysis = (
            BatchAnalysis(traced.graph, Twin(subject, inputs, traced)) if subject.cut else None
        )
        graph, recorder = traced.graph, traced.recorder
        recognise_composites(graph)
        is_marked = recorder.stages > 1 or any(op.stage is not None for op in graph.ops)
        with self._cutter.cutting(graph, is_marked) as recorder.is_cut_automatically:
            joins = self._manner.finish(traced, analysis)
        if recorder.is_cut_automatically:
            recorder.stages = self._cutter.stages
        simplify(graph)
        concatenate_slices(graph)
        recompute(graph, self._manner.recomputed, recorder.stages, cheap_to_repeat(graph))
        return traced, analysis, joins


@contextmanager
def _advice_on_lists(batch: Batch, layout: Layout) -> Iterator[None]:
    """A list is a tree, though people take it for an array, and a DataLoader for a tuple."""
    try:
        yield
    except (TraceValueError, TraceTypeError) as error:
        problem, advice = error.args[0], ""
        listed = set(tree.leaves_in(batch.structure, list))
        kinds = [arg and arg.kind for arg in batch.structure.children] if batch.structure else []
        if kinds == [list] and "required positional argument" in problem:
            advice = ". The batch is a list; `map` and `fit` unpack only a tuple"
        elif layout.cut and any(type(batch.values[leaf]) in NUMBERS for leaf in listed):
            advice = ". A list of numbers is not cut: make it an array"
        error.args = (problem + advice, *error.args[1:])
        raise
