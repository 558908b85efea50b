"""Contenders take turns in rounds, so that the machine's drift hits all alike."""

import multiprocessing
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import psutil

_BLOCKS = 3  # in a turn, after one that warms up
_GLANCE_SECONDS = 0.25
_QUIET_CORES = 0.1  # an idle Ray takes a few hundredths
_PATIENCE_SECONDS = 8.0


class Lap(NamedTuple):
    """One contender's turn at one size."""

    seconds: float  # the median
    results: Sequence[Any] = ()  # of each step, such as its loss
    memory: Sequence[Any] = ()  # of each process


Size = int | str  # a number, or the name of a case
Run = Callable[[Any], Lap]  # takes the size
Laps = dict[Size, list[Lap]]  # by size, one for each round


class Contender(NamedTuple):
    label: str
    entry: str  # "module:function", imported late so that only the chosen peers need be installed
    # It lives only during its own turns: it takes CPU time while idle, or its memory is measured.
    fresh: bool = False
    args: tuple[Any, ...] = ()  # for the entry

    def start(self) -> AbstractContextManager[Run]:
        return pkgutil.resolve_name(self.entry)(*self.args)


def among(contenders: Mapping[str, Contender], only: Collection[str]) -> dict[str, Contender]:
    return {name: contender for name, contender in contenders.items() if name in only}


def race(
    contenders: Mapping[str, Contender], sizes: Sequence[Size], rounds: int
) -> dict[str, Laps]:
    laps: dict[str, Laps] = {name: {size: [] for size in sizes} for name in contenders}
    order = list(contenders)
    with ExitStack() as stack:
        resident = {
            name: nullcontext(stack.enter_context(contender.start()))
            for name, contender in contenders.items()
            if not contender.fresh
        }
        for number in range(1, rounds + 1):
            for name in order:
                note(f"round {number} of {rounds}: {contenders[name].label}")
                _wait_for_quiet()
                with resident.get(name) or contenders[name].start() as run:
                    for size in sizes:
                        laps[name][size].append(run(size))
            order.reverse()  # so that nobody always follows the same rival
    return laps


def medians(laps: Laps) -> list[float]:
    """For each size, the median over the rounds."""
    return [statistics.median(lap.seconds for lap in rounds) for rounds in laps.values()]


def in_blocks(
    step: Callable[[], Any], steps: int, finish: Callable[[], object] = lambda: None
) -> Lap:
    """Time blocks of consecutive steps. `finish` waits until every device has done its part.

    A step may return before that, so a block ends with `finish` and pays for all its own work.
    """
    times, results = [], []
    for _ in range(1 + _BLOCKS):
        start = time.perf_counter()
        results += [step() for _ in range(steps)]
        finish()
        times.append((time.perf_counter() - start) / steps)
    return Lap(statistics.median(times[1:]), results)


def milliseconds(
    contenders: Mapping[str, Contender], laps: Mapping[str, Laps]
) -> dict[str, list[float]]:
    """The medians, by label."""
    return {contenders[name].label: [s * 1e3 for s in medians(laps[name])] for name in laps}


def per_second(
    contenders: Mapping[str, Contender], laps: Mapping[str, Laps]
) -> dict[str, list[float]]:
    """The medians as rates, by label."""
    return {contenders[name].label: [1 / s for s in medians(laps[name])] for name in laps}


def check_losses(laps: Mapping[str, Laps]) -> None:
    """Every step's loss must agree, far more closely than training has moved it."""
    for size in next(iter(laps.values())):
        curves = {name: np.concatenate([lap.results for lap in laps[name][size]]) for name in laps}
        *_, reference = curves.values()
        fall = reference[0] - reference[-1]
        assert fall > 0, f"the loss did not fall at size {size}"
        for name, curve in curves.items():
            message = f"the losses of {name} differ at size {size}"
            np.testing.assert_allclose(curve, reference, rtol=0, atol=fall / 200, err_msg=message)


def in_a_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _wait_for_quiet() -> None:
    """Let earlier turns die down, and tell if something of ours keeps a core busy."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (cores := _busy_cores()) > _QUIET_CORES:
        if time.monotonic() > deadline:
            note(f"warning: idle contenders keep {cores:.2f} cores busy during this turn")
            return


def _busy_cores() -> float:
    before = _cpu_seconds()
    time.sleep(_GLANCE_SECONDS)
    used = sum(seconds - before.get(pid, 0) for pid, seconds in _cpu_seconds().items())
    return used / _GLANCE_SECONDS


def _cpu_seconds() -> dict[int, float]:
    """The CPU time so far of each process that this one has started."""
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
