"""All-reduce: two processes each hold a float32 array, and each ends with the sum of both."""

from collections.abc import Collection

import numpy as np

from benchmarks.race import Contender, among, milliseconds, race
from benchmarks.report import OARLOCK, Target, comparison

RANKS = 2
SIZES = {"1 MiB": 1 << 20, "64 MiB": 64 << 20}
BLOCK_CALLS = {1 << 20: 25, 64 << 20: 3}
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.all_reduce.on_oarlock:start"),
    "torch": Contender("torch.distributed, Gloo", "benchmarks.all_reduce.on_torch:start"),
}
TARGET = Target(CONTENDERS["torch"].label, [1, 1])


def report(only: Collection[str], rounds: int) -> str:
    chosen = among(CONTENDERS, only)
    times = milliseconds(chosen, race(chosen, list(SIZES.values()), rounds))
    return f"## All-reduce\n\n{comparison('ms a call', list(SIZES), times, TARGET)}"


def parts(nbytes: int) -> list[np.ndarray]:
    """What each rank holds."""
    return [np.random.default_rng(rank).random(nbytes // 4, np.float32) for rank in range(RANKS)]
