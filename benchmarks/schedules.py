"""Schedules: each one's step on four actors whose ops sleep, beside its timeline's length.

A timeline has the next stage wait for the whole of a BW. A real BW sends its input's gradient as
soon as it has it, which may beat that. So the layers here compute their weight's gradient first.
"""

import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.report import table, verdict

DEVICES, MICROBATCHES = 4, 8
SECONDS = 0.02  # of each of F, B and W, for all of one device's stages
WITHIN = 0.05
CHUNKS = {
    "gpipe": 1,
    "1f1b": 1,
    "interleaved": 2,
    "zb-h1": 1,
    "zb-h2": 1,
    "zb-v": 2,
    "dualpipe-v": 2,
    "auto": 1,
}


def report(rounds: int) -> str:
    asked: dict[str, float] = {}
    predicted: dict[str, float] = {}
    times: dict[str, list[float]] = {name: [] for name in CHUNKS}
    x = np.ones((MICROBATCHES, 4))
    with actors.cluster(DEVICES) as (cluster, finish):
        steps = {}
        for name, chunks in CHUNKS.items():
            seconds = SECONDS / chunks
            schedule = ol.schedule(name, DEVICES, MICROBATCHES, chunks=chunks)
            asked[name], predicted[name] = (
                schedule.timeline(ol.Costs(each, each, each)).length
                for each in (seconds, _true_sleep(seconds))
            )
            params = [np.zeros(4)] * (1 + DEVICES * chunks)
            loss, sgd = sleepy_loss(seconds), ol.optim.SGD(0.01)
            steps[name] = partial(ol.Trainer(cluster, loss, params, sgd, schedule=schedule).step, x)
            steps[name]()
        for _ in range(rounds):
            for name, step in steps.items():
                start = time.perf_counter()
                step()
                finish()
                times[name].append(time.perf_counter() - start)
    real = {name: statistics.median(times[name]) for name in times}
    rows = [_row(name, asked[name], predicted[name], real[name]) for name in CHUNKS]
    ratio = real["zb-h1"] / real["1f1b"]
    figures = [f"{by['zb-h1'] / by['1f1b']:.3f}" for by in (asked, predicted, real)] + [""]
    rows.append(["zb-h1 \N{DIVISION SIGN} 1f1b", *figures, f"below 1, {verdict(ratio < 1)}"])
    header = ["Median ms a step", "If sleep were exact", "Predicted", "Real", "Error", "Target"]
    return f"## Schedules\n\n{table(header, rows)}"


def _true_sleep(seconds: float) -> float:
    """The system wakes a sleeper late."""
    return statistics.median(timeit.repeat(partial(time.sleep, seconds), number=1, repeat=15))


def _row(name: str, asked: float, predicted: float, real: float) -> list[str]:
    error = real / predicted - 1
    times = (f"{seconds * 1e3:.0f}" for seconds in (asked, predicted, real))
    return [name, *times, f"{error:+.1%}", f"{WITHIN:.0%}, {verdict(abs(error) <= WITHIN)}"]


def sleepy_loss(seconds: float) -> Callable[..., np.floating]:
    """A stage for each parameter but the first, in which F, B and W each sleep for `seconds`."""

    def sleep(value: np.ndarray, *_: np.ndarray) -> np.ndarray:
        time.sleep(seconds)
        return value

    forward_and_input = ol.op(sleep, out=lambda x: x, grad=sleep, rowwise=True)
    weight_only = ol.op(lambda w: w, out=lambda w: w, grad=sleep)

    def loss(params: list[np.ndarray], x: np.ndarray) -> np.floating:
        with ol.stage(0):
            x = x + params[0]  # so that the first stage has an input's gradient to find too
        for stage, weight in enumerate(params[1:]):
            with ol.stage(stage):
                x = forward_and_input(x) + weight_only(weight)
        return np.mean(x**2)

    return loss
