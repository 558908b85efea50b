"""Running a graph that was built by hand. From placement on, it goes the way of a traced one."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.driver.call import Replies
from oarlock.devices.driver.dispatcher import Dispatcher
from oarlock.graph.graph import Graph
from oarlock.graph.placement.devices import Placement
from oarlock.graph.placement.segments import Lowering
from oarlock.graph.planning.plans import ResultRef
from oarlock.handles.ir.sizes import hint
from oarlock.handles.ir.spec import spec_of
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.program.batches import Microbatches, as_value, map_values, without_numbers
from oarlock.program.caches import Recent
from oarlock.program.launches import Launch
from oarlock.program.program import Program
from oarlock.program.results import fetched, owned

_MAX_PLANS = 16


class GraphRunner:
    """One graph's program on one cluster. It does not refer to the graph, and ends with it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._program = Program(dispatcher, Lowering(Placement(dispatcher.places)))
        self._launches: Recent[tuple[Launch, list[list[ResultRef]]]] = Recent(_MAX_PLANS)

    def run(
        self, graph: Graph, feed: Mapping[str | VarHandle, Any], fetch: Sequence[str | VarHandle]
    ) -> list[Any]:
        outputs = [graph.resolve(var) for var in fetch]
        for var in outputs:
            if var.producer is None:
                raise BadValueError(f"{var!r} cannot be fetched, since no op produces it")
        program = self._program
        if program.dispatcher.simulation and program.dispatcher.simulation.shapes_only:
            feed = map_values(without_numbers, feed)
        feeds, is_split = _microbatch_feeds(graph, feed)

        def make() -> tuple[Launch, list[list[ResultRef]]]:
            stages = 1 + max((op.stage or 0 for op in graph.ops), default=0)
            lowered_of = dict.fromkeys(feeds, program.lower(graph, outputs, stages))
            plans = program.plan(lowered_of, len(feeds))
            refs = [[plans.fetch_output(m, i) for m in feeds] for i in range(len(outputs))]
            return Launch(program, plans, lowered_of), refs

        with program.lock:
            program.check()
            carried = program.settled_carried()
            fetched_names = tuple((var.name, var.version) for var in outputs)
            key = (len(graph.vars), len(graph.ops), fetched_names, len(feeds), frozenset(carried))
            launch, refs = self._launches.obtain(key, make)
            needed = {name for wanted in launch.feeds.values() for _, name in wanted}
            if missing := sorted(needed - feeds[0].keys()):
                raise BadValueError(f"the feed lacks {', '.join(map(repr, missing))}")
            kept = dict.fromkeys(launch.lowered_of[0].kept)
            values = {
                r: [feeds[m][name] for m, name in wanted] for r, wanted in launch.feeds.items()
            }
            conclude = partial(_results, refs, is_split)
            call = program.start(launch, values, conclude, carried | kept if kept else None)
        result: list[Any] = program.dispatcher.result(call)
        return result


def _results(
    refs: list[list[ResultRef]], is_split: bool, replies: Replies
) -> tuple[list[Any], tuple[()]]:
    values = [[owned(fetched(replies, ref)) for ref in row] for row in refs]
    return [row if is_split else row[0] for row in values], ()


def _microbatch_feeds(
    graph: Graph, feed: Mapping[str | VarHandle, Any]
) -> tuple[dict[int, dict[str, Any]], bool]:
    if not isinstance(feed, Mapping):
        raise BadTypeError(f"feed must map inputs to values, not be {feed!r}")
    inputs = {var.name: var for var in graph.vars if var.source is Source.FEED}
    counts = {len(value.pieces) for value in feed.values() if isinstance(value, Microbatches)}
    if len(counts) > 1:
        raise BadValueError(f"all Microbatches need as many pieces, but have {sorted(counts)}")
    feeds: dict[int, dict[str, Any]] = {m: {} for m in range(max(counts, default=1))}
    for key, value in feed.items():
        name = key if isinstance(key, str) else graph.resolve(key).name
        if name not in inputs:
            raise BadValueError(f"the graph has no input {name!r}; it has {', '.join(inputs)}")
        for m, values in feeds.items():
            values[name] = as_value(value.pieces[m] if isinstance(value, Microbatches) else value)
            _check_type(inputs[name], values[name])
    return feeds, bool(counts)


def _check_type(var: VarHandle, value: Any) -> None:
    declared, actual = var.spec, spec_of(value)
    if declared is None:
        return
    if (
        actual is None
        or (actual.dtype, actual.ndim) != (declared.dtype, declared.ndim)
        or any(hint(a) not in (None, b) for a, b in zip(declared.shape, actual.shape, strict=True))
    ):
        fed = actual or type(value).__name__
        raise BadValueError(f"input {var.name!r} is declared {declared.at({})} but fed {fed}")
