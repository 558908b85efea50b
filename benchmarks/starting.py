"""Start: what Oarlock adds to starting Ray, and to importing NumPy. Each time, in a fresh Python.

Bare Ray is started as quietly as a Cluster starts it, which is quicker than by `ray.init` alone.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from benchmarks.race import Contender, Lap, Run, medians, race
from benchmarks.report import OARLOCK, Outcome, Standing, table, verdict

# Each script prints its own seconds. In the first two, the clock covers `import ray`.
_CLUSTER = """
import time, numpy as np, oarlock as ol

def add_twice(x):
    with ol.stage(0):
        x = x + 1
    with ol.stage(1):
        return x + 1

start = time.perf_counter()
with ol.Cluster(cpu=2) as cluster:
    assert ol.Pipeline(cluster, add_twice)(np.zeros(1)) == 2
    print(time.perf_counter() - start)
"""
_BARE_RAY = """
import time, oarlock

start = time.perf_counter()
import ray
from oarlock.devices.ray.ray_start import start_private

@ray.remote(num_cpus=0)
class Stage:
    def add(self, x):
        return x + 1

start_private()
a, b = Stage.remote(), Stage.remote()
assert ray.get([a.add.remote(0), b.add.remote(1)]) == [1, 2]
print(time.perf_counter() - start)
"""
_IMPORT = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


class Case(NamedTuple):
    ours: str
    theirs: str
    allowance: float  # in seconds
    runs: int  # in a turn


CASES = {
    "Two actors' first result": Case(_CLUSTER, _BARE_RAY, 1, runs=1),
    "Import": Case(_IMPORT.format("oarlock"), _IMPORT.format("numpy"), 0.2, runs=5),
}
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.starting:start", args=("ours",)),
    "bare": Contender("Bare Ray, or NumPy", "benchmarks.starting:start", args=("theirs",)),
}


def report(_only: Collection[str], rounds: int) -> Outcome:
    _seconds(_CLUSTER)  # writes the bytecode, and reads the files that both sides need
    laps = race(CONTENDERS, list(CASES), rounds)
    rows, standings = [], []
    for name, ours, theirs in zip(CASES, *map(medians, laps.values()), strict=True):
        more, allowance = ours - theirs, CASES[name].allowance
        target = f"{allowance:g}, {verdict(more <= allowance)}"
        rows.append([name, *(f"{seconds:.3f}" for seconds in (ours, theirs, more)), target])
        standings.append(Standing(name, theirs / ours, theirs / (theirs + allowance)))
    header = ["Median s", *(each.label for each in CONTENDERS.values()), "Difference", "Target"]
    return Outcome(table(header, rows), "bare Ray, or NumPy", standings)


def start(side: str) -> AbstractContextManager[Run]:
    def run(name: str) -> Lap:
        case = CASES[name]
        return Lap(statistics.median(_seconds(getattr(case, side)) for _ in range(case.runs)))

    return nullcontext(run)


def _seconds(script: str) -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "RAY_ADDRESS": "local"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return float(output.split()[-1])
