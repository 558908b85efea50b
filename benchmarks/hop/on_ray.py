"""The hop over two Ray actors: by ordinary calls, and as a Compiled Graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import ray
from ray.actor import ActorHandle
from ray.dag import DAGContext, InputNode

from benchmarks.hop import LARGEST, Array, measure, owned
from benchmarks.race import Run


@ray.remote(num_cpus=0)
class Stage:
    def add(self, x: Array) -> Array:
        return x + 1


@contextmanager
def _stages() -> Iterator[list[ActorHandle]]:
    stages = [Stage.remote(), Stage.remote()]
    try:
        ray.get([stage.add.remote(0) for stage in stages])
        yield stages
    finally:
        for stage in stages:
            ray.kill(stage)


@contextmanager
def actor_calls() -> Iterator[Run]:
    with _stages() as (a, b):
        yield partial(measure, lambda x: owned(ray.get(b.add.remote(a.add.remote(x)))))


@contextmanager
def compiled() -> Iterator[Run]:
    with _stages() as (a, b):
        with InputNode() as source:
            dag = b.add.bind(a.add.bind(source))
        # Buffers that never have to grow, and two to a channel: ten would not fit the object store.
        graph = dag.experimental_compile(
            _buffer_size_bytes=LARGEST + 4096, _max_inflight_executions=2
        )
        try:
            yield partial(measure, lambda x: owned(graph.execute(x).get()))
        finally:
            # The actors' loops may never end, so waiting for them only wastes time.
            DAGContext.get_current().teardown_timeout = 0
            graph.teardown(kill_actors=True)
