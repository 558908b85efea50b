"""Memory: a device's peak under 1F1B and GPipe, as micro-batches of one size grow in number.

The figure is the kernel's and not the runtime's: how far full-sized steps raise the peak resident
memory of a fresh actor, which counts its heap and the shared memory of its edges alike.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import oarlock as ol
from benchmarks import train
from benchmarks.actors import load_the_compiler
from benchmarks.report import table, verdict
from benchmarks.train import LAYERS, LEARNING_RATE, STAGES, Array
from benchmarks.train.on_oarlock import loss

COUNTS = [4, 8, 16, 32]
SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe"}
ROWS, WIDTH = 1024, 256  # of a micro-batch's activations, which makes each 1 MiB
_STEPS = 3
_MICROBATCH_MIB = LAYERS // STAGES * ROWS * WIDTH * 4 / 2**20  # what a stage keeps for one


def report() -> str:
    rows = []
    growth = {}
    for schedule, label in SCHEDULES.items():
        found = np.array(
            [peaks(loss, schedule, count) for count in COUNTS]
        )  # by count, then device
        growth[schedule] = (found - found[0]).max()
        for device, column in enumerate(found.T):
            rows.append([f"{label}, device {device}", *(f"{mib:.1f}" for mib in column)])
    header = ["Peak MiB, by micro-batches", *map(str, COUNTS)]
    return (
        f"## Memory\n\n{table(header, rows)}\n\n"
        f"Under 1F1B a peak grows by at most {growth['1f1b']:.1f} MiB, and under GPipe by "
        f"{growth['gpipe']:.1f}. Target for 1F1B, less than one micro-batch's "
        f"{_MICROBATCH_MIB:g} MiB: {verdict(growth['1f1b'] < _MICROBATCH_MIB)}."
    )


def peaks(loss: Callable[..., np.float32], schedule: str, count: int) -> list[float]:
    """Each device's peak activation memory in MiB."""
    # The model's two ends are one column wide, so that the batch itself weighs next to nothing.
    first, *middle, last = train.problem(WIDTH).weights
    weights: list[Array] = [first[:1], *middle, last[:, :1]]
    batch = np.random.default_rng(0).standard_normal((2, count * ROWS, 1), np.float32)
    return rise(loss, weights, batch, microbatches=count, schedule=schedule)


def rise(
    loss: Callable[..., np.float32], weights: list[Array], batch: Array, **options: Any
) -> list[float]:
    (x, y), count = batch, options["microbatches"]
    with ol.Cluster(cpu=STAGES, threads=1) as cluster:
        load_the_compiler(cluster)
        sgd = ol.optim.SGD(LEARNING_RATE)
        trainer = ol.Trainer(cluster, loss, weights, sgd, **options)
        # Two rows a micro-batch bring in all but the activations: code, weights and gradients.
        trainer.gradients(x[: 2 * count], y[: 2 * count])
        before = [resident_mib(device.pid, "VmRSS") for device in cluster.devices]
        losses = [trainer.step(x, y) for _ in range(_STEPS)]
        after = [resident_mib(device.pid, "VmHWM") for device in cluster.devices]
    np.testing.assert_allclose(losses[0], loss(weights, x, y), rtol=1e-4)
    return [peak - base for peak, base in zip(after, before, strict=True)]


def resident_mib(pid: int, field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024
