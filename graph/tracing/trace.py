"""Running a function on stand-ins to get its graph."""

import itertools
import random
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock.devices.base import tree
from oarlock.devices.base.errors import (
    MixedDtypesError,
    TraceError,
    TraceTypeError,
    TraceValueError,
)
from oarlock.devices.base.limits import LimitError, within_the_stack
from oarlock.devices.base.values import SelectedRows
from oarlock.graph.graph import Graph
from oarlock.graph.tracing.generators import UNSEEDED, progress
from oarlock.graph.tracing.recorder import Recorder, identical
from oarlock.graph.tracing.signature import Inputs, Signature, SizeHistory
from oarlock.graph.tracing.traced import Traced
from oarlock.handles.comm.copy_cross_scope import CopyCrossScopeOpHandle
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.line import Line, is_users, package_of, user_line
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.spec import Spec, spec_of
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.elementwise import Identity


class Argument(NamedTuple):
    name: str
    source: Source
    has_rows: bool  # its first axis is the batch's


@dataclass(frozen=True)
class Subject:
    """A function as the tracer calls it: on lists of parameters and of run-time arguments."""

    call: Callable[[list[Traced], list[Traced]], Any]
    generators: list[Any]  # the random ones that it can reach
    line: Line | None  # where the user defined it
    parameters: Mapping[str, Spec | None]
    arguments: Sequence[Argument]
    cut: bool  # whether it sees micro-batches
    history: SizeHistory
    frozen: Collection[str] = ()  # the parameters that get no gradient
    evaluates: bool = False  # so that dropout is off


@dataclass(frozen=True)
class Trace:
    recorder: Recorder
    structure: tree.Structure  # of the result
    leaves: list[Any]  # of the result: a VarHandle for each of the graph's outputs

    @property
    def graph(self) -> Graph:
        return self.recorder.graph

    @property
    def signature(self) -> Signature:
        return self.recorder.signature


def trace(subject: Subject, inputs: Inputs) -> Trace:
    # Many threads use Python's generator. Unless the function names it, only constants count.
    before = progress(subject.generators), random.getstate()
    first = _trace_or_pin(subject, inputs)
    after = progress(subject.generators)
    if (after, random.getstate()) != before or UNSEEDED in subject.generators:
        # Another thread may be the one that draws. Then a second trace is like the first.
        drawn = _first_difference(first.graph, _trace_or_pin(subject, inputs).graph)
        if drawn or (progress(subject.generators) != after and _is_only_thread()):
            raise TraceError(
                "the function draws from a random generator (a global one, one that it refers to, "
                "or a new one with no seed), so every call would reuse one draw. Use ol.random or "
                "ol.dropout, pass the numbers as an argument, or draw them in an @ol.op",
                str(drawn or subject.line),
            )
    return first


def _is_only_thread() -> bool:
    """Ray's threads and ours are daemons, and draw nothing."""
    return all(t.daemon or t is threading.current_thread() for t in threading.enumerate())


def _first_difference(graph: Graph, twin: Graph) -> Line | None:
    for var, other in zip(graph.vars, twin.vars, strict=False):
        if (
            var.source is Source.CONSTANT
            and var.spec
            and var.spec.is_dense
            and not identical(var.value, other.value)
        ):
            return var.readers[0].line if var.readers else None
    return None


def _trace_or_pin(subject: Subject, inputs: Inputs) -> Trace:
    with blaming_the_user(subject.line), within_the_stack():
        try:
            return _trace_once(subject, inputs, pin_sizes=False)
        except LimitError:
            raise
        except Exception:
            pass  # the code may need its sizes to be real integers; if not, it fails again
        return _trace_once(subject, inputs, pin_sizes=True)


def _trace_once(subject: Subject, inputs: Inputs, pin_sizes: bool) -> Trace:
    has_rows = [argument.has_rows for argument in subject.arguments]
    recorder = Recorder(Signature(inputs, has_rows, subject.cut, subject.history), pin_sizes)
    graph = recorder.graph
    parameters = [
        recorder.stand_in(graph.input(name, spec, Source.PARAMETER))
        for name, spec in subject.parameters.items()
    ]
    recorder.evaluates = subject.evaluates
    for parameter in parameters:
        parameter.handle.is_frozen = parameter.handle.name in subject.frozen
    arguments = [
        recorder.stand_in(graph.input(argument.name, spec, argument.source))
        for argument, spec in zip(subject.arguments, recorder.signature.specs, strict=True)
    ]
    with recorder.installed():
        leaves, structure = tree.flatten(subject.call(parameters, arguments))
        leaves = [_as_output(recorder, leaf) for leaf in leaves]
    graph.outputs = [leaf for leaf in leaves if isinstance(leaf, VarHandle)]
    _order_effects(graph)
    return Trace(recorder, structure, leaves)


def _as_output(recorder: Recorder, leaf: Any) -> Any:
    if not isinstance(leaf, Traced | SelectedRows) and spec_of(leaf) is None:
        return leaf
    var = recorder.handle_of(leaf)
    recorder.check_visible(var)
    return var if var.producer else bind(Identity(), leaf).handle


def _order_effects(graph: Graph) -> None:
    """Ops that run for their effect alone, and the calls of one instance, keep their order."""
    chains: defaultdict[object, list[OpHandle]] = defaultdict(list)
    outputs = set(graph.outputs)
    for op in graph.ops:
        if isinstance(op, CopyCrossScopeOpHandle):
            chains[op.slot].append(op)
        elif not op.pure:
            if op.state is not None:
                chains[op.state].append(op)
            if not any(var.readers or var in outputs for var in op.outputs):
                chains[None].append(op)
    for chain in chains.values():
        for earlier, later in itertools.pairwise(chain):
            if isinstance(earlier, CopyCrossScopeOpHandle):
                earlier.pure = True  # overwritten, and so dropped
            else:
                graph.order(earlier, later)


@contextmanager
def blaming_the_user(fallback: Line | None) -> Iterator[None]:
    """Turn what a type rule or a stand-in raises into a TraceError with the user's line."""
    try:
        yield
    except Exception as error:
        # NumPy hides some errors of __array__ and __float__ behind one of its own.
        hidden = error.__cause__ or error.__context__
        is_hiding = isinstance(hidden, TraceError) and type(error) in (ValueError, TypeError)
        frames = list(traceback.walk_tb(error.__traceback__))
        users = [i for i, (frame, _) in enumerate(frames) if is_users(frame)]
        line = fallback or user_line()
        if users:
            frame, number = frames[users[-1]]
            line = Line(frame.f_code.co_filename, number)
        below = frames[users[-1] + 1 if users else 0 :]
        found: BaseException | None = hidden if is_hiding else error
        if not isinstance(found, TraceError):
            is_ours = any(package_of(frame) == "oarlock" for frame, _ in below)
            if not is_ours or not isinstance(error, ValueError | TypeError | IndexError):
                raise
            found = _as_trace_error(error)
        found.line = found.line or str(line)
        raise found.with_traceback(error.__traceback__) from None


class _TraceDtypesError(TraceValueError, TraceTypeError):
    """A MixedDtypesError, found before anything runs."""


def _as_trace_error(error: Exception) -> TraceError:
    if isinstance(error, MixedDtypesError):
        return _TraceDtypesError(str(error))
    return (TraceTypeError if isinstance(error, TypeError) else TraceValueError)(str(error))
