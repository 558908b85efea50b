"""Train: one SGD step of 8 layers `tanh(x @ w)` on squared error; 2 stages, 8 micro-batches."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.race import Contender, Lap, among, check_losses, in_blocks, milliseconds, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome

Array = NDArray[np.float32]

LAYERS, STAGES, MICROBATCHES = 8, 2, 8
LEARNING_RATE = 0.1
# By size, which is both the rows and the width: how many steps are timed as one block.
BLOCK_STEPS = {64: 20, 256: 5, 1024: 2}

CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.train.on_oarlock:start"),
    "torch": Contender("torch.distributed.pipelining", "benchmarks.train.on_torch:start"),
    "numpy": Contender("NumPy by hand, one process", "benchmarks.train.by_hand:start"),
}
TARGET = Target(CONTENDERS["torch"].label, [5, 1.6, 1.15])
_FLOOR = "Floor: half of NumPy by hand, times 9/8"
_FLOOR_SHARE = (MICROBATCHES + STAGES - 1) / MICROBATCHES / STAGES  # an even split, and the bubble


class Problem(NamedTuple):
    weights: list[Array]
    x: Array
    y: Array


def problem(size: int) -> Problem:
    """The same start for every contender."""
    rng = np.random.default_rng(0)
    x, *noise = (rng.standard_normal((size, size), np.float32) for _ in range(LAYERS + 1))
    return Problem([w / size**0.5 for w in noise], x, np.tanh(x))


def report(only: Collection[str], rounds: int) -> Outcome:
    needed = {*only, "numpy"} if "floor" in only else only
    chosen = among(CONTENDERS, needed)
    laps = race(chosen, list(BLOCK_STEPS), rounds)
    check_losses(laps)
    times = milliseconds(chosen, laps)
    if "floor" in only:
        times[_FLOOR] = [ms * _FLOOR_SHARE for ms in times[CONTENDERS["numpy"].label]]
    sizes = [f"{size} \N{MULTIPLICATION SIGN} {size}" for size in BLOCK_STEPS]
    return outcome("ms a step", sizes, times, TARGET)


def measure(step: Callable[[], float], size: int, finish: Callable[[], object]) -> Lap:
    return in_blocks(step, BLOCK_STEPS[size], finish)
