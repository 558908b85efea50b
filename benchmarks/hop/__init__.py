"""Hop: a float32 array goes driver, A, B, driver. Each stage adds 1; the caller owns the result."""

import statistics
import time
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from benchmarks.race import Contender, Lap, among, medians, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome

Array = NDArray[np.float32]
Hop = Callable[[Array], Array]

SIZES = {"64 B": 64, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "32 MiB": 32 << 20}
LARGEST = max(SIZES.values())
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.hop.on_oarlock:start"),
    "compiled": Contender("Ray Compiled Graphs", "benchmarks.hop.on_ray:compiled", fresh=True),
    "actors": Contender("Ray actor calls", "benchmarks.hop.on_ray:actor_calls"),
    "torch": Contender("torch.distributed, Gloo", "benchmarks.hop.on_torch:start"),
    "dask": Contender("Dask", "benchmarks.hop.on_dask:start", fresh=True),
    "floor": Contender("Floor: shared buffers and semaphores", "benchmarks.hop.floor:start"),
}
TARGETS = [
    Target(CONTENDERS["compiled"].label, [8, 7, 4, 1.5]),
    *(Target(CONTENDERS[name].label, [1] * len(SIZES)) for name in ["actors", "torch", "dask"]),
    Target(CONTENDERS["floor"].label, [1 / 3, None, None, None]),
]


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps = race(chosen, list(SIZES.values()), rounds)
    times = {chosen[name].label: [s * 1e6 for s in medians(laps[name])] for name in chosen}
    return outcome("µs a round trip", list(SIZES), times, *TARGETS)


def measure(hop: Hop, nbytes: int) -> Lap:
    """Warm `hop` up, time it, and check its results."""
    x = np.random.default_rng(0).random(nbytes // 4, np.float32)
    other = x + 10
    early = hop(other)
    _repeat(hop, x, calls=12, seconds=0.1)  # enough to touch every buffer of a Compiled Graph
    times, late = _repeat(hop, x, calls=5, seconds=0.75)
    # A view of a channel would be read-only, or overwritten by now.
    for given, result in [(other, early), (x, late)]:
        np.testing.assert_array_equal(result, given + 1 + 1, strict=True)
        assert result.flags.writeable, "the caller does not own the result"
    return Lap(statistics.median(times))


def _repeat(hop: Hop, x: Array, calls: int, seconds: float) -> tuple[list[float], Array]:
    """Go on until both limits are reached. Gives each call's time, and the last result."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        result = hop(x)
        end = time.perf_counter()
        times.append(end - start)
        if len(times) >= calls and end >= deadline:
            return times, result


def owned(result: Array) -> Array:
    """Copy what is only a read-only view of a peer's own memory."""
    return result if result.flags.writeable else result.copy()
