"""The NumPy model in a Trainer: on replicas with a thread each, or on one device with them all."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import oarlock as ol
from benchmarks import actors
from benchmarks.gpt_step import measure
from benchmarks.gpt_step.model import LR, WEIGHT_DECAY, Case, loss, problem
from benchmarks.race import Lap, Run


def start(devices: int) -> AbstractContextManager[Run]:
    return nullcontext(partial(_turn, devices))


def _turn(devices: int, name: str) -> Lap:
    with actors.cluster(devices, threads=None) as (cluster, finish):

        def stepper(case: Case) -> Callable[[], float]:
            params, batch = problem(case)
            adamw = ol.optim.AdamW(LR, weight_decay=WEIGHT_DECAY)
            layout = {"replicas": devices, "microbatches": 1, "shard_optimizer": devices > 1}
            return partial(ol.Trainer(cluster, loss, params, adamw, **layout).step, *batch)

        return measure(stepper, name, [device.pid for device in cluster.devices], finish)
