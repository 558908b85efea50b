"""How long the simulator takes on many devices, from its start to the end of the first step."""

import os
import time
from collections.abc import Callable

import numpy as np

import oarlock as ol
from benchmarks.memory import resident_mib
from benchmarks.race import in_a_fresh_process
from benchmarks.report import table, verdict
from benchmarks.simulator import models

STAGES, MICROBATCHES = 64, 128
# Stages, replicas, micro-batches of each replica, layers.
LAYOUTS = [(8, 128, 16, 32), (16, 64, 32, 64), (64, 16, 64, 128)]
WIDTH, HEADS, LENGTH, WORDS = 8192, 64, 2048, 50_000


def report() -> str:
    seconds, gib, _ = in_a_fresh_process(_measured, with_numbers)
    name = f"Real numbers: {STAGES} stages, {MICROBATCHES} micro-batches"
    rows = [[name, f"{seconds:.1f}", f"{gib:.2f}", "", f"5 s, {verdict(seconds < 5)}"]]
    for layout in LAYOUTS:
        seconds, gib, answer = in_a_fresh_process(_measured, with_shapes, *layout)
        name = "Shapes: {} stages x {} replicas, {} micro-batches, {} layers".format(*layout)
        target = f"60 s and 2 GiB, {verdict(seconds < 60 and gib < 2)}"
        rows.append([name, f"{seconds:.1f}", f"{gib:.2f}", answer, target])
    return table(["One training step", "Seconds", "Peak GiB", "Its answer", "Target"], rows)


def _measured(run: Callable[..., str], *args: int) -> tuple[float, float, str]:
    start = time.perf_counter()
    answer = run(*args)
    seconds = time.perf_counter() - start
    # getrusage would give the parent's peak, which a new process inherits.
    return seconds, resident_mib(os.getpid(), "VmHWM") / 1024, answer


def with_numbers() -> str:
    loss, weights = models.network(STAGES), [models.random(32, 32)] * STAGES
    x, y = np.random.default_rng(0).standard_normal((2, 4 * MICROBATCHES, 32), np.float32)
    with ol.Simulator(STAGES) as simulator:
        trainer = ol.Trainer(simulator, loss, weights, ol.optim.SGD(0.1), microbatches=MICROBATCHES)
        np.testing.assert_allclose(trainer.step(x, y), loss(weights, x, y), rtol=1e-4)
        simulator.report()
    return ""


def with_shapes(stages: int, replicas: int, microbatches: int, layers: int) -> str:
    params = models.transformer_params(lambda *s: ol.Spec(s, np.float16), layers, WIDTH, WORDS)
    tokens = ol.Spec((replicas * microbatches, LENGTH), np.int32)
    options = {"microbatches": microbatches, "replicas": replicas}
    topology = ol.Topology.preset("8xH100")
    with ol.Simulator(stages * replicas, topology=topology, shapes_only=True) as simulator:
        loss = models.transformer(stages, HEADS)
        ol.Trainer(simulator, loss, params, ol.optim.AdamW(1e-4), **options).step(tokens, tokens)
        found = simulator.report()
    return f"{found.step_time:.1f} s, {max(found.peak_memory.values()) / 2**30:.0f} GiB"
