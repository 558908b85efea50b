"""Profiling: what a profile adds to the two shortest calls of the other benchmarks.

The same program on the same two actors runs short blocks of calls, in turn with and without one.
Collecting the laps, when the `with` block ends, is not part of a call's time. With no profile open
a device reads no clock, which a test holds it to, so there is nothing to time for that.
"""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np

import oarlock as ol
from benchmarks import actors, train
from benchmarks.hop.on_oarlock import add_twice
from benchmarks.race import Lap, in_blocks
from benchmarks.report import table, verdict
from benchmarks.train.on_oarlock import loss

AT_MOST = 1.05
PAIRS = 128  # of turns, in each round


def report(rounds: int) -> str:
    size = min(train.BLOCK_STEPS)
    weights, x, y = train.problem(size)
    with actors.cluster(train.STAGES) as (cluster, finish):
        sgd = ol.optim.SGD(train.LEARNING_RATE)
        trainer = ol.Trainer(cluster, loss, weights, sgd, microbatches=train.MICROBATCHES)
        hop = partial(ol.Pipeline(cluster, add_twice), np.zeros(16, np.float32))
        cases = [
            (f"Train, {size} \N{MULTIPLICATION SIGN} {size}", partial(trainer.step, x, y), 3),
            ("Hop, 64 B", hop, 20),
        ]
        rows = [
            _row(name, cluster, partial(in_blocks, call, count, finish), rounds)
            for name, call, count in cases
        ]
    header = ["Median µs a call", "Without", "With a profile", "Median ratio", "Target"]
    return f"## Profiling\n\n{table(header, rows)}"


def _row(name: str, cluster: ol.Cluster, turn: Callable[[], Lap], rounds: int) -> list[str]:
    times: dict[bool, list[float]] = {False: [], True: []}
    for number in range(PAIRS * rounds):
        for is_profiled in (True, False) if number % 2 else (False, True):
            with cluster.profile() if is_profiled else nullcontext():
                times[is_profiled].append(turn().seconds)
    ratio = statistics.median(on / off for off, on in zip(*times.values(), strict=True))
    medians = (f"{statistics.median(seconds) * 1e6:,.1f}" for seconds in times.values())
    return [name, *medians, f"{ratio:.3f}", f"{AT_MOST}, {verdict(ratio < AT_MOST)}"]
