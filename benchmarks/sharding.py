"""Sharding: what tensor parallelism and parameters in shards save, against one device.

A peak is the kernel's figure for a fresh actor. It counts all of its process, and also the shared
memory of its edges, which both ends of each are charged for.
"""

import statistics
from functools import partial
from typing import Any

import numpy as np

import oarlock as ol
from benchmarks.memory import resident_mib
from benchmarks.race import in_blocks
from benchmarks.report import Ratio, ratio_table

LAYERS, WIDTH, ROWS = 48, 2048, 32  # 768 MiB of parameters
NARROW, WIDE, WIDE_ROWS = 1024, 8192, 512
ONE = "One device"
LAYOUTS: dict[str, dict[str, Any]] = {
    ONE: {},
    "tensor_parallel=4": {"tensor_parallel": 4},
    "shard_parameters, 4 replicas": {"replicas": 4, "shard_parameters": True},
}


def loss(weights: list[np.ndarray], x: np.ndarray) -> np.floating:
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = x + np.tanh(x @ up) @ down
    return np.mean(x * x)


def matrix(seed: int, rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32) / rows**0.5


def report(rounds: int) -> str:
    peaks, losses = zip(*map(_peak, LAYOUTS.values()), strict=True)
    np.testing.assert_allclose(losses, [losses[0]] * len(losses), rtol=1e-3)
    figures = {label: [peak] for label, peak in zip(LAYOUTS, peaks, strict=True)}
    ratios = [Ratio(label, ONE, at_most=0.35) for label in LAYOUTS if label != ONE]
    memory = ratio_table("MiB at the fullest device's peak", ["Adam"], figures, ratios)
    return f"## Sharding\n\n{memory}\n\n{_speed(rounds)}"


def _peak(layout: dict[str, Any]) -> tuple[float, list[float]]:
    makers = (partial(matrix, seed, WIDTH, WIDTH) for seed in range(LAYERS))
    weights = [ol.Lazy((WIDTH, WIDTH), np.float32, make) for make in makers]
    with ol.Cluster(cpu=4 if layout else 1, threads=1) as cluster:
        trainer = ol.Trainer(cluster, loss, weights, ol.optim.Adam(1e-5), **layout)
        losses = [trainer.step(matrix(LAYERS, ROWS, WIDTH)) for _ in range(3)]
        return max(resident_mib(device.pid, "VmHWM") for device in cluster.devices), losses


def _speed(rounds: int) -> str:
    weights, x = [matrix(0, NARROW, WIDE), matrix(1, WIDE, NARROW)], matrix(2, WIDE_ROWS, NARROW)
    options = {"One core": {"placement": [0]}, "tensor_parallel=2": {"tensor_parallel": 2}}
    times: dict[str, list[float]] = {label: [] for label in options}
    with ol.Cluster(cpu=2, threads=1) as cluster:
        adam = ol.optim.Adam(1e-5)
        trainers = {
            k: ol.Trainer(cluster, loss, weights, adam, **own) for k, own in options.items()
        }
        for label in [*trainers] * rounds:
            trainer = trainers[label]
            lap = in_blocks(partial(trainer.step, x), 4, partial(trainer.evaluate, x[:1]))
            times[label].append(lap.seconds * 1e3)
    figures = {label: [statistics.median(own)] for label, own in times.items()}
    case = f"{NARROW} to {WIDE} wide and back"
    return ratio_table("ms a step", [case], figures, [Ratio(*options, at_least=1.6)])
