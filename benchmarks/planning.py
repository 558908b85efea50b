"""Planning: the layout of a model the size of Llama 70B on 512 simulated H100s.

The planner simulates one device of each group. So its choice and a usual one are then simulated
with all their devices.
"""

import os
import time
from typing import Any

import ml_dtypes
import numpy as np

import oarlock as ol
from benchmarks.memory import resident_mib
from benchmarks.race import in_a_fresh_process, note
from benchmarks.report import table, verdict

LAYERS, WIDTH, HIDDEN, HEADS, SHARED_HEADS, WORDS = 80, 8192, 28672, 64, 8, 32000
DEVICES, ROWS, LENGTH = 512, 256, 4096
SIZE, HALF = WIDTH // HEADS, ml_dtypes.bfloat16
HARDWARE = ol.Topology.preset("8xH100")
BY_HAND = {"tensor_parallel": 8, "replicas": 16, "microbatches": 16, "shard_optimizer": True}


def loss(params: dict[str, Any], text: np.ndarray) -> np.floating:
    """Float32 weights, and products in bfloat16."""
    x = params["table"][text[:, :-1]].astype(HALF)
    for layer in params["layers"]:
        h = ol.nn.rms_norm(x, WIDTH, layer["before"])
        q, k, v = (
            _linear(h, layer[name]).reshape(*x.shape[:2], -1, SIZE).swapaxes(1, 2) for name in "qkv"
        )
        mixed = ol.nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape)
        x = x + _linear(mixed, layer["o"])
        h = ol.nn.rms_norm(x, WIDTH, layer["between"])
        h = ol.nn.silu(_linear(h, layer["gate"])) * _linear(h, layer["up"])
        x = x + _linear(h, layer["down"])
    scores = _linear(x, params["readout"]).astype(np.float32)
    return ol.nn.cross_entropy(scores.reshape(-1, WORDS), text[:, 1:].ravel())


def _linear(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return (x @ weight.astype(HALF).T).astype(HALF)


def job() -> tuple[Any, ...]:
    shapes = dict.fromkeys("qo", (WIDTH, WIDTH)) | dict.fromkeys("kv", (SHARED_HEADS * SIZE, WIDTH))
    shapes |= dict.fromkeys(("gate", "up"), (HIDDEN, WIDTH)) | {"down": (WIDTH, HIDDEN)}
    layer = {name: ol.Spec(shape, np.float32) for name, shape in shapes.items()}
    layer |= dict.fromkeys(("before", "between"), ol.Spec((WIDTH,), np.float32))
    params = dict.fromkeys(("table", "readout"), ol.Spec((WORDS, WIDTH), np.float32))
    text = ol.Spec((ROWS, LENGTH + 1), np.int32)
    return loss, params | {"layers": [layer] * LAYERS}, ol.optim.AdamW(1e-4), text


def report(rounds: int) -> str:
    ranking, seconds, gib = in_a_fresh_process(_planned)
    note(str(ranking))
    ours, theirs = (in_a_fresh_process(simulated, options) for options in (ranking.best, BY_HAND))
    rows = [
        [label, f"{found.step_time:.2f}", f"{max(found.peak_memory.values()) / 2**30:.0f}"]
        for label, found in [(f"Planned: {ranking.trials[0]}", ours), ("8 by 4, by hand", theirs)]
    ]
    is_quick = seconds < 300 and gib < 4
    is_good = ours.fits and ours.step_time <= theirs.step_time
    return (
        f"## Planning\n\nIt took {seconds:.0f} s and {gib:.1f} GiB. "
        f"The target of 300 s and 4 GiB is {verdict(is_quick)}.\n\n"
        f"{table(['Simulated with all devices', 'Seconds a step', 'Peak GiB'], rows)}\n\n"
        f"The target, to fit and be as fast, is {verdict(is_good)}."
    )


def _planned() -> tuple[ol.Ranking, float, float]:
    start = time.perf_counter()
    ranking = ol.plan(*job(), devices=DEVICES, topology=HARDWARE)
    return ranking, time.perf_counter() - start, resident_mib(os.getpid(), "VmHWM") / 1024


def simulated(options: dict[str, Any]) -> ol.Report:
    *model, text = job()
    with ol.Simulator(DEVICES, topology=HARDWARE, shapes_only=True) as simulator:
        ol.Trainer(simulator, *model, **options).step(text)
        return simulator.report()
