"""Finding the topology under which the simulator takes as long as a real cluster does."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from oarlock.cluster import Cluster
from oarlock.devices.base.errors import BadTypeError, BadValueError, real_number
from oarlock.devices.base.topology import Chip, Link, Topology
from oarlock.graph.tracing.recorder import stage
from oarlock.optim import SGD
from oarlock.simulator import Simulator
from oarlock.trainer import Trainer

Job = Callable[[Cluster], Callable[[], object]]  # builds a program, and gives what runs one step

_TURN_SECONDS = 0.15
_PRIOR = 0.03  # how firmly a number that the jobs say little about stays at its default


def calibrate(cluster: Cluster, jobs: Sequence[Job] | None = None, seconds: float = 10) -> Topology:
    """Time `jobs` on a real cluster for about `seconds`, and fit a topology to those times.

    A job takes a cluster, builds a program on it, and returns a function that runs one step. The
    default ones train small models on the first two devices, each bound by something else.
    """
    if not isinstance(cluster, Cluster):
        raise BadTypeError(f"calibrate takes a Cluster, not {cluster!r}")
    kinds = {device.name.startswith("gpu") for device in cluster.devices}
    if isinstance(cluster, Simulator) or len(kinds) > 1 or len(cluster.devices) < 2:
        raise BadValueError(f"calibrate needs two or more real devices of one kind, not {cluster}")
    if jobs is not None and not jobs:
        raise BadValueError("calibrate needs at least one job")
    jobs = jobs or _JOBS
    start = Topology.preset("8xA100") if kinds.pop() else Topology()
    times = _timed([job(cluster) for job in jobs], real_number("seconds", seconds))
    return fitted(replace(start, per_node=None), len(cluster.devices), jobs, times)


def _timed(steps: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """They take turns, so that a machine whose speed drifts treats all alike."""
    for step in steps:
        step()
    turns: list[list[float]] = [[] for _ in steps]
    deadline = time.perf_counter() + seconds
    while not turns[0] or time.perf_counter() < deadline:
        for step, found in zip(steps, turns, strict=True):
            step()
            start, count = time.perf_counter(), 0
            while not count or time.perf_counter() - start < min(_TURN_SECONDS, seconds / 50):
                step()
                count += 1
            found.append((time.perf_counter() - start) / count)
    return list(map(statistics.median, turns))


def _scaled(start: Topology, factors: Iterable[float]) -> Topology:
    """`start`, with each kind of time multiplied by its factor."""
    products, traffic, functions, op, transfer, latency, runtime, call = map(float, factors)
    chip = start.chip
    assert isinstance(chip, Chip)
    chip = replace(
        chip,
        flops=chip.flops / products,
        half_flops=chip.half_flops and chip.half_flops / products,
        bandwidth=chip.bandwidth / traffic,
        functions=chip.functions / functions,
        op_time=chip.op_time * op,
    )
    link, host = (
        Link(x.latency * latency, x.bandwidth / transfer) for x in (start.link, start.host)
    )
    return replace(
        start,
        chip=chip,
        link=link,
        host=host,
        segment_time=start.segment_time * runtime,
        message_time=start.message_time * runtime,
        call_time=start.call_time * call,
    )


def fitted(start: Topology, devices: int, jobs: Sequence[Job], times: Sequence[float]) -> Topology:
    """Gauss-Newton on logarithms, with the simulator itself as the model."""
    with Simulator(devices, topology=start, shapes_only=True) as simulator:
        steps = [job(simulator) for job in jobs]

        def errors(logs: Any) -> Any:
            simulator._world.retune(_scaled(start, np.exp(logs)))
            predicted = []
            for step in steps:
                step()
                step()  # which, as in a run of steps, starts while the last update goes on
                predicted.append(simulator.report().step_time)
            return np.concatenate([np.log(np.divide(predicted, times)), _PRIOR * logs])

        logs = np.zeros(8)
        for _ in range(6):
            now = errors(logs)
            slopes = np.transpose(
                [(errors(logs + 0.05 * e) - now) / 0.05 for e in np.eye(len(logs))]
            )
            logs = logs - np.clip(np.linalg.lstsq(slopes, now)[0], -1, 1)
    return _scaled(start, np.exp(logs))


def _job(
    layer: Callable[[Any, Any], Any],
    layers: int,
    rows: int,
    width: int,
    microbatches: int,
    cluster: Cluster,
) -> Callable[[], object]:
    def loss(weights: Any, x: Any) -> Any:
        for number, weight in enumerate(weights):
            with stage(2 * number // layers):
                x = layer(weight, x)
        return np.mean(x)

    random = np.random.default_rng(0)
    shape = (width, width) if layer is _product else (width,)
    scale = width**-0.5 if layer is _product else 1
    weights = [scale * random.standard_normal(shape, np.float32) for _ in range(layers)]
    x = random.standard_normal((rows * microbatches, width), np.float32)
    trainer = Trainer(cluster, loss, weights, SGD(0), microbatches=microbatches, placement=[0, 1])
    return partial(trainer.step, x)


def _product(w: Any, x: Any) -> Any:
    return x @ w


def _arithmetic(w: Any, x: Any) -> Any:
    return np.maximum(x * w, -1) + x


def _functions(w: Any, x: Any) -> Any:
    return np.tanh(np.tanh(np.exp(np.tanh(x + w))))


def _shift(w: Any, x: Any) -> Any:
    return x + w


# A layer, how many of them, a micro-batch's rows and width, and how many micro-batches.
_JOBS: list[Job] = [
    partial(_job, _shift, 2, 2, 4, 1),
    partial(_job, _shift, 2, 2, 4, 12),
    partial(_job, _arithmetic, 24, 4, 16, 3),
    partial(_job, _shift, 2, 1024, 256, 4),
    partial(_job, _arithmetic, 6, 256, 256, 4),
    partial(_job, _functions, 4, 256, 256, 4),
    partial(_job, _product, 4, 1024, 256, 4),
    partial(_job, _product, 4, 384, 384, 4),
]
