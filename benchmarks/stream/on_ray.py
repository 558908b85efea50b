"""The stream through a Compiled Graph, with as many items in flight as suits it best."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from ray.dag.compiled_dag_node import CompiledDAG

from benchmarks.hop import Array, owned
from benchmarks.hop.on_ray import compiled_graph
from benchmarks.race import Run, note
from benchmarks.stream import STAGES, measure, seconds_an_item

_IN_FLIGHT = [10, 30, 100]  # Ray's default is 10


@contextmanager
def start() -> Iterator[Run]:
    # A channel has a buffer for each item in flight, so they are kept small.
    options = {"_max_inflight_executions": max(_IN_FLIGHT), "_buffer_size_bytes": 4096}
    with compiled_graph(STAGES, **options) as graph:
        streams = {count: partial(_stream, graph, count) for count in _IN_FLIGHT}
        seconds_an_item(streams[max(_IN_FLIGHT)])  # touches every buffer
        rates = {count: round(1 / seconds_an_item(stream)) for count, stream in streams.items()}
        note(f"items a second, by items in flight: {rates}")
        yield partial(measure, streams[max(rates, key=rates.get)])


def _stream(graph: CompiledDAG, in_flight: int, items: Iterable[Array]) -> Iterator[Array]:
    pending = deque()
    for item in items:
        if len(pending) == in_flight:
            yield owned(pending.popleft().get())
        pending.append(graph.execute(item))
    while pending:
        yield owned(pending.popleft().get())
