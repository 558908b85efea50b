"""The simulator's predictions for three runs on two actors, none of which it is calibrated on.

This machine's speed drifts, so each round calibrates and then measures. The real peak is the
kernel's: how far a warm step takes an actor's resident memory, shared memory included, above what
it was before the program was built.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.memory import resident_mib
from benchmarks.race import in_blocks
from benchmarks.report import table, verdict
from benchmarks.simulator import models
from oarlock.devices.transport.process_channel import TRIM_SECONDS

Step = Callable[[], float]


def network(rows: int, width: int, schedule: str, adam: bool, cluster: ol.Cluster) -> Step:
    weights = [models.random(width, width)] * 8
    optimizer = ol.optim.Adam(1e-4) if adam else ol.optim.SGD(0.01)
    options = {"microbatches": 8, "schedule": schedule}
    trainer = ol.Trainer(cluster, models.network(2), weights, optimizer, **options)
    return partial(trainer.step, *models.random(2, rows, width))


def transformer(cluster: ol.Cluster) -> Step:
    params = models.transformer_params(models.random, layers=4, width=256, words=256)
    loss, optimizer = models.transformer(2, heads=4), ol.optim.AdamW(1e-4)
    trainer = ol.Trainer(cluster, loss, params, optimizer, microbatches=4)
    return partial(trainer.step, *np.random.default_rng(0).integers(256, size=(2, 32, 128)))


RUNS: dict[str, Callable[[ol.Cluster], Step]] = {
    "Network, 1024 wide, Adam, 1F1B": partial(network, 1024, 1024, "1f1b", True),
    "Network, 256 wide, SGD, GPipe": partial(network, 16384, 256, "gpipe", False),
    "Transformer, AdamW, 1F1B": transformer,
}


def report(rounds: int) -> str:
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in RUNS}
    with actors.cluster(2) as (cluster, finish):
        steps = {name: run(cluster) for name, run in RUNS.items()}
        for _ in range(rounds):
            topology = ol.testing.calibrate(cluster)
            for name, run in RUNS.items():
                real = in_blocks(steps[name], 2, finish).seconds
                times[name].append((_simulated(run, topology).step_time, real))
    rows = []
    for name, run in RUNS.items():
        predicted, real = (1e3 * statistics.median(side) for side in zip(*times[name], strict=True))
        rows.append(_row(f"{name}: ms a step", predicted, real, 0.15))
        peaks = zip(_simulated(run, topology).peak_memory.items(), _real_peaks(run), strict=True)
        rows += [_row(f"peak MiB of {device}", n / 2**20, mib, 0.1) for (device, n), mib in peaks]
    return f"{table(['Run', 'Predicted', 'Real', 'Error', 'Target'], rows)}\n\n{topology}"


def _row(name: str, predicted: float, real: float, within: float) -> list[str]:
    error = predicted / real - 1
    target = f"{within:.0%}, {verdict(abs(error) <= within)}"
    return [name, f"{predicted:.0f}", f"{real:.0f}", f"{error:+.1%}", target]


def _simulated(run: Callable[[ol.Cluster], Step], topology: ol.Topology) -> ol.Report:
    with ol.Simulator(2, topology=topology, shapes_only=True) as simulator:
        step = run(simulator)
        step()
        step()
        return simulator.report()


def _real_peaks(run: Callable[[ol.Cluster], Step]) -> list[float]:
    with actors.cluster(2) as (cluster, finish):
        network(8, 8, "1f1b", True, cluster)()  # loads the runtime's own modules
        actors.load_the_compiler(cluster)
        before = [resident_mib(device.pid, "VmRSS") for device in cluster.devices]
        step = run(cluster)
        step()
        time.sleep(3 * TRIM_SECONDS)  # until the memory that brought the parameters is given back
        for device in cluster.devices:
            Path(f"/proc/{device.pid}/clear_refs").write_text("5")  # forgets the peak so far
        for _ in range(3):
            step()
        finish()
        after = [resident_mib(device.pid, "VmHWM") for device in cluster.devices]
    return [peak - base for peak, base in zip(after, before, strict=True)]
