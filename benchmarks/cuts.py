"""Cuts: the automatic cut's step beside the best of all cuts between layers, under 1F1B.

An automatic cut may also fall within a layer, and so can come out ahead.
"""

import bisect
import itertools
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.race import in_blocks
from benchmarks.report import table, verdict
from benchmarks.simulator import models

MICROBATCHES, AT_MOST = 8, 1.05
SIMULATED_DEVICES, REAL_DEVICES = 4, 2
AUTOMATIC = {"estimated": ol.AutoCut(), "measured": ol.AutoCut(measure=True)}

Starts = tuple[int, ...]  # the first layer of each stage but the first
Step = Callable[[], float]


class Model(NamedTuple):
    layers: Sequence[Callable[[Any, Any], Any]]
    params: list[Any]  # of each layer
    error: Callable[[Any, Any], Any]
    batch: tuple[np.ndarray, np.ndarray]

    def loss(self, starts: Starts | None, params: list[Any], x: Any, y: Any) -> Any:
        for number, (layer, own) in enumerate(zip(self.layers, params, strict=True)):
            with nullcontext() if starts is None else ol.stage(bisect.bisect(starts, number)):
                x = layer(own, x)
        return self.error(x, y)

    def cuts(self, stages: int) -> list[Starts]:
        return list(itertools.combinations(range(1, len(self.layers)), stages - 1))

    def step(self, cluster: ol.Cluster, cut: Starts | ol.AutoCut) -> Step:
        starts, auto = (None, cut) if isinstance(cut, ol.AutoCut) else (cut, None)
        loss, sgd = partial(self.loss, starts), ol.optim.SGD(1e-3)
        trainer = ol.Trainer(cluster, loss, self.params, sgd, microbatches=MICROBATCHES, cut=auto)
        return partial(trainer.step, *self.batch)


def transformer() -> Model:
    """Its output layer has the products of nearly three of its eight blocks."""
    blocks, width, words = 8, 128, 4096
    params = models.transformer_params(models.random, blocks, width, words)

    def block(layer: dict[str, Any], x: np.ndarray) -> np.ndarray:
        x = x + models._attention(layer, models._normalized(x), heads=4)
        return x + np.maximum(models._normalized(x) @ layer["up"], 0) @ layer["down"]

    def readout(weight: np.ndarray, x: np.ndarray) -> np.ndarray:
        return models._softmax(models._normalized(x) @ weight)

    def error(chances: np.ndarray, targets: np.ndarray) -> np.floating:
        return -np.mean(np.log(np.take_along_axis(chances, targets[..., None], -1)))

    tokens, targets = np.random.default_rng(0).integers(words, size=(2, 16, 64))
    layers = [lambda embedding, ids: embedding[ids], *[block] * blocks, readout]
    own = [params["embedding"], *params["layers"], params["readout"]]
    return Model(layers, own, error, (tokens, targets))


def uneven() -> Model:
    """Its largest layer has 256 times the weights of its smallest."""
    widths = [256, 1024, 1024, 512, 64, 64, 128, 2048, 256, 256, 64]
    weights = [models.random(*shape) for shape in itertools.pairwise(widths)]
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((1024, width), np.float32) for width in (widths[0], widths[-1]))
    layers = [lambda w, h: np.tanh(h @ w)] * len(weights)
    return Model(layers, weights, lambda h, y: np.mean((h - y) ** 2), (x, y))


MODELS = {"Transformer, heavy output": transformer, "Uneven layers": uneven}


def report(rounds: int) -> str:
    rows = []
    for name, make in MODELS.items():
        model = make()
        rows += _rows(f"{name}: {SIMULATED_DEVICES} simulated", _simulated(model))
        rows += _rows(f"{name}: {REAL_DEVICES} actors", _real(model, rounds))
    header = ["Median ms a step", "Times", "Automatic", "Best by hand", "Its stages start at"]
    return f"## Cuts\n\n{table([*header, 'Cuts tried', 'Ratio', 'Target'], rows)}"


def _rows(label: str, times: dict[Starts | ol.AutoCut, float]) -> list[list[str]]:
    by_hand = {cut: seconds for cut, seconds in times.items() if isinstance(cut, tuple)}
    best = min(by_hand, key=by_hand.__getitem__)
    shared = [f"{times[best] * 1e3:.1f}", ", ".join(map(str, (0, *best))), str(len(by_hand))]
    rows = []
    for how, cut in AUTOMATIC.items():
        if cut in times:
            ratio = times[cut] / times[best]
            target = f"{AT_MOST}, {verdict(ratio <= AT_MOST)}"
            rows.append([label, how, f"{times[cut] * 1e3:.1f}", *shared, f"{ratio:.3f}", target])
    return rows


def _simulated(model: Model) -> dict[Starts | ol.AutoCut, float]:
    times = {}
    for cut in [AUTOMATIC["estimated"], *model.cuts(SIMULATED_DEVICES)]:
        with ol.Simulator(SIMULATED_DEVICES, topology=ol.Topology(), shapes_only=True) as simulator:
            step = model.step(simulator, cut)
            step()  # which also moves the parameters
            step()
            times[cut] = simulator.report().step_time
    return times


def _real(model: Model, rounds: int) -> dict[Starts | ol.AutoCut, float]:
    order = [*AUTOMATIC.values(), *model.cuts(REAL_DEVICES)]
    times: dict[Starts | ol.AutoCut, list[float]] = {cut: [] for cut in order}
    with actors.cluster(REAL_DEVICES) as (cluster, finish):
        steps = {cut: model.step(cluster, cut) for cut in order}
        losses = [step() for step in steps.values()]
        np.testing.assert_allclose(losses, model.loss(None, model.params, *model.batch), rtol=1e-4)
        for _ in range(rounds):
            for cut in order:
                times[cut].append(in_blocks(steps[cut], 1, finish).seconds)
            order.reverse()
    return {cut: statistics.median(seconds) for cut, seconds in times.items()}
