"""Stream: 64 B arrays go through four stages, each of which adds 1; the caller owns the results."""

import statistics
import time
from collections.abc import Callable, Collection, Iterable

import numpy as np

from benchmarks.hop import Array
from benchmarks.race import Contender, Lap, among, per_second, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome

Stream = Callable[[Iterable[Array]], Iterable[Array]]

STAGES, LENGTH = 4, 16
SOURCES = {"From a list": list, "From a generator": lambda items: (item for item in items)}
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.stream.on_oarlock:start"),
    "compiled": Contender("Ray Compiled Graphs", "benchmarks.stream.on_ray:start", fresh=True),
    "floor": Contender(
        "Floor: rings and semaphores, item by item", "benchmarks.stream.floor:start"
    ),
}
TARGET = Target(CONTENDERS["compiled"].label, [10, 10])
_FIRST_ITEMS, _PASSES, _PASS_SECONDS = 500, 3, 0.4


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    rates = per_second(chosen, race(chosen, list(SOURCES), rounds))
    return outcome("items a second", list(SOURCES), rates, TARGET, rates=True)


def measure(stream: Stream, source: str) -> Lap:
    """The time for an item, in passes long enough that filling and draining weigh little."""
    seconds_an_item(stream, source)
    count = max(_FIRST_ITEMS, int(_PASS_SECONDS / seconds_an_item(stream, source)))
    return Lap(statistics.median(seconds_an_item(stream, source, count) for _ in range(_PASSES)))


def seconds_an_item(
    stream: Stream, source: str = "From a list", count: int = _FIRST_ITEMS
) -> float:
    """One pass, with its results checked."""
    given = np.random.default_rng(0).random((count, LENGTH), np.float32)
    items = SOURCES[source]([row.copy() for row in given])
    start = time.perf_counter()
    results = list(stream(items))
    seconds = time.perf_counter() - start
    np.testing.assert_array_equal(np.stack(results), given + 1 + 1 + 1 + 1, strict=True)
    assert all(result.flags.writeable for result in results), "the caller does not own the results"
    return seconds / count
