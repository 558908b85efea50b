"""Compile: from making a program to its first result, on real actors, at a size and ten times it.

The arrays are tiny, so the time is that of tracing, planning, and loading the code on the devices.
Each round has a fresh driver, since a driver remembers schedules.
"""

import statistics
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.hop import Array
from benchmarks.race import in_a_fresh_process, note
from benchmarks.report import Outcome, Standing, table, verdict

DEVICES, WIDTH = 2, 4
OPS, MOST_SECONDS = 20_000, 5
GROWTH, MOST_GROWTH = 10, 12
CONTENDERS = {"oarlock": None}


class FirstCall(NamedTuple):
    seconds: float
    ops: int


def first_call(
    cluster: ol.Cluster, layers: int, stages: int = 2, microbatches: int = 4, train: bool = True
) -> FirstCall:
    """Every layer has a weight of its own, and every stage is on another device than the last."""

    def loss(weights: list[Array], x: Array) -> np.float32:
        for layer, w in enumerate(weights):
            with ol.stage(layer * stages // layers):
                x = x + np.tanh(x @ w)
        return np.mean(x * x)

    rng = np.random.default_rng(0)
    weights = list(rng.standard_normal((layers, WIDTH, WIDTH), np.float32) / layers)
    x = rng.standard_normal((2 * microbatches, WIDTH), np.float32)
    options = {"microbatches": microbatches, "placement": [i % DEVICES for i in range(stages)]}
    start = time.perf_counter()
    if train:
        program = ol.Trainer(cluster, loss, weights, ol.optim.SGD(0.01), **options)
        result = program.step(x)
    else:
        program = ol.Pipeline(cluster, loss, weights, **options)
        result = program(x)
    seconds = time.perf_counter() - start
    with program:
        np.testing.assert_allclose(result, loss(weights, x), rtol=1e-4)
        return FirstCall(seconds, len(program.graph.ops))


def _simulated(_: ol.Cluster, layers: int) -> FirstCall:
    with ol.Simulator(DEVICES) as simulator:
        return first_call(simulator, layers)


class Case(NamedTuple):
    call: Callable[[ol.Cluster, int], FirstCall]
    size: int  # the smaller one
    limited: bool = False  # the larger one has OPS ops


CASES = {
    "Pipeline, by ops": Case(partial(first_call, train=False), 667, limited=True),
    "Trainer, by ops": Case(first_call, 167, limited=True),
    "Trainer on the simulator, 300 and 3,000 layers": Case(_simulated, 300),
    "Trainer, 20 and 200 stages": Case(lambda cluster, n: first_call(cluster, n, stages=n), 20),
    "Trainer, 100 and 1,000 micro-batches": Case(
        lambda cluster, n: first_call(cluster, 8, stages=8, microbatches=n), 100
    ),
}


def report(_only: Collection[str], rounds: int) -> Outcome:
    found = []
    for number in range(1, rounds + 1):
        note(f"round {number} of {rounds}: compiling")
        found.append(in_a_fresh_process(_round))
    rows, standings = [], []
    for name, case in CASES.items():
        small, large = (statistics.median(each[name][i].seconds for each in found) for i in (0, 1))
        ops, growth = [call.ops for call in found[0][name]], large / small
        row = [name, "{:,} and {:,}".format(*ops), f"{small:.2f}", f"{large:.2f}", ""]
        if case.limited:
            assert ops[1] >= OPS, f"{name} has only {ops[1]} ops"
            row[-1] = f"{MOST_SECONDS} s, {verdict(large <= MOST_SECONDS)}"
            standings.append(
                Standing(f"{name.split(',')[0]}, {OPS:,} ops", MOST_SECONDS / large, 1)
            )
        rows.append([*row, f"{growth:.1f}", f"{MOST_GROWTH}, {verdict(growth <= MOST_GROWTH)}"])
    header = ["Median s, first call", "Ops", "Small", "Large", "Target", "Growth", "Target"]
    return Outcome(table(header, rows), f"a limit of {MOST_SECONDS} s", standings)


def _round() -> dict[str, list[FirstCall]]:
    found: dict[str, list[FirstCall]] = {name: [] for name in CASES}
    with actors.cluster(DEVICES) as (cluster, finish):
        first_call(cluster, layers=2)  # else late imports would flatter the first growth
        for name, case in CASES.items():
            for size in [case.size, GROWTH * case.size]:
                finish()
                found[name].append(case.call(cluster, size))
    return found
