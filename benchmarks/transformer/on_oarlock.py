"""The demo's own loss in a Trainer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import oarlock as ol
from benchmarks import actors
from benchmarks.race import Run
from benchmarks.transformer import ADAMW, STAGES, measure, problem
from examples.byte_transformer import MICROBATCHES, cross_entropy


@contextmanager
def start() -> Iterator[Run]:
    with actors.cluster(STAGES) as (cluster, finish):
        actors.load_the_compiler(cluster)

        def stepper(width: int) -> Callable[[], float]:
            params, batches = problem(width)
            adamw = ol.optim.AdamW(**ADAMW)
            trainer = ol.Trainer(cluster, cross_entropy, params, adamw, microbatches=MICROBATCHES)
            return lambda: trainer.step(*next(batches))

        pids = [device.pid for device in cluster.devices]
        yield lambda width: measure(stepper, width, finish, pids)
