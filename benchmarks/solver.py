"""Solver: conjugate gradient for Poisson's equation, by `ol.while_loop` on one device and by NumPy.

Both have one thread, and run until the residual has fallen by `TOLERANCE`. The NumPy version
allocates nothing in its loop, and reads its neighbours by contiguous shifts. A first result counts
from the Pipeline's creation on a new cluster, with an empty cache of kernels.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import oarlock as ol
from benchmarks import actors
from benchmarks.race import Contender, Lap, Run, in_a_fresh_process, in_blocks, milliseconds, race
from benchmarks.report import Ratio, ratio_table, verdict

SIDE, TOLERANCE, FIRST_SECONDS = 256, 1e-8, 1.0
CASE = f"{SIDE} \N{MULTIPLICATION SIGN} {SIDE}"
CONTENDERS = {
    "oarlock": Contender("while_loop", "benchmarks.solver:on_a_device"),
    "numpy": Contender("NumPy in place", "benchmarks.solver:in_numpy"),
}
TARGET = Ratio(CONTENDERS["numpy"].label, CONTENDERS["oarlock"].label, at_least=1)


def report(rounds: int) -> str:
    laps = race(CONTENDERS, [CASE], rounds)
    b = problem()
    for x in (laps[name][CASE][0].results[0] for name in laps):
        assert np.linalg.norm(laplacian(x) - b) < 2 * TOLERANCE * np.linalg.norm(b)
    times = ratio_table("ms a solve", [CASE], milliseconds(CONTENDERS, laps), [TARGET])
    first = statistics.median(in_a_fresh_process(first_result) for _ in range(rounds))
    return (
        f"## Solver\n\n{times}\n\nThe first result takes {first:.2f} s. "
        f"Target: under {FIRST_SECONDS:g} s, {verdict(first < FIRST_SECONDS)}."
    )


def problem() -> np.ndarray:
    """The right-hand side. The grid's border stays zero."""
    return np.pad(np.random.default_rng(0).standard_normal((SIDE - 2, SIDE - 2)), 1)


def laplacian(u: np.ndarray) -> np.ndarray:
    y = np.zeros_like(u)
    y[1:-1, 1:-1] = 4 * u[1:-1, 1:-1] - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]
    return y


def solve(b: np.ndarray) -> np.ndarray:
    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, r, p, error = state
        q = laplacian(p)
        alpha = error / np.vdot(p, q)
        r = r - alpha * q
        new = np.vdot(r, r)
        return x + alpha * p, r, r + new / error * p, new

    start = np.vdot(b, b)
    goal = TOLERANCE**2 * start
    return ol.while_loop(lambda state: state[3] > goal, step, (np.zeros_like(b), b, b, start))[0]


def solve_in_place(b: np.ndarray) -> np.ndarray:
    r, p = b.flatten(), b.flatten()
    x, q, scaled = np.zeros((3, b.size))
    inner, sides = q[SIDE:-SIDE], q.reshape(b.shape)[:, :: SIDE - 1]
    centre, *neighbours = (p[SIDE + i : b.size - SIDE + i] for i in (0, -SIDE, SIDE, -1, 1))
    error = r @ r
    goal = TOLERANCE**2 * error
    while error > goal:
        np.multiply(centre, 4, out=inner)
        for neighbour in neighbours:
            inner -= neighbour
        sides[...] = 0
        alpha = error / (p @ q)
        x += np.multiply(p, alpha, out=scaled)
        q *= alpha
        r -= q
        error, old = r @ r, error
        p *= error / old
        p += r
    return x.reshape(b.shape)


@contextmanager
def on_a_device() -> Iterator[Run]:
    with actors.cluster(1) as (cluster, _):
        pipe, b = ol.Pipeline(cluster, solve), problem()
        yield lambda _: in_blocks(lambda: pipe(b), 1)


@contextmanager
def in_numpy() -> Iterator[Run]:
    b = problem()

    def run(_: str) -> Lap:
        with threadpool_limits(1):
            return in_blocks(lambda: solve_in_place(b), 1)

    yield run


def first_result() -> float:
    b = problem()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OARLOCK_CACHE"] = cache
        with ol.Cluster(cpu=1, threads=1) as cluster:
            start = time.perf_counter()
            ol.Pipeline(cluster, solve)(b)
            return time.perf_counter() - start
