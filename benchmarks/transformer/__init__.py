"""Transformer: one AdamW step of the demo's model, at its own width and at 512; 2 stages, 1F1B.

Every turn has fresh processes, so that their peaks are one model's. They first train a model that
is next to nothing, so that the rise from there counts no code that is loaded late.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.memory import resident_mib
from benchmarks.race import Contender, Lap, Laps, among, check_losses, in_blocks, milliseconds, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome, table, verdict
from examples import byte_transformer as demo

Batch = tuple[np.ndarray, np.ndarray]

STAGES, TINY_WIDTH = 2, 8
ADAMW = {"lr": 3e-4, "betas": (0.9, 0.98), "weight_decay": 0.01}
BLOCK_STEPS = {demo.WIDTH: 20, 512: 3}  # by width
_NAMES = [f"Width {width}" for width in BLOCK_STEPS]
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.transformer.on_oarlock:start", fresh=True),
    "torch": Contender(
        "torch.distributed.pipelining", "benchmarks.transformer.on_torch:start", fresh=True
    ),
}
TARGET = Target(CONTENDERS["torch"].label, [1, 1])


class Memory(NamedTuple):
    """One process's resident MiB."""

    rise: float
    peak: float


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps: dict[str, Laps] = {name: {} for name in chosen}
    for width in BLOCK_STEPS:
        for name, found in race(chosen, [width], rounds).items():
            laps[name] |= found
    check_losses(laps)
    times = outcome("ms a step", _NAMES, milliseconds(chosen, laps), TARGET)
    return times._replace(text=f"{times.text}\n\n{_memory_table(laps)}")


def _memory_table(laps: dict[str, Laps]) -> str:
    rows, rises = [], {}
    for name, by_width in laps.items():
        found = np.median([[lap.memory for lap in turns] for turns in by_width.values()], axis=1)
        rises[name], peaks = found.reshape(-1, 2).T
        for what, row in [("whole peak", peaks), ("rise", rises[name])]:
            rows.append([f"{CONTENDERS[name].label}, {what}", *(f"{mib:.1f}" for mib in row)])
    if len(rises) == len(CONTENDERS):
        rows.append(["Target: no higher a rise", *map(verdict, rises["oarlock"] <= rises["torch"])])
    columns = [f"{name}, device {device}" for name in _NAMES for device in range(STAGES)]
    return table(["Median resident MiB", *columns], rows)


def problem(width: int) -> tuple[demo.Params, Iterator[Batch]]:
    """The same start and the same batches for every contender."""
    rng = np.random.default_rng(0)
    return demo.initial_params(rng, width), demo.batches(demo.read_text(None), rng)


def measure(
    stepper: Callable[[int], Callable[[], float]],
    width: int,
    finish: Callable[[], object],
    pids: Collection[int],
) -> Lap:
    """`stepper` builds a model of a width, and gives the function that trains it for a step."""
    tiny = stepper(TINY_WIDTH)
    in_blocks(tiny, 1, finish)
    before = [resident_mib(pid, "VmRSS") for pid in pids]
    lap = in_blocks(stepper(width), BLOCK_STEPS[width], finish)
    peaks = [resident_mib(pid, "VmHWM") for pid in pids]
    memory = [Memory(peak - base, peak) for peak, base in zip(peaks, before, strict=True)]
    return lap._replace(memory=memory)
