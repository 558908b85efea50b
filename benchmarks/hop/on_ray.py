"""The hop over two Ray actors: by ordinary calls, and as a Compiled Graph."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import ray
from ray.actor import ActorHandle
from ray.dag import DAGContext, InputNode
from ray.dag.compiled_dag_node import CompiledDAG

from benchmarks.hop import LARGEST, Array, measure, owned
from benchmarks.race import Run


@ray.remote(num_cpus=0)
class Stage:
    def add(self, x: Array) -> Array:
        return x + 1


@contextmanager
def _stages(count: int) -> Iterator[list[ActorHandle]]:
    stages = [Stage.remote() for _ in range(count)]
    try:
        ray.get([stage.add.remote(0) for stage in stages])
        yield stages
    finally:
        for stage in stages:
            ray.kill(stage)


@contextmanager
def compiled_graph(stages: int, **options: int) -> Iterator[CompiledDAG]:
    """A line of actors, each of which adds 1."""
    settings = DAGContext.get_current()
    settings.get_timeout = settings.submit_timeout = 60  # the first call takes seconds
    settings.teardown_timeout = 0  # a stage's loop may never end, so waiting only wastes time
    logging.getLogger("ray.dag").setLevel(logging.ERROR)  # it would warn of that in every round
    with _stages(stages) as actors:
        with InputNode() as dag:
            for actor in actors:
                dag = actor.add.bind(dag)
        graph = dag.experimental_compile(**options)
        try:
            yield graph
        finally:
            graph.teardown(kill_actors=True)


@contextmanager
def actor_calls() -> Iterator[Run]:
    with _stages(2) as (a, b):
        yield partial(measure, lambda x: owned(ray.get(b.add.remote(a.add.remote(x)))))


@contextmanager
def compiled() -> Iterator[Run]:
    # Room for the largest array and its header, so that no channel has to grow.
    with compiled_graph(2, _buffer_size_bytes=LARGEST + 4096) as graph:
        yield partial(measure, lambda x: owned(graph.execute(x).get()))
