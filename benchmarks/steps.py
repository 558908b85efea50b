"""Steps: `ol.array_to_lod_tensor` on a million rows, against one `np.take` that gives the same.

The steps that `ol.lod_tensor_to_array` gave lie end to end, and their table knows the permutation.
A plain list of steps is scattered step by step, and a fresh table must first be ranked.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

import numpy as np

import oarlock as ol
from benchmarks.race import Contender, Lap, Run, milliseconds, race
from benchmarks.report import Ratio, ratio_table

ROWS, SEQUENCES = 1_000_000, 40_000
WIDTHS = {"4 B a row": 1, "32 B a row": 8, "256 B a row": 64}  # in float32
_CALLS = 5  # in a turn, after one that warms up and is checked


class Problem:
    def __init__(self, width: int) -> None:
        rng = np.random.default_rng(0)
        starts = np.sort(rng.choice(np.arange(1, ROWS), SEQUENCES - 1, replace=False))
        self.lod = [np.concatenate([[0], starts, [ROWS]])]
        self.data = rng.random((ROWS, width), np.float32)
        x = ol.LoDTensor(self.data, self.lod)
        self.table = ol.lod_rank_table(x)
        self.steps = ol.lod_tensor_to_array(x, self.table)
        self.arrays = [step.data.copy() for step in self.steps]
        self.joined = np.concatenate(self.arrays)
        numbers = ol.lod_tensor_to_array(ol.LoDTensor(np.arange(ROWS), self.lod), self.table)
        self.permutation = np.argsort(np.concatenate([step.data for step in numbers]))

    def take(self) -> np.ndarray:
        return np.take(self.joined, self.permutation, axis=0)

    def as_given(self) -> np.ndarray:
        return ol.array_to_lod_tensor(self.steps, self.table).data

    def from_list(self) -> np.ndarray:
        table = ol.lod_rank_table(ol.LoDTensor(self.data, self.lod))
        return ol.array_to_lod_tensor(self.arrays, table).data


CONTENDERS = {
    "take": Contender("np.take", "benchmarks.steps:start", args=(Problem.take,)),
    "given": Contender("Steps as given", "benchmarks.steps:start", args=(Problem.as_given,)),
    "list": Contender("A list, fresh table", "benchmarks.steps:start", args=(Problem.from_list,)),
}
RATIOS = [
    Ratio(CONTENDERS["given"].label, CONTENDERS["take"].label, at_most=2),
    Ratio(CONTENDERS["list"].label, CONTENDERS["take"].label),
]
_problem = cache(Problem)


def report(rounds: int) -> str:
    times = milliseconds(CONTENDERS, race(CONTENDERS, list(WIDTHS.values()), rounds))
    _problem.cache_clear()
    return f"## Steps\n\n{ratio_table('ms a call', list(WIDTHS), times, RATIOS)}"


def start(restore: Callable[[Problem], np.ndarray]) -> AbstractContextManager[Run]:
    return nullcontext(partial(_measure, restore))


def _measure(restore: Callable[[Problem], np.ndarray], width: int) -> Lap:
    problem, times = _problem(width), []
    assert np.array_equal(restore(problem), problem.data), "the rows are not in their first order"
    for _ in range(_CALLS):
        began = time.perf_counter()
        restore(problem)
        times.append(time.perf_counter() - began)
    return Lap(statistics.median(times))
