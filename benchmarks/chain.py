"""Chain: 1,000 ops on 64 B arrays, as one call to one actor, against the plain function.

Each op reads the one before it, so none can be folded, shared or left out.
"""

import statistics
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import numpy as np

import oarlock as ol
from benchmarks.hop import Array
from benchmarks.race import Contender, Lap, Run, among, medians, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome

LINKS = 250  # of four ops each
_SCALARS = np.random.default_rng(0).uniform([0.5, 0.001], [1.5, 0.002], (LINKS, 2)).tolist()
_X, _RATE, _STEP = np.random.default_rng(1).random((3, 16), np.float32)
_CALLS = 500  # in a turn


def with_scalars(x: Array) -> Array:
    for rate, step in _SCALARS:
        x = x + np.sin(x * rate) * step
    return x


def with_arrays(x: Array, rate: Array, step: Array) -> Array:
    for _ in range(LINKS):
        x = x + np.sin(x * rate) * step
    return x


CASES = {
    "With Python scalars": (with_scalars, [_X]),
    "Arrays only": (with_arrays, [_X, _RATE, _STEP / LINKS]),
}
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.chain:on_oarlock"),
    "numpy": Contender("Plain NumPy", "benchmarks.chain:plain"),
}
TARGET = Target(CONTENDERS["numpy"].label, [5, 5])


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps = race(chosen, list(CASES), rounds)
    times = {chosen[name].label: [s * 1e6 for s in medians(laps[name])] for name in chosen}
    return outcome("µs a call", list(CASES), times, TARGET)


@contextmanager
def on_oarlock() -> Iterator[Run]:
    with ol.Cluster(cpu=1) as cluster:
        pipeline = cache(lambda case: ol.Pipeline(cluster, CASES[case][0]))
        yield lambda case: _measure(pipeline(case), case)


def plain() -> AbstractContextManager[Run]:
    return nullcontext(lambda case: _measure(CASES[case][0], case))


def _measure(call: Callable[..., Array], case: str) -> Lap:
    function, inputs = CASES[case]
    times = []
    for _ in range(_CALLS):
        start = time.perf_counter()
        result = call(*inputs)
        times.append(time.perf_counter() - start)
    np.testing.assert_allclose(result, function(*inputs), rtol=1e-5, strict=True)
    return Lap(statistics.median(times))
