"""Small programs, and hardware on which only declared costs take time."""

import math
from dataclasses import replace

import numpy as np

import oarlock as ol

INSTANT = ol.Chip(flops=math.inf, bandwidth=math.inf, functions=math.inf, op_time=0)
WIRE = ol.Link(0, math.inf)
FREE = ol.Topology(
    INSTANT, link=WIRE, network=WIRE, host=WIRE, segment_time=0, message_time=0, call_time=0
)


def free(chip=INSTANT, **changes):
    return replace(FREE, chip=chip, **changes)


def taking(seconds):
    """An identity of that cost, forward and backward."""
    return ol.op(lambda x: x, out=lambda x: x, grad=lambda g, x: g, cost=seconds, rowwise=True)


def timed_chain(*seconds):
    def fn(x):
        for number, cost in enumerate(seconds):
            with ol.stage(number):
                x = taking(cost)(x)
        return x

    return fn


def timed_loss(*seconds):
    def loss(weights, x):
        for number, cost in enumerate(seconds):
            with ol.stage(number):
                x = taking(cost)(x * weights[number])
        return np.mean(x)

    return loss


def mlp(weights, x):
    for number, weight in enumerate(weights):
        with ol.stage(number):
            x = np.tanh(x @ weight)
    return x


def mlp_loss(weights, x):
    return np.mean(mlp(weights, x) ** 2)


def mlp_data(stages, rows=8, width=4, dtype=float):
    rng = np.random.default_rng(0)
    weights = [(rng.normal(size=(width, width)) / width**0.5).astype(dtype) for _ in range(stages)]
    return weights, rng.normal(size=(rows, width)).astype(dtype)


def mlp_trainer(cluster, stages, optimizer=None, *, rows=8, width=4, **options):
    weights, x = mlp_data(stages, rows, width)
    return ol.Trainer(cluster, mlp_loss, weights, optimizer or ol.optim.SGD(0.1), **options), x
