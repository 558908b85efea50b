"""Schedules: each one's step on four actors whose ops sleep, beside its timeline's length.

A timeline has the next stage wait for the whole of a BW. A real BW sends its input's gradient as
soon as it has it, which may beat that. So the layers here compute their weight's gradient first.
"""

import statistics
import time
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
    predicted: dict[str, float] = {}
    times: dict[str, list[float]] = {name: [] for name in CHUNKS}
    x = np.ones((MICROBATCHES, 4))
    with actors.cluster(DEVICES) as (cluster, finish):
        steps = {}
        for name, chunks in CHUNKS.items():
            seconds = SECONDS / chunks
            schedule = ol.schedule(name, DEVICES, MICROBATCHES, chunks=chunks)
            predicted[name] = schedule.timeline(ol.Costs(seconds, seconds, seconds)).length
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
    rows = [_row(name, predicted[name], real[name]) for name in CHUNKS]
    ratio = real["zb-h1"] / real["1f1b"]
    figures = [f"{predicted['zb-h1'] / predicted['1f1b']:.3f}", f"{ratio:.3f}", ""]
    rows.append(["zb-h1 \N{DIVISION SIGN} 1f1b", *figures, f"below 1, {verdict(ratio < 1)}"])
    header = ["Median ms a step", "Predicted", "Real", "Error", "Target"]
    return f"## Schedules\n\n{table(header, rows)}"


def _row(name: str, predicted: float, real: float) -> list[str]:
    error = real / predicted - 1
    target = f"{WITHIN:.0%}, {verdict(abs(error) <= WITHIN)}"
    return [name, f"{predicted * 1e3:.0f}", f"{real * 1e3:.0f}", f"{error:+.1%}", target]


def sleepy_loss(seconds: float) -> Callable[..., np.floating]:
    """A stage for each parameter but the first, in which F, B and W each sleep for `seconds`."""

    def sleep(value: np.ndarray, *_: np.ndarray) -> np.ndarray:
        time.sleep(seconds)
        return value

    forward_and_input = ol.op(sleep, out=lambda x: x, grad=sleep)
    weight_only = ol.op(lambda w: w, out=lambda w: w, grad=sleep)

    def loss(params: list[np.ndarray], x: np.ndarray) -> np.floating:
        with ol.stage(0):
            x = x + params[0]  # so that the first stage has an input's gradient to find too
        for stage, weight in enumerate(params[1:]):
            with ol.stage(stage):
                x = forward_and_input(x) + weight_only(weight)
        return np.mean(x**2)

    return loss
