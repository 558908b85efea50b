"""Running a function on stand-ins to get its graph."""

import random
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from oarlock.graph.tracing.signature import Argument, Signature
from oarlock.graph.tracing.traced import Traced
from oarlock.handles.comm.copy_cross_scope import CopyCrossScopeOpHandle
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.line import Line, is_users, package_of, user_line
from oarlock.handles.ir.sizes import Dim
from oarlock.handles.ir.spec import Spec, spec_of
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.elementwise import Identity

Specs = Sequence[Spec | None]


@dataclass(frozen=True)
class TraceTarget:
    """A function as the tracer calls it: on lists of parameters and of run-time arguments."""

    call: Callable[[list[Traced], list[Traced]], Any]
    generators: list[Any]  # the random ones that it can reach
    line: Line | None  # where the user defined it
    parameters: Mapping[str, Spec | None]
    arguments: Sequence[Argument]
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


def trace(target: TraceTarget, signature: Signature, specs: Specs, row_offset: Dim = 0) -> Trace:
    """`specs` are the arguments' types: the whole batch's, or one micro-batch's."""
    attempt = partial(
        _trace_or_pin, target, partial(Recorder, signature, row_offset=row_offset), specs
    )
    # Many threads use Python's generator. Unless the function names it, only constants count.
    before = progress(target.generators), random.getstate()
    first = attempt()
    after = progress(target.generators)
    if (after, random.getstate()) != before or UNSEEDED in target.generators:
        # Another thread may be the one that draws. Then a second trace is like the first.
        drawn = _first_difference(first.graph, attempt().graph)
        if drawn or (progress(target.generators) != after and _is_only_thread()):
            raise TraceError(
                "the function draws from a random generator (a global one, one that it refers to, "
                "or a new one with no seed), so every call would reuse one draw. Use ol.random or "
                "ol.dropout, pass the numbers as an argument, or draw them in an @ol.op",
                str(drawn or target.line),
            )
    return first


def _is_only_thread() -> bool:
    """Ray's threads and ours are daemons, and draw nothing."""
    return all(t.daemon or t is threading.current_thread() for t in threading.enumerate())


def _first_difference(graph: Graph, second: Graph) -> Line | None:
    for var, other in zip(graph.vars, second.vars, strict=False):
        if (
            var.source is Source.CONSTANT
            and var.spec
            and var.spec.is_dense
            and not identical(var.value, other.value)
        ):
            return var.readers[0].line if var.readers else None
    return None


def _trace_or_pin(
    target: TraceTarget, new_recorder: Callable[..., Recorder], specs: Specs
) -> Trace:
    with blaming_the_user(target.line), within_the_stack():
        try:
            return _trace_once(target, new_recorder(pin_sizes=False), specs)
        except LimitError:
            raise
        except Exception:
            pass  # the code may need its sizes to be real integers; if not, it fails again
        return _trace_once(target, new_recorder(pin_sizes=True), specs)


def _trace_once(target: TraceTarget, recorder: Recorder, specs: Specs) -> Trace:
    graph = recorder.graph
    parameters = [
        recorder.stand_in(graph.input(name, spec, Source.PARAMETER))
        for name, spec in target.parameters.items()
    ]
    recorder.evaluates = target.evaluates
    for parameter in parameters:
        parameter.handle.is_frozen = parameter.handle.name in target.frozen
    arguments = [
        recorder.stand_in(graph.input(argument.name, spec, argument.source))
        for argument, spec in zip(target.arguments, specs, strict=True)
    ]
    with recorder.installed():
        leaves, structure = tree.flatten(target.call(parameters, arguments))
        leaves = [_as_output(recorder, leaf) for leaf in leaves]
    graph.outputs = [leaf for leaf in leaves if isinstance(leaf, VarHandle)]
    _drop_overwritten_copies(graph)
    return Trace(recorder, structure, leaves)


def _as_output(recorder: Recorder, leaf: Any) -> Any:
    if not isinstance(leaf, Traced | SelectedRows) and spec_of(leaf) is None:
        return leaf
    var = recorder.handle_of(leaf)
    recorder.check_visible(var)
    return var if var.producer else bind(Identity(), leaf).handle


def _drop_overwritten_copies(graph: Graph) -> None:
    last = {op.name: op for op in graph.ops if isinstance(op, CopyCrossScopeOpHandle)}
    graph.ops = [
        op for op in graph.ops if not isinstance(op, CopyCrossScopeOpHandle) or last[op.name] is op
    ]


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
